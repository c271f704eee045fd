#include "lossd/server/rpc/decode_distribution.h"

#include <array>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/server/rpc/decode.h"

namespace lossd::server {
namespace {

template <typename Args>
absl::Status SetLoss(Args args, const auto& options, DistributionSpec& spec) {
  if (options.has_reduction()) {
    // In the order of operators::Reduction.
    constexpr std::array<std::string_view, 4> kNames = {"none", "sum", "batchmean", "mean"};
    ABSL_RETURN_IF_ERROR(kernels::CheckChoice("reduction", options.reduction(), kNames));
    args.reduction = static_cast<operators::Reduction>(
        std::ranges::find(kNames, options.reduction()) - kNames.begin());
  }
  spec.loss = std::move(args);
  return absl::OkStatus();
}

absl::Status DecodeLoss(const v1::DistributionObjective& objective, DistributionSpec& spec) {
  using operators::DivergenceArgs;
  if (objective.has_jsd()) {
    operators::Jsd jsd;
    if (objective.jsd().has_beta()) jsd.beta = objective.jsd().beta();
    return SetLoss(DivergenceArgs{jsd}, objective.jsd(), spec);
  }
  if (objective.has_kl()) {
    operators::Kl kl = {.log_target = objective.kl().log_target()};
    if (objective.kl().has_eps()) {
      if (kl.log_target) return absl::InvalidArgumentError("eps has no meaning with log_target");
      kl.eps = objective.kl().eps();
    }
    return SetLoss(DivergenceArgs{kl}, objective.kl(), spec);
  }
  if (objective.has_tvd()) return SetLoss(DivergenceArgs{operators::Tvd{}}, objective.tvd(), spec);
  if (!objective.has_cross_entropy()) return absl::InvalidArgumentError("objective is not set");
  const v1::DistributionCrossEntropy& options = objective.cross_entropy();
  operators::CrossEntropyArgs args = {options.label_smoothing(), options.z_loss()};
  if (options.has_softcap()) args.softcap = options.softcap();
  return SetLoss(args, options, spec);
}

}  // namespace

std::string LossName(const v1::DistributionObjective& objective) {
  const auto* field =
      v1::DistributionObjective::descriptor()->FindFieldByNumber(objective.kind_case());
  return field == nullptr ? "unknown" : absl::StrCat("distribution_", field->name());
}

absl::StatusOr<DistributionSpec> DecodeHeader(const v1::DistributionHeader& header) {
  DistributionSpec spec;
  ABSL_RETURN_IF_ERROR(DecodeLoss(header.objective(), spec));
  ABSL_ASSIGN_OR_RETURN(spec.student, DecodeMatrix("student", header.student(), "[rows, vocab]"));
  if (header.has_teacher()) {
    ABSL_ASSIGN_OR_RETURN(spec.teacher, DecodeMatrix("teacher", header.teacher(), "[rows, vocab]"));
  }
  if (header.has_labels()) {
    ABSL_ASSIGN_OR_RETURN(spec.labels, DecodeArray<int64_t>("labels", header.labels()));
  }
  if (header.has_class_weights()) {
    ABSL_ASSIGN_OR_RETURN(spec.class_weights,
                          DecodeArray<float>("class_weights", header.class_weights()));
  }
  if (header.grad_dtype() != v1::D_TYPE_UNSPECIFIED) {
    ABSL_ASSIGN_OR_RETURN(spec.grad, DecodeFloatType("the gradient", header.grad_dtype()));
  }
  if (header.elements_dtype() != v1::D_TYPE_UNSPECIFIED) {
    ABSL_ASSIGN_OR_RETURN(spec.elements, DecodeFloatType("elements", header.elements_dtype()));
  }
  if (header.has_ignore_index()) spec.ignore_index = header.ignore_index();
  if (header.has_upstream_scale()) spec.upstream_scale = header.upstream_scale();
  spec.first_row = header.rows().begin();
  spec.end_row = header.has_rows() ? header.rows().end() : spec.student.rows;
  spec.block_rows = header.block_rows();
  ABSL_ASSIGN_OR_RETURN(spec.piece_bytes, DecodePieceBytes(header));

  spec.denominators = DecodeDenominators(header.denominators());
  return spec;
}

}  // namespace lossd::server
