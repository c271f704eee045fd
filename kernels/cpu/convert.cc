#include "lossd/kernels/cpu/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace lossd::kernels {
namespace {

uint16_t ToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return std::isnan(value) ? 0x7fc0 : rounded >> 16;  // Rounding could carry a NaN into zero.
}

float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <typename T, typename Round>
void RoundAll(const void* in, int64_t count, void* out, Round round) {
  for (int64_t i = 0; i < count; ++i) {
    float value;
    std::memcpy(&value, static_cast<const char*>(in) + i * sizeof(value), sizeof(value));
    static_cast<T*>(out)[i] = round(value);
  }
}

}  // namespace

void FromFloat(const void* in, int64_t count, DType dtype, void* out) {
  if (dtype == DType::kBFloat16) {
    RoundAll<uint16_t>(in, count, out, [](float x) { return ToBFloat16(x); });
  } else if (dtype == DType::kFloat16) {
    RoundAll<_Float16>(in, count, out, [](float x) { return static_cast<_Float16>(x); });
  } else {
    std::memcpy(out, in, count * sizeof(float));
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
