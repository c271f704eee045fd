#ifndef LOSSD_KERNELS_CUDA_GEMM_H_
#define LOSSD_KERNELS_CUDA_GEMM_H_

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/cuda/cublas.h"
#include "lossd/kernels/operations.h"

namespace lossd::kernels {

// GEMMs through cuBLASLt, summed in float32 throughout, without TF32. Thread-safe.
class CudaGemm {
 public:
  // For the current device, and for as long as the process lasts.
  static absl::StatusOr<CudaGemm> Create();

  absl::Status Launch(const GemmArgs& args, cudaStream_t stream) const;

  // The fp8 part of a GEMM with `split`, whose operands have been prepared. cuBLAS's fast
  // accumulation would save a tenth of it, but truncates: on GPT-2's head, whose rows have a common
  // direction, it took the error of grad_input past 1e-2.
  absl::Status LaunchTail(const GemmArgs& args, cudaStream_t stream) const;

 private:
  struct Operand;
  struct Product;

  absl::Status Check(cublasStatus_t status) const;
  absl::Status Run(const Product& product, const GemmArgs& args, cudaStream_t stream) const;

  const Cublas* cublas_ = nullptr;
  cublasLtHandle_t handle_ = nullptr;
  const float* zero_and_one_ = nullptr;  // For beta, which must be wherever alpha is.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_GEMM_H_
