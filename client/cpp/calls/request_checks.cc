#include "lossd/client/calls/request_checks.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/tensors/views.h"
#include "lossd/kernels/api/checks.h"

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

absl::Status CheckTeacherAlone(const Request& request) {
  if (!request.teacher_tokens || request.teacher_tokens->teachers.empty()) {
    return absl::InvalidArgumentError("teacher_alone needs teacher_tokens, with a teacher");
  }
  if (request.head || !request.hidden.shape.empty() || request.teacher_head ||
      request.teacher_hidden || request.grad_input || request.grad_weight || request.grad_bias ||
      request.accumulator) {
    return absl::InvalidArgumentError("teacher_alone takes no heads, hidden states or gradients");
  }
  return CheckLayout("the teacher's tokens",
                     request.teacher_positions.value_or(request.teacher_tokens->input_ids));
}

}  // namespace

absl::Status CheckLargeTensors(const Request& request) {
  if (request.teacher_alone) return CheckTeacherAlone(request);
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
    ABSL_RETURN_IF_ERROR(
        kernels::CheckTeacherRows(CountRows(*request.teacher_hidden), CountRows(request.hidden)));
  }
  if (request.grad_input) {
    ABSL_RETURN_IF_ERROR(CheckFloats("grad_input", *request.grad_input, request.hidden.shape));
  }
  if (request.accumulator && (request.grad_weight || request.grad_bias)) {
    return absl::InvalidArgumentError(
        "a call with an accumulator returns no grad_weight or grad_bias; read the accumulator");
  }
  return CheckHeadGradients(request.head->spec(), request.grad_weight, request.grad_bias);
}

absl::Status CheckHeadGradients(const v1::HeadSpec& head,
                                const std::optional<MutableTensorView>& grad_weight,
                                const std::optional<MutableTensorView>& grad_bias) {
  const std::array<int64_t, 2> shape = {head.weight().shape(0),
                                        head.weight().shape(1) - head.frozen_columns()};
  if (grad_weight) ABSL_RETURN_IF_ERROR(CheckFloats("grad_weight", *grad_weight, shape));
  return grad_bias ? CheckFloats("grad_bias", *grad_bias, {shape.data(), 1}) : absl::OkStatus();
}

std::optional<int64_t> VocabOf(const Request& request) {
  if (request.teacher_alone) {
    return request.teacher_tokens->teachers[0].info().head().weight().shape(0);
  }
  const v1::TensorSpec& weight = request.head->spec().weight();
  if (request.hidden.shape.back() != weight.shape(1)) return std::nullopt;
  int64_t vocab = weight.shape(0);
  if (request.cut_vocab && request.teacher_head) {
    vocab = std::min(vocab, request.teacher_head->spec().weight().shape(0));
  }
  if (request.cut_vocab && request.teacher_tokens) {
    int64_t longest = 0;
    for (const Teacher& teacher : request.teacher_tokens->teachers) {
      longest = std::max(longest, teacher.info().head().weight().shape(0));
    }
    vocab = std::min(vocab, longest);
  }
  return vocab;
}

}  // namespace lossd::client::internal
