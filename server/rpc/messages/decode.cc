#include "lossd/server/rpc/messages/decode.h"

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace lossd::server {

absl::Status CheckRank(std::string_view what, const v1::TensorSpec& tensor, int rank,
                       std::string_view axes) {
  if (tensor.shape_size() == rank) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has %d axes, but must be %s", what, tensor.shape_size(), axes));
}

absl::StatusOr<kernels::DType> DecodeFloatType(std::string_view what, v1::DType dtype) {
  if (dtype == v1::D_TYPE_BFLOAT16) return kernels::DType::kBFloat16;
  if (dtype == v1::D_TYPE_FLOAT16) return kernels::DType::kFloat16;
  if (dtype == v1::D_TYPE_FLOAT32) return kernels::DType::kFloat32;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has dtype %d, but must be bfloat16, float16 or float32", what, dtype));
}

absl::StatusOr<kernels::Matrix> DecodeMatrix(std::string_view what, const v1::TensorSpec& tensor,
                                             std::string_view axes) {
  ABSL_RETURN_IF_ERROR(CheckRank(what, tensor, 2, axes));
  ABSL_ASSIGN_OR_RETURN(const kernels::DType dtype, DecodeFloatType(what, tensor.dtype()));
  return kernels::Matrix{nullptr, dtype, tensor.shape(0), tensor.shape(1)};
}

absl::StatusOr<std::string> DecodeInputName(v1::Input input) {
  if (input == v1::INPUT_UNSPECIFIED || !v1::Input_IsValid(input)) {
    return absl::InvalidArgumentError(absl::StrFormat("input %d is unknown", input));
  }
  return absl::AsciiStrToLower(absl::StripPrefix(v1::Input_Name(input), "INPUT_"));
}

}  // namespace lossd::server
