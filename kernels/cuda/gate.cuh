#ifndef LOSSD_KERNELS_CUDA_GATE_CUH_
#define LOSSD_KERNELS_CUDA_GATE_CUH_

#include <cstdint>

namespace lossd::kernels {

// Lets an earlier kernel decide whether a later one does anything, so that the host need not wait.
struct Gate {
  const int32_t* flag = nullptr;  // Null if it is always open.
  int32_t opens_at = 0;

  __device__ bool is_open() const { return flag == nullptr || *flag == opens_at; }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_GATE_CUH_
