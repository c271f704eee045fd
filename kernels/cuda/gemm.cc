#include "lossd/kernels/cuda/gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace lossd::kernels {
namespace {

constexpr std::array<float, 2> kZeroAndOne = {0, 1};

absl::Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuBLASLt failed: ", cublasLtGetStatusString(status)));
}

// cuBLAS is column-major, so to it this is the matrix's transpose.
absl::Status Describe(const Matrix& matrix, cublasLtMatrixLayoutOpaque_t& layout) {
  cudaDataType type = CUDA_R_32F;
  if (matrix.dtype == DType::kBFloat16) type = CUDA_R_16BF;
  if (matrix.dtype == DType::kFloat16) type = CUDA_R_16F;
  return Check(cublasLtMatrixLayoutInit(&layout, type, matrix.cols, matrix.rows, matrix.cols));
}

// No kernel needs more than 16. Owning up to more would let an address choose the algorithm.
uint32_t Alignment(const Matrix& matrix) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_bytes() | 16;
  return uint32_t{1} << std::countr_zero(bits);
}

}  // namespace

absl::StatusOr<CudaGemm> CudaGemm::Create() {
  CudaGemm gemm;
  cublasLtHandle_t handle = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cublasLtCreate(&handle)));
  gemm.handle_.reset(handle);
  void* constants = nullptr;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMalloc(&constants, sizeof(kZeroAndOne)), "allocating"));
  gemm.zero_and_one_.reset(static_cast<float*>(constants));
  ABSL_RETURN_IF_ERROR(ToStatus(
      cudaMemcpy(constants, kZeroAndOne.data(), sizeof(kZeroAndOne), cudaMemcpyHostToDevice),
      "copying"));
  return gemm;
}

// Computes out^T = b^T a^T, so b is cuBLAS's first operand.
absl::Status CudaGemm::Launch(const GemmArgs& args, cudaStream_t stream) const {
  cublasLtMatmulDescOpaque_t matmul;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, int32_t value) {
    return Check(cublasLtMatmulDescSetAttribute(&matmul, attribute, &value, sizeof(value)));
  };
  const bool on_device = args.alpha != nullptr;
  ABSL_RETURN_IF_ERROR(
      set(CUBLASLT_MATMUL_DESC_TRANSA, args.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N));
  ABSL_RETURN_IF_ERROR(
      set(CUBLASLT_MATMUL_DESC_TRANSB, args.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N));
  ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_POINTER_MODE,
                           on_device ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST));

  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t out;
  ABSL_RETURN_IF_ERROR(Describe(args.a, a));
  ABSL_RETURN_IF_ERROR(Describe(args.b, b));
  ABSL_RETURN_IF_ERROR(Describe(args.out, out));

  cublasLtMatmulPreferenceOpaque_t preference;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceInit(&preference)));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Check(
        cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  ABSL_RETURN_IF_ERROR(
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{args.scratch.size()}));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, Alignment(args.b)));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, Alignment(args.a)));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, Alignment(args.out)));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, Alignment(args.out)));

  // cuBLASLt caches its choice for each shape.
  cublasLtMatmulHeuristicResult_t choice;
  int choices = 0;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), &matmul, &b, &a, &out, &out, &preference, 1, &choice, &choices)));
  if (choices == 0) {
    return absl::InternalError(absl::StrFormat("cuBLASLt has no GEMM of size %d x %d x %d",
                                               args.out.rows, args.out.cols, args.depth()));
  }
  const float* constants = on_device ? zero_and_one_.get() : kZeroAndOne.data();
  return Check(cublasLtMatmul(handle_.get(), &matmul, on_device ? args.alpha : constants + 1,
                              args.b.data, &b, args.a.data, &a, constants + int{args.accumulate},
                              args.out.data, &out, args.out.data, &out, &choice.algo,
                              args.scratch.data(), args.scratch.size(), stream));
}

}  // namespace lossd::kernels
