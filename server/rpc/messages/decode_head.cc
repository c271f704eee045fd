// The part of decode.h that concerns heads.

#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {
namespace {

// The protocol lists the kinds in the same order, after its own "not set".
static_assert(v1::NormKind_MAX == static_cast<int>(kernels::NormKind::kDyt) + 1);

absl::StatusOr<kernels::FinalNorm> DecodeNorm(const v1::NormSpec& norm) {
  if (norm.kind() == v1::NORM_KIND_UNSPECIFIED || !v1::NormKind_IsValid(norm.kind())) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the norm's kind, %d, is unknown", norm.kind()));
  }
  return kernels::MakeNorm(static_cast<kernels::NormKind>(norm.kind() - 1),
                           norm.has_eps() ? std::optional(norm.eps()) : std::nullopt,
                           norm.has_alpha() ? std::optional(norm.alpha()) : std::nullopt);
}

v1::DType EncodeType(kernels::DType dtype) {
  if (dtype == kernels::DType::kBFloat16) return v1::D_TYPE_BFLOAT16;
  return dtype == kernels::DType::kFloat16 ? v1::D_TYPE_FLOAT16 : v1::D_TYPE_FLOAT32;
}

v1::NormSpec EncodeNorm(const kernels::FinalNorm& norm) {
  v1::NormSpec encoded;
  encoded.set_kind(static_cast<v1::NormKind>(static_cast<int>(norm.kind) + 1));
  if (norm.kind == kernels::NormKind::kDyt) {
    encoded.set_alpha(norm.alpha);
  } else {
    encoded.set_eps(norm.eps);
  }
  return encoded;
}

}  // namespace

void EncodeHead(const HeadKey& key, const kernels::HeadSpec& spec, v1::HeadSpec& out) {
  out.mutable_ref()->set_name(key.name);
  out.mutable_ref()->set_version(key.version);
  out.mutable_weight()->set_dtype(EncodeType(spec.dtype));
  out.mutable_weight()->add_shape(spec.vocab);
  out.mutable_weight()->add_shape(spec.hidden);
  out.set_frozen_columns(spec.frozen_columns);
  out.set_has_bias(spec.has_bias);
  out.set_logit_scale(spec.logit_scale);
  if (spec.softcap) out.set_softcap(*spec.softcap);
  if (spec.norm) *out.mutable_norm() = EncodeNorm(*spec.norm);
}

absl::StatusOr<HeadKey> DecodeHeadRef(std::string_view what, const v1::HeadRef& ref) {
  ABSL_RETURN_IF_ERROR(CheckName(absl::StrFormat("the name of the %s", what), ref.name()));
  ABSL_RETURN_IF_ERROR(
      CheckFingerprint(absl::StrFormat("the version of the %s", what), ref.version()));
  return HeadKey{ref.name(), ref.version()};
}

absl::StatusOr<kernels::HeadSpec> DecodeHeadSpec(const v1::HeadSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const kernels::Matrix weight,
                        DecodeMatrix("the weight", spec.weight(), "[vocab, hidden]"));
  kernels::HeadSpec head = {
      .vocab = weight.rows,
      .hidden = weight.cols,
      .dtype = weight.dtype,
      .has_bias = spec.has_bias(),
      .logit_scale = spec.has_logit_scale() ? spec.logit_scale() : 1,
      .softcap = spec.has_softcap() ? std::optional(spec.softcap()) : std::nullopt,
      .frozen_columns = spec.frozen_columns()};
  if (spec.has_norm()) {
    ABSL_ASSIGN_OR_RETURN(head.norm, DecodeNorm(spec.norm()));
  }
  ABSL_RETURN_IF_ERROR(head.Check());
  return head;
}

absl::StatusOr<std::string> DecodeNormParameters(const v1::PutHeadHeader& header,
                                                 const kernels::HeadSpec& spec) {
  const size_t bytes = spec.norm ? spec.hidden * sizeof(float) : 0;
  const std::string& bias = header.norm_bias();
  if (header.norm_weight().size() != bytes || (!bias.empty() && bias.size() != bytes)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "norm_weight has %d bytes and norm_bias %d, but this head's norm takes %d for each",
        header.norm_weight().size(), bias.size(), bytes));
  }
  return header.norm_weight() + (bias.empty() ? std::string(bytes, 0) : bias);
}

}  // namespace lossd::server
