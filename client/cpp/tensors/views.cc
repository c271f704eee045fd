#include "lossd/client/tensors/views.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace lossd::client::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are sent as they lie in memory");

// Far past any memory, and low enough that no count of bytes overflows.
constexpr double kMaxElements = 0x1p56;

bool IsInteger(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

std::string Describe(std::span<const int64_t> shape) {
  return absl::StrFormat("[%s]", absl::StrJoin(shape, ", "));
}

float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float FromFloat16(uint16_t bits) {
  using Limits = std::numeric_limits<float>;
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size = std::ldexp(fraction + (exponent > 0 ? 1024.f : 0.f), std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction == 0 ? Limits::infinity() : Limits::quiet_NaN();
  return (bits >> 15) != 0 ? -size : size;
}

template <typename From, typename To, typename Convert = std::identity>
std::vector<To> Copy(const TensorView& view, Convert convert = {}) {
  const int64_t cols = view.shape.back();
  const int64_t stride = std::max(view.row_stride, cols);
  std::vector<To> values(CountRows(view) * cols);
  for (int64_t i = 0, row = 0; i < std::ssize(values); ++row) {
    const char* source = static_cast<const char*>(view.data) + row * stride * sizeof(From);
    for (int64_t col = 0; col < cols; ++col) {
      From value;
      std::memcpy(&value, source + col * sizeof(From), sizeof(From));
      values[i++] = convert(value);
    }
  }
  return values;
}

}  // namespace

absl::Status CheckLayout(std::string_view name, const TensorView& view) {
  const auto invalid = [&](std::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has shape %s, %s", name, Describe(view.shape), problem));
  };
  if (view.shape.empty()) return invalid("but needs at least one axis");
  if (std::ranges::min(view.shape) < 0) return invalid("but no axis can be negative");
  if (view.row_stride != 0 && (view.shape.size() < 2 || view.row_stride < view.shape.back())) {
    return invalid(absl::StrFormat(
        "so its row_stride cannot be %d: that takes two axes, and is at least the size of the last",
        view.row_stride));
  }
  auto extent = static_cast<double>(std::max(view.row_stride, view.shape.back()));
  for (const int64_t size : std::span(view.shape).first(view.shape.size() - 1)) {
    extent = std::max(extent, 1.0) * static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (extent > kMaxElements) return invalid("which no memory can hold");
  if (view.data == nullptr && std::ranges::min(view.shape) > 0) return invalid("but no data");
  return absl::OkStatus();
}

absl::Status CheckFloats(std::string_view name, const TensorView& view) {
  if (!IsInteger(view.dtype)) return CheckLayout(name, view);
  return absl::InvalidArgumentError(
      absl::StrFormat("%s holds integers, but must be bfloat16, float16 or float32", name));
}

absl::Status CheckFloats(std::string_view name, const TensorView& view,
                         std::span<const int64_t> shape) {
  if (std::ranges::equal(view.shape, shape)) return CheckFloats(name, view);
  return absl::InvalidArgumentError(absl::StrFormat("%s has shape %s, but must have shape %s", name,
                                                    Describe(view.shape), Describe(shape)));
}

absl::Status CheckFloats(std::string_view name, const TensorView& view,
                         std::span<const int64_t> shape, v1::DType dtype) {
  if (WireDType(view.dtype) == dtype) return CheckFloats(name, view, shape);
  const auto text = [](v1::DType wire) {
    return absl::AsciiStrToLower(absl::StripPrefix(v1::DType_Name(wire), "D_TYPE_"));
  };
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s, but must be %s", name, text(WireDType(view.dtype)), text(dtype)));
}

int64_t CountRows(const TensorView& view) {
  return std::accumulate(view.shape.begin(), view.shape.end() - 1, int64_t{1}, std::multiplies());
}

absl::StatusOr<std::vector<float>> CopyFloats(std::string_view name, const TensorView& view) {
  ABSL_RETURN_IF_ERROR(CheckFloats(name, view));
  if (view.dtype == DType::kFloat32) return Copy<float, float>(view);
  return Copy<uint16_t, float>(view, view.dtype == DType::kFloat16 ? FromFloat16 : FromBFloat16);
}

absl::StatusOr<std::vector<int64_t>> CopyIntegers(std::string_view name, const TensorView& view) {
  if (!IsInteger(view.dtype)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s holds floating-point numbers, but must be int32 or int64", name));
  }
  ABSL_RETURN_IF_ERROR(CheckLayout(name, view));
  return view.dtype == DType::kInt32 ? Copy<int32_t, int64_t>(view) : Copy<int64_t, int64_t>(view);
}

TensorView ViewOf(const kernels::Values& values) {
  if (const auto* floats = std::get_if<std::vector<float>>(&values)) {
    return {floats->data(), DType::kFloat32, {std::ssize(*floats)}};
  }
  const auto& integers = std::get<std::vector<int64_t>>(values);
  return {integers.data(), DType::kInt64, {std::ssize(integers)}};
}

v1::DType WireDType(DType dtype) {
  if (IsInteger(dtype)) return v1::D_TYPE_INT64;
  if (dtype == DType::kFloat32) return v1::D_TYPE_FLOAT32;
  return dtype == DType::kFloat16 ? v1::D_TYPE_FLOAT16 : v1::D_TYPE_BFLOAT16;
}

v1::TensorSpec WireSpec(DType dtype, std::span<const int64_t> shape) {
  v1::TensorSpec spec;
  spec.set_dtype(WireDType(dtype));
  spec.mutable_shape()->Add(shape.begin(), shape.end());
  return spec;
}

}  // namespace lossd::client::internal
