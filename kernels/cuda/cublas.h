#ifndef LOSSD_KERNELS_CUDA_CUBLAS_H_
#define LOSSD_KERNELS_CUDA_CUBLAS_H_

#include <cublasLt.h>

#include "absl/status/statusor.h"

// NOLINTBEGIN(bugprone-macro-parentheses): these make declarations.
// Applies `apply` to the name of each function that lossd calls.
#define LOSSD_CUBLAS_FUNCTIONS(apply)                                              \
  apply(Create) apply(GetStatusString) apply(Matmul) apply(MatmulAlgoGetHeuristic) \
      apply(MatmulDescInit_internal) apply(MatmulDescSetAttribute)                 \
          apply(MatmulPreferenceInit_internal) apply(MatmulPreferenceSetAttribute) \
              apply(MatrixLayoutInit_internal)

namespace lossd::kernels {

// cuBLASLt's functions, without their prefix.
struct Cublas {
#define LOSSD_MEMBER(name) decltype(cublasLt##name)* name = nullptr;
  LOSSD_CUBLAS_FUNCTIONS(LOSSD_MEMBER)
#undef LOSSD_MEMBER
};
// NOLINTEND(bugprone-macro-parentheses)

// Loads the library, unless the process has it, as it does after `import torch`.
// FAILED_PRECONDITION with what to install.
absl::StatusOr<const Cublas*> LoadCublas();

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_CUBLAS_H_
