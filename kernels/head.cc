#include "lossd/kernels/head.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::kernels {

absl::Status CheckStride(std::string_view name, const Matrix& matrix) {
  if (matrix.pitch() >= matrix.cols) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s has a row stride of %d, but its rows have %d entries", name, matrix.stride, matrix.cols));
}

absl::StatusOr<FinalNorm> MakeNorm(NormKind kind, std::optional<double> eps,
                                   std::optional<double> alpha) {
  const bool dyt = kind == NormKind::kDyt;
  if (alpha.has_value() == dyt && eps.has_value() != dyt) {
    return FinalNorm{kind, eps.value_or(0), alpha.value_or(0)};
  }
  return absl::InvalidArgumentError(dyt ? "a DyT norm needs alpha, and takes no eps"
                                        : "this norm needs eps, and takes no alpha");
}

absl::Status HeadSpec::Check() const {
  if (vocab < 1 || hidden < 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the weight has shape [%d, %d], but both sizes must be at least 1", vocab, hidden));
  }
  if (vocab > kMaxVocab || hidden > kMaxHidden) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the weight has shape [%d, %d], past the limit of [%d, %d] for [vocab, hidden]", vocab,
        hidden, kMaxVocab, kMaxHidden));
  }
  if (frozen_columns < 0 || frozen_columns >= hidden) {
    return absl::InvalidArgumentError(
        absl::StrFormat("frozen_columns is %d, but must be in [0, %d), the weight's columns",
                        frozen_columns, hidden));
  }
  const FinalNorm final = norm.value_or(FinalNorm{});
  const double cap = softcap.value_or(1);
  return FirstError({CheckNumber("logit_scale", logit_scale, static_cast<float>(logit_scale) != 0,
                                 "finite and not 0"),
                     CheckNumber("softcap", cap, cap >= 1e-6, "finite and at least 1e-6"),
                     CheckNotNegative("the norm's eps", final.eps),
                     CheckFinite("the norm's alpha", final.alpha)});
}

absl::StatusOr<std::unique_ptr<Head>> Head::Borrow(const HeadSpec& spec, const Matrix& weight,
                                                   float* bias, float* norm) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  if (weight.rows != spec.vocab || weight.cols != spec.hidden || weight.dtype != spec.dtype ||
      (bias != nullptr) != spec.has_bias || (norm != nullptr) != spec.norm.has_value()) {
    return absl::InvalidArgumentError("the head's arrays are not those that its spec describes");
  }
  ABSL_RETURN_IF_ERROR(CheckStride("the weight", weight));
  return absl::WrapUnique(new Head(spec, weight, bias, norm));
}

absl::StatusOr<std::unique_ptr<Head>> Head::Allocate(Backend& backend, const HeadSpec& spec) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  ABSL_ASSIGN_OR_RETURN(Buffer memory, backend.Allocate(spec.device_bytes()));
  auto* const floats = reinterpret_cast<float*>(memory.get() + spec.weight_bytes());
  auto head = absl::WrapUnique(new Head(spec, {memory.get(), spec.dtype, spec.vocab, spec.hidden},
                                        spec.has_bias ? floats : nullptr,
                                        spec.norm ? floats + spec.bias_bytes() / 4 : nullptr));
  head->memory_ = std::move(memory);
  return head;
}

LogitMap Head::logit_map() const {
  return {.bias = bias(),
          .scale = static_cast<float>(spec_.logit_scale),
          .softcap = static_cast<float>(spec_.softcap.value_or(0))};
}

}  // namespace lossd::kernels
