#include "lossd/kernels/cpu/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lossd::kernels {
namespace {

uint16_t ToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return std::isnan(value) ? 0x7fc0 : rounded >> 16;  // Rounding could carry a NaN into zero.
}

float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace

void FromFloat(const float* in, int64_t count, DType dtype, void* out) {
  if (dtype == DType::kBFloat16) {
    std::transform(in, in + count, static_cast<uint16_t*>(out),
                   [](float x) { return ToBFloat16(x); });
  } else if (dtype == DType::kFloat16) {
    std::transform(in, in + count, static_cast<_Float16*>(out),
                   [](float x) { return static_cast<_Float16>(x); });
  } else {
    std::copy_n(in, count, static_cast<float*>(out));
  }
}

void ToFloat(const void* in, int64_t count, DType dtype, float* out) {
  if (dtype == DType::kBFloat16) {
    const auto* bits = static_cast<const uint16_t*>(in);
    std::transform(bits, bits + count, out, [](uint16_t x) { return FromBFloat16(x); });
  } else if (dtype == DType::kFloat16) {
    std::copy_n(static_cast<const _Float16*>(in), count, out);
  } else {
    std::copy_n(static_cast<const float*>(in), count, out);
  }
}

}  // namespace lossd::kernels
