#ifndef LOSSD_KERNELS_CUDA_ELEMENT_TYPE_CUH_
#define LOSSD_KERNELS_CUDA_ELEMENT_TYPE_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// Calls launch(T{}) with the element type of `dtype`.
template <typename Launch>
cudaError_t WithType(DType dtype, Launch launch) {
  if (dtype == DType::kBFloat16) {
    launch(__nv_bfloat16{});
  } else if (dtype == DType::kFloat16) {
    launch(__half{});
  } else {
    launch(float{});
  }
  return cudaGetLastError();
}

template <typename T>
struct alignas(4 * sizeof(T)) FourOf {
  T x, y, z, w;
};

// To an address that is aligned for all four.
template <typename T>
__device__ void StoreFour(T* out, float4 v) {
  *reinterpret_cast<FourOf<T>*>(out) = {static_cast<T>(v.x), static_cast<T>(v.y),
                                        static_cast<T>(v.z), static_cast<T>(v.w)};
}

// From any address.
template <typename T>
__device__ float4 LoadFour(const T* values) {
  using Four = FourOf<T>;
  const bool aligned = reinterpret_cast<uintptr_t>(values) % sizeof(Four) == 0;
  const Four four = aligned ? *reinterpret_cast<const Four*>(values)
                            : Four{values[0], values[1], values[2], values[3]};
  return {static_cast<float>(four.x), static_cast<float>(four.y), static_cast<float>(four.z),
          static_cast<float>(four.w)};
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_ELEMENT_TYPE_CUH_
