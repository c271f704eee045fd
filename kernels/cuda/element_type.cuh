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

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_ELEMENT_TYPE_CUH_
