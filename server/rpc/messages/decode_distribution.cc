#include "lossd/server/rpc/messages/decode_distribution.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {
namespace {

const google::protobuf::FieldDescriptor* LossField(const v1::DistributionObjective& objective) {
  return v1::DistributionObjective::descriptor()->FindFieldByNumber(objective.kind_case());
}

absl::StatusOr<operators::DistributionLoss> DecodeLoss(const v1::DistributionObjective& objective) {
  const auto* field = LossField(objective);
  if (field == nullptr) return absl::InvalidArgumentError("objective is not set");
  ABSL_ASSIGN_OR_RETURN(
      kernels::NamedOptions options,
      DecodeOptions(v1::DistributionObjective::GetReflection()->GetMessage(objective, field)));
  return operators::MakeDistributionLoss(field->name(), std::move(options));
}

}  // namespace

std::string LossName(const v1::DistributionObjective& objective) {
  const auto* field = LossField(objective);
  return field == nullptr ? "unknown" : absl::StrCat("distribution_", field->name());
}

absl::StatusOr<DistributionSpec> DecodeHeader(const v1::DistributionHeader& header) {
  DistributionSpec spec;
  ABSL_ASSIGN_OR_RETURN(spec.loss, DecodeLoss(header.objective()));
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
  ABSL_ASSIGN_OR_RETURN(spec.denominators, DecodeDenominators(header.denominators()));
  return spec;
}

}  // namespace lossd::server
