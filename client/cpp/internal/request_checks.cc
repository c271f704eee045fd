#include "lossd/client/internal/request_checks.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/internal/views.h"

namespace lossd::client::internal {
namespace {

absl::Status CheckHidden(std::string_view name, const TensorView& hidden) {
  ABSL_RETURN_IF_ERROR(CheckFloats(name, hidden));
  if ((hidden.shape.size() == 2 || hidden.shape.size() == 3) && hidden.shape.back() > 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s has shape [%s], but must be [rows, hidden] or [sequences, length, hidden]", name,
      absl::StrJoin(hidden.shape, ", ")));
}

}  // namespace

absl::Status CheckLargeTensors(const Request& request) {
  if (!request.head) return absl::InvalidArgumentError("the request has no head");
  ABSL_RETURN_IF_ERROR(CheckHidden("hidden", request.hidden));
  if (request.teacher_hidden.has_value() != request.teacher_head.has_value()) {
    return absl::InvalidArgumentError("teacher_hidden and teacher_head must be given together");
  }
  if (request.teacher_tokens && request.teacher_hidden) {
    return absl::InvalidArgumentError("teacher_tokens takes the place of teacher_hidden");
  }
  if (request.teacher_positions && !request.teacher_tokens) {
    return absl::InvalidArgumentError("teacher_positions needs teacher_tokens");
  }
  if (request.teacher_hidden) {
    ABSL_RETURN_IF_ERROR(CheckHidden("teacher_hidden", *request.teacher_hidden));
    const int64_t rows = CountRows(request.hidden);
    if (const int64_t teacher_rows = CountRows(*request.teacher_hidden); teacher_rows != rows) {
      return absl::InvalidArgumentError(
          absl::StrFormat("teacher_hidden has %d rows, but hidden has %d", teacher_rows, rows));
    }
  }
  if (request.grad_input) {
    ABSL_RETURN_IF_ERROR(CheckFloats("grad_input", *request.grad_input, request.hidden.shape));
  }
  if (request.accumulator && (request.grad_weight || request.grad_bias)) {
    return absl::InvalidArgumentError(
        "a call with an accumulator returns no grad_weight or grad_bias; read the accumulator");
  }
  return CheckHeadGradients(request.head->spec().weight(), request.grad_weight, request.grad_bias);
}

absl::Status CheckHeadGradients(const v1::TensorSpec& weight,
                                const std::optional<MutableTensorView>& grad_weight,
                                const std::optional<MutableTensorView>& grad_bias) {
  const std::span<const int64_t> shape(weight.shape().data(), weight.shape().size());
  if (grad_weight) ABSL_RETURN_IF_ERROR(CheckFloats("grad_weight", *grad_weight, shape));
  return grad_bias ? CheckFloats("grad_bias", *grad_bias, shape.first(1)) : absl::OkStatus();
}

absl::Status CheckOnePerRow(std::string_view name, int64_t entries, int64_t rows) {
  if (entries == rows) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has %d entries, but needs %d: one for each row", name, entries, rows));
}

absl::Status CheckOffsets(std::span<const int64_t> offsets, std::string_view unit, int64_t count) {
  if (!offsets.empty() && offsets.front() == 0 && offsets.back() == count &&
      std::ranges::is_sorted(offsets)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "sequence_offsets must start at 0, never fall, and end at the number of %s, %d", unit,
      count));
}

absl::Status CheckLabels(std::string_view name, std::span<const int64_t> labels,
                         const Request& request) {
  const v1::TensorSpec& weight = request.head->spec().weight();
  // The server explains a head that does not fit. Its labels would only seem to be at fault.
  if (request.hidden.shape.back() != weight.shape(1)) return absl::OkStatus();
  int64_t vocab = weight.shape(0);
  if (request.cut_vocab && request.teacher_head) {
    vocab = std::min(vocab, request.teacher_head->spec().weight().shape(0));
  }
  if (request.cut_vocab && request.teacher_tokens) {
    for (const Teacher& teacher : request.teacher_tokens->teachers) {
      vocab = std::min(vocab, teacher.info().head().weight().shape(0));
    }
  }
  for (size_t row = 0; row < labels.size(); ++row) {
    if (labels[row] == request.ignore_index || (labels[row] >= 0 && labels[row] < vocab)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d in row %d, but a label must be in [0, %d) or ignore_index, %d",
                        name, labels[row], row, vocab, request.ignore_index));
  }
  return absl::OkStatus();
}

}  // namespace lossd::client::internal
