#include "lossd/kernels/operators/checks.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace lossd::operators {
namespace {

constexpr double kMaxElements = 0x1p40;

absl::Status Refuse(std::string_view name, const Input& tensor, std::string_view problem) {
  const std::string strides =
      tensor.strides.empty() ? "" : " and strides " + Describe(tensor.strides);
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has shape %s%s, but %s", name, Describe(tensor.shape), strides, problem));
}

// Whether each dimension steps over all those of smaller stride.
bool HasOwnPlaces(const Shape& shape, const Shape& strides) {
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0) return true;
    if (shape[i] > 1) steps.emplace_back(strides[i], shape[i]);
  }
  std::ranges::sort(steps);
  int64_t extent = 1;
  for (const auto& [stride, length] : steps) {
    if (stride < extent) return false;
    extent += stride * (length - 1);
  }
  return true;
}

}  // namespace

std::string Describe(const Shape& shape) { return "[" + absl::StrJoin(shape, ", ") + "]"; }

absl::Status WrongShape(std::string_view name, const Shape& shape, std::string_view wanted) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has shape %s, but must be %s", name, Describe(shape), wanted));
}

Shape StridesOf(const Input& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  Shape strides(tensor.shape.size(), 1);
  for (size_t i = strides.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * tensor.shape[i - 1];
  return strides;
}

absl::StatusOr<View> ViewOf(std::string_view name, const Input& tensor) {
  const Shape& shape = tensor.shape;
  double elements = 1;
  for (const int64_t length : shape) {
    elements *= std::max<int64_t>(length, 1);
    if (length < 0 || length > kMaxDimension || elements > kMaxElements) {
      return Refuse(name, tensor, "lengths must be in [0, 2^30], and their product at most 2^40");
    }
  }
  const Shape strides = StridesOf(tensor);
  if (strides.size() != shape.size()) return Refuse(name, tensor, "needs a stride for each length");
  const View view = {.data = static_cast<std::byte*>(const_cast<void*>(tensor.data)),
                     .stride = shape.size() >= 2 ? strides[shape.size() - 2] : 0,
                     .dtype = tensor.dtype};
  if (std::ranges::count(shape, 0) > 0) return view;

  for (size_t i = 0; i < shape.size(); ++i) {
    if (strides[i] < 0 || static_cast<double>(strides[i]) * (shape[i] - 1) > kMaxElements) {
      return Refuse(name, tensor, "strides must be at least 0, and span at most 2^40 elements");
    }
  }
  if (!shape.empty() && shape.back() > 1 && strides.back() != 1) {
    return Refuse(name, tensor, "its last stride must be 1");
  }
  if (tensor.data == nullptr) return Refuse(name, tensor, "its data is null");
  if (reinterpret_cast<uintptr_t>(tensor.data) % SizeOf(tensor.dtype) != 0) {
    return Refuse(name, tensor,
                  absl::StrFormat("its data is not aligned for %s", NameOf(tensor.dtype)));
  }
  return view;
}

absl::StatusOr<View> ViewOf(std::string_view name, const Output& tensor) {
  const Input input = tensor;
  ABSL_ASSIGN_OR_RETURN(const View view, ViewOf(name, input));
  if (HasOwnPlaces(tensor.shape, StridesOf(input))) return view;
  return Refuse(name, input, "an output's elements must not overlap");
}

absl::Status LeadTensor::FitLength(std::string_view other, const void* data, size_t length,
                                   int64_t wanted) const {
  const Shape found = {data == nullptr ? 0 : static_cast<int64_t>(length)};
  return found[0] == wanted ? absl::OkStatus() : Misfit(other, found, Describe({wanted}));
}

absl::Status LeadTensor::Misfit(std::string_view other, const Shape& found,
                                std::string_view wanted) const {
  return WrongShape(other, found,
                    absl::StrFormat("%s, since %s has shape %s", wanted, name, Describe(shape)));
}

}  // namespace lossd::operators
