#include "lossd/kernels/request.h"

#include <algorithm>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::kernels {
namespace {

absl::Status CheckHidden(std::string_view name, const Matrix& hidden, const HeadSpec& head) {
  if (hidden.cols != head.hidden) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has size %d, but its head has shape [%d, %d]%s", name, hidden.cols, head.vocab,
        head.hidden,
        hidden.cols == head.vocab ? "; a weight must be [vocab, hidden], so transpose it or, if "
                                    "these are logits, pass the states before them"
                                  : ""));
  }
  if (hidden.dtype != head.dtype) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %s, but its head is %s; cast one to the other", name,
                        NameOf(hidden.dtype), NameOf(head.dtype)));
  }
  return CheckStride(name, hidden);
}

}  // namespace

std::vector<TeacherSpan> TeachersOf(const Request& request) {
  if (request.teacher_head == nullptr) return request.teachers;
  return {{request.teacher_head, request.teacher_hidden}};
}

absl::StatusOr<int64_t> CheckShapes(const Request& request, bool has_classes) {
  if (request.head == nullptr) return absl::InvalidArgumentError("the request has no head");
  const HeadSpec& student = request.head->spec();
  const int64_t rows = request.hidden.rows;
  if (rows < 0) return absl::InvalidArgumentError(absl::StrFormat("hidden has %d rows", rows));
  if (rows > kMaxRows) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "hidden has %d rows, past the limit of %d; split the batch", rows, kMaxRows));
  }
  ABSL_RETURN_IF_ERROR(CheckHidden("hidden", request.hidden, student));
  if (request.teacher_head != nullptr && !request.teachers.empty()) {
    return absl::InvalidArgumentError("a teacher_head and teachers by name exclude each other");
  }
  const std::vector<TeacherSpan> teachers = TeachersOf(request);
  if (teachers.empty()) {
    if (!request.cut_vocab) return student.vocab;
    return absl::InvalidArgumentError("cut_vocab has no meaning without a teacher_head");
  }

  if (has_classes && request.cut_vocab) {
    return absl::InvalidArgumentError("cut_vocab has no meaning across tokenizers");
  }
  int64_t longest = 0;
  int64_t teacher_rows = 0;
  for (const auto& [head, hidden] : teachers) {
    if (head == nullptr) return absl::InvalidArgumentError("a teacher has no head");
    ABSL_RETURN_IF_ERROR(CheckHidden("teacher_hidden", hidden, head->spec()));
    if (hidden.rows < 0 || hidden.rows > rows) return CheckTeacherRows(hidden.rows, rows);
    teacher_rows += hidden.rows;
    const int64_t vocab = std::min(student.vocab, head->spec().vocab);
    longest = std::max(longest, vocab);
    if (has_classes && head->spec().vocab != teachers.front().head->spec().vocab) {
      return absl::InvalidArgumentError(
          "across tokenizers, a call's teachers must have vocabularies of one size");
    }
    if (head->spec().vocab != student.vocab && !request.cut_vocab && !has_classes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the student's vocabulary has %d entries and the teacher's %d; if they share a "
          "tokenizer, set cut_vocab to use the first %d of both, and otherwise align the two",
          student.vocab, head->spec().vocab, vocab));
    }
  }
  ABSL_RETURN_IF_ERROR(CheckTeacherRows(teacher_rows, rows));
  return has_classes ? student.vocab : longest;
}

absl::Status CheckPrecision(const Request& request, const DeviceTraits& device, bool grad_bias) {
  if (request.precision == Precision::kExact) return absl::OkStatus();
  if (!device.has_fp8) {
    return absl::InvalidArgumentError(
        absl::StrFormat("precision \"fast\" needs fp8, which %s lacks", device.description));
  }
  const HeadSpec& head = request.head->spec();
  for (const int64_t hidden : {head.hidden, head.frozen_columns}) {
    if (hidden % kFp8Multiple == 0) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "precision \"fast\" needs a hidden size that is a multiple of %d, but it is %d",
        kFp8Multiple, hidden));
  }
  if (grad_bias) return absl::InvalidArgumentError("precision \"fast\" gives no grad_bias");
  return absl::OkStatus();
}

absl::StatusOr<Precision> ParsePrecision(std::string_view name) {
  if (name == "exact") return Precision::kExact;
  if (name == "fast") return Precision::kFast;
  return absl::InvalidArgumentError(
      absl::StrFormat(R"(precision is "%s", but must be "exact" or "fast")",
                      absl::Utf8SafeCHexEscape(name.substr(0, 64))));
}

absl::Status CheckGradients(const HeadSpec& head, bool any, bool grad_bias) {
  if (any && head.norm) {
    return absl::InvalidArgumentError(
        "no gradient passes a head with a final norm; use it as the teacher's, or ask for none");
  }
  if (!grad_bias || head.has_bias) return absl::OkStatus();
  return absl::InvalidArgumentError("grad_bias was asked for, but the head has no bias");
}

}  // namespace lossd::kernels
