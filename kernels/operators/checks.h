// Checks of tensors. Each error names the tensor, its shape and the shape that would fit.

#ifndef LOSSD_KERNELS_OPERATORS_CHECKS_H_
#define LOSSD_KERNELS_OPERATORS_CHECKS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/operators/launch.h"
#include "lossd/kernels/operators/tensor.h"

namespace lossd::operators {

// No dimension is longer.
inline constexpr int64_t kMaxDimension = 1 << 30;

// As in "[2, 3]".
std::string Describe(const Shape& shape);

// "`name` has shape ..., but must be `wanted`".
absl::Status WrongShape(std::string_view name, const Shape& shape, std::string_view wanted);

// Of a tensor that has passed a check.
Shape StridesOf(const Input& tensor);

// Checks a tensor of any shape. The view's stride is that of the last dimension but one.
absl::StatusOr<View> ViewOf(std::string_view name, const Input& tensor);
absl::StatusOr<View> ViewOf(std::string_view name, const Output& tensor);

// The tensor whose shape decides those of others.
struct LeadTensor {
  std::string_view name;
  const Shape& shape;

  // For a tensor that must have shape `wanted`, given this one's.
  template <typename Tensor>
  absl::StatusOr<View> Fit(std::string_view other, const Tensor& tensor,
                           const Shape& wanted) const {
    return tensor.shape == wanted ? ViewOf(other, tensor)
                                  : Misfit(other, tensor.shape, Describe(wanted));
  }

  template <typename Tensor>
  absl::StatusOr<View> Fit(std::string_view other, const std::optional<Tensor>& tensor,
                           const Shape& wanted) const {
    return tensor ? Fit(other, *tensor, wanted) : View{};
  }

  // For one that must have this one's own shape.
  template <typename Tensor>
  absl::StatusOr<View> Fit(std::string_view other, const Tensor& tensor) const {
    return Fit(other, tensor, shape);
  }

  // For an array.
  absl::Status FitLength(std::string_view other, const void* data, size_t length,
                         int64_t wanted) const;

  absl::Status Misfit(std::string_view other, const Shape& found, std::string_view wanted) const;
};

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_CHECKS_H_
