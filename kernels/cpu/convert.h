// Conversions between float32 and the 16-bit types, on the host.

#ifndef LOSSD_KERNELS_CPU_CONVERT_H_
#define LOSSD_KERNELS_CPU_CONVERT_H_

#include <cstdint>

#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// Rounds to nearest, ties to even. `in` holds floats, aligned or not.
void FromFloat(const void* in, int64_t count, DType dtype, void* out);

void ToFloat(const void* in, int64_t count, DType dtype, float* out);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_CONVERT_H_
