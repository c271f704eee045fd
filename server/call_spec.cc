#include "lossd/server/call_spec.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/limits.h"

namespace lossd::server {
namespace {

// The plan, the row statistics and the series, for each row and each sequence.
constexpr int64_t kHostBytesPerRow = 192;
constexpr int64_t kHostBytesPerCall = 16 << 10;

}  // namespace

absl::Status CallSpec::Check() const {
  ABSL_RETURN_IF_ERROR(kernels::CheckShapes(request).status());
  for (const auto& [name, input] : small_inputs) {
    if (input.count < 0) {
      return absl::InvalidArgumentError(absl::StrFormat("%s has size %d", name, input.count));
    }
    const int64_t limit = name == "class_weights" ? kernels::kMaxVocab : kernels::kMaxRows + 1;
    if (input.count > limit) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%s has %d entries, past the limit of %d", name, input.count, limit));
    }
  }
  if (lanes < 0 || lanes > kMaxLanes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("lanes is %d, but must be in [0, %d]", lanes, kMaxLanes));
  }
  if (grad_bias && !request.head->spec().has_bias) {
    return absl::InvalidArgumentError("grad_bias was asked for, but the head has no bias");
  }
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
  return {head.vocab, head.hidden, grad_weight.has_value(), grad_bias.has_value()};
}

kernels::Matrix CallSpec::grad_input_shape() const {
  if (!grad_input) return {};
  return {nullptr, *grad_input, request.hidden.rows, request.hidden.cols};
}

int64_t CallSpec::Bytes() const {
  const int64_t work_rows = request.hidden.rows * (small_inputs.contains("nll_labels") ? 2 : 1);
  const auto offsets = small_inputs.find("sequence_offsets");
  const bool on_sequences = offsets != small_inputs.end();
  int64_t bytes = request.hidden.bytes() + request.teacher_hidden.bytes() +
                  grad_input_shape().bytes() + kHostBytesPerCall +
                  (work_rows + (on_sequences ? offsets->second.count : 0)) * kHostBytesPerRow +
                  kernels::Job::DeviceBytes(work_rows, request.head->spec(),
                                            on_sequences && grad_input.has_value());
  for (const auto& [name, input] : small_inputs) bytes += input.bytes();
  if (wants_head_gradient() && !contribution) bytes += head_gradient().device_bytes();
  return bytes;
}

}  // namespace lossd::server
