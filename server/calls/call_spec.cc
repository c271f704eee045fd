#include "lossd/server/calls/call_spec.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"
#include "lossd/server/scheduling/job.h"

namespace lossd::server {
namespace {

// The plan, the row statistics and the series, for each row and each sequence.
constexpr int64_t kHostBytesPerRow = 192;

}  // namespace

void CallSpec::PlaceTeacherRows(std::byte* buffer) {
  std::vector<kernels::TeacherSpan> spans = teacher_rows->Spans(buffer);
  if (scores_teacher) {
    request.head = spans.front().head;
    request.hidden = spans.front().hidden;
  } else {
    request.teachers = std::move(spans);
  }
}

absl::Status CallSpec::Check() const {
  ABSL_RETURN_IF_ERROR(kernels::CheckShapes(request, small_inputs.contains("classes")).status());
  for (const auto& [name, input] : small_inputs) {
    if (input.count < 0) {
      return absl::InvalidArgumentError(absl::StrFormat("%s has size %d", name, input.count));
    }
    int64_t limit = name == "class_weights" || name.ends_with("classes") ? kernels::kMaxVocab
                                                                         : kernels::kMaxRows + 1;
    if (name.starts_with("teacher_top_")) limit = kMaxTopTokens;
    if (input.count > limit) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%s has %d entries, past the limit of %d", name, input.count, limit));
    }
  }
  if (lanes < 0 || lanes > kMaxLanes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("lanes is %d, but must be in [0, %d]", lanes, kMaxLanes));
  }
  ABSL_RETURN_IF_ERROR(kernels::CheckGradients(
      request.head->spec(), grad_input || wants_head_gradient(), grad_bias.has_value()));
  if ((contribution || await_backward) && !wants_head_gradient()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has no meaning without grad_weight or grad_bias",
                        contribution ? "an accumulator" : "await_backward"));
  }
  if (!contribution) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(CheckName("the accumulator's name", contribution->accumulator));
  return CheckName("the contribution's id", contribution->id);
}

kernels::HeadGradientSpec CallSpec::head_gradient() const {
  const kernels::HeadSpec& head = request.head->spec();
  return {head.vocab, head.trained_columns(), grad_weight.has_value(), grad_bias.has_value()};
}

kernels::Matrix CallSpec::grad_input_shape() const {
  if (!grad_input) return {};
  return {nullptr, *grad_input, request.hidden.rows, request.hidden.cols};
}

int64_t CallSpec::WorkRows() const {
  return request.hidden.rows * (small_inputs.contains("nll_labels") ? 2 : 1);
}

int64_t CallSpec::TopTokens() const {
  const auto ids = small_inputs.find("teacher_top_ids");
  return ids == small_inputs.end() ? 0 : ids->second.count;
}

int64_t CallSpec::ClassTokens() const {
  const auto own = small_inputs.find("classes"), other = small_inputs.find("teacher_classes");
  if (own == small_inputs.end() || other == small_inputs.end()) return 0;
  const std::vector<kernels::TeacherSpan> teachers = TeachersOf(request);
  if (teachers.empty()) return 0;
  return std::max(own->second.count, request.head->spec().vocab) +
         std::max(other->second.count, teachers.front().head->spec().vocab);
}

int64_t CallSpec::HostBytes() const {
  const auto offsets = small_inputs.find("sequence_offsets");
  const int64_t sequences = offsets == small_inputs.end() ? 0 : offsets->second.count;
  // Top tokens and classes are in the plan too, and in the growing buffer that takes them to the
  // device.
  int64_t bytes = kHostBytesPerCall + (WorkRows() + sequences) * kHostBytesPerRow +
                  TopTokens() * 32 + ClassTokens() * 64;
  for (const auto& [name, input] : small_inputs) bytes += input.bytes();
  return bytes + std::max(std::ssize(queries), std::ssize(request.teachers)) * kHostBytesPerQuery;
}

int64_t CallSpec::Bytes() const {
  int64_t bytes = HostBytes() + request.hidden.bytes() + request.teacher_hidden.bytes() +
                  grad_input_shape().bytes() + TopTokens() * 8 + ClassTokens() * 16 +
                  Job::DeviceBytes(request, WorkRows(), grad_input.has_value(),
                                   small_inputs.contains("sequence_offsets"));
  if (teacher_rows && !scores_teacher) bytes += teacher_rows->device_bytes();
  if (wants_head_gradient() && !contribution) bytes += head_gradient().device_bytes();
  return bytes;
}

}  // namespace lossd::server
