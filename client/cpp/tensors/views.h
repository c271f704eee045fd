// Checks and converts the caller's views. Every failure is INVALID_ARGUMENT and names the tensor.

#ifndef LOSSD_CLIENT_TENSORS_VIEWS_H_
#define LOSSD_CLIENT_TENSORS_VIEWS_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/tensor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::client::internal {

// A view that is well formed.
absl::Status CheckLayout(std::string_view name, const TensorView& view);

// One that also holds floating-point numbers.
absl::Status CheckFloats(std::string_view name, const TensorView& view);

// The same, of exactly this shape.
absl::Status CheckFloats(std::string_view name, const TensorView& view,
                         std::span<const int64_t> shape);

// And of exactly this type.
absl::Status CheckFloats(std::string_view name, const TensorView& view,
                         std::span<const int64_t> shape, v1::DType dtype);

// The product of all axes but the last. The view must have been checked.
int64_t CountRows(const TensorView& view);

// Dense copies of small tensors, widened to the types of the protocol.
absl::StatusOr<std::vector<float>> CopyFloats(std::string_view name, const TensorView& view);
absl::StatusOr<std::vector<int64_t>> CopyIntegers(std::string_view name, const TensorView& view);

// Of a vector that must outlive the view.
TensorView ViewOf(const kernels::Values& values);

// int32 travels as int64.
v1::DType WireDType(DType dtype);

v1::TensorSpec WireSpec(DType dtype, std::span<const int64_t> shape);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TENSORS_VIEWS_H_
