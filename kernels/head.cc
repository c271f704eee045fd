#include "lossd/kernels/head.h"

#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::kernels {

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
  const FinalNorm final = norm.value_or(FinalNorm{});
  const double cap = softcap.value_or(1);
  return FirstError({CheckNumber("logit_scale", logit_scale, static_cast<float>(logit_scale) != 0,
                                 "finite and not 0"),
                     CheckNumber("softcap", cap, cap >= 1e-6, "finite and at least 1e-6"),
                     CheckNotNegative("the norm's eps", final.eps),
                     CheckFinite("the norm's alpha", final.alpha)});
}

absl::StatusOr<std::unique_ptr<Head>> Head::Allocate(Backend& backend, const HeadSpec& spec) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  ABSL_ASSIGN_OR_RETURN(Buffer memory, backend.Allocate(spec.device_bytes()));
  auto head = absl::WrapUnique(new Head(spec, std::move(memory)));
  const Matrix padding = head->weight().Rows(spec.vocab, PaddedVocab(spec.vocab) - spec.vocab);
  ABSL_RETURN_IF_ERROR(backend.Write(padding.data, absl::Cord(std::string(padding.bytes(), 0))));
  return head;
}

float* Head::bias() const {
  return spec_.has_bias ? reinterpret_cast<float*>(memory_.get() + spec_.weight_bytes()) : nullptr;
}

float* Head::norm() const {
  if (!spec_.norm) return nullptr;
  return reinterpret_cast<float*>(memory_.get() + spec_.weight_bytes() + spec_.bias_bytes());
}

LogitMap Head::logit_map() const {
  return {.bias = bias(),
          .scale = static_cast<float>(spec_.logit_scale),
          .softcap = static_cast<float>(spec_.softcap.value_or(0))};
}

}  // namespace lossd::kernels
