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

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kBFloat16) return CUDA_R_16BF;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_32F;
}

}  // namespace

// A row-major matrix. cuBLAS is column-major, so to it this is the transpose.
struct CudaGemm::Operand {
  static Operand Of(const Matrix& matrix, bool transposed = false) {
    return {matrix.data, TypeOf(matrix.dtype), matrix.rows, matrix.cols,
            matrix.cols, matrix.row_bytes(),   transposed};
  }

  static Operand OfFp8(const uint8_t* data, int64_t rows, int64_t cols, int64_t pitch,
                       bool transposed) {
    return {data, CUDA_R_8F_E4M3, rows, cols, pitch, pitch, transposed};
  }

  absl::Status Describe(cublasLtMatrixLayoutOpaque_t& layout) const {
    return Check(cublasLtMatrixLayoutInit(&layout, type, cols, rows, pitch));
  }

  // No kernel needs more than 16. Owning up to more would let an address choose the algorithm.
  uint32_t Alignment() const {
    return uint32_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(data) | pitch_bytes | 16);
  }

  const void* data;
  cudaDataType type;
  int64_t rows;
  int64_t cols;
  int64_t pitch;
  int64_t pitch_bytes;
  bool transposed;
};

struct CudaGemm::Product {
  absl::Status Init() {
    return Check(cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  }

  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, auto value) {
    const auto* bytes = static_cast<const void*>(&value);
    return Check(cublasLtMatmulDescSetAttribute(&matmul, attribute, bytes, sizeof(value)));
  }

  Operand a;
  Operand b;
  const float* alpha;  // On the device; null for 1.
  cublasLtMatmulDescOpaque_t matmul;
};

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

absl::Status CudaGemm::Launch(const GemmArgs& args, cudaStream_t stream) const {
  Product product = {Operand::Of(args.a, args.transpose_a), Operand::Of(args.b, args.transpose_b),
                     args.alpha};
  ABSL_RETURN_IF_ERROR(product.Init());
  return Run(product, args, stream);
}

absl::Status CudaGemm::LaunchTail(const GemmArgs& args, cudaStream_t stream) const {
  const int64_t depth = RoundUp(args.depth(), kFp8Multiple);
  const SplitRows grad = {args.a.data, args.a.cols};
  Product product = {
      args.transpose_a
          ? Operand::OfFp8(args.split->a.values(), args.out.rows, depth, depth, false)
          : Operand::OfFp8(grad.tail(0), args.out.rows, depth, grad.row_bytes(), false),
      Operand::OfFp8(args.split->b.values(), args.out.cols, depth, depth, true), nullptr};
  ABSL_RETURN_IF_ERROR(product.Init());
  ABSL_RETURN_IF_ERROR(product.Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.split->b.scale()));
  if (args.alpha != nullptr) {
    ABSL_RETURN_IF_ERROR(product.Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.alpha));
  }
  return Run(product, args, stream);
}

// Computes out^T = b^T a^T, so b is cuBLAS's first operand.
absl::Status CudaGemm::Run(Product& product, const GemmArgs& args, cudaStream_t stream) const {
  const auto operation = [](const Operand& operand) -> int32_t {
    return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const bool on_device = product.alpha != nullptr;
  const int32_t mode = on_device ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST;
  ABSL_RETURN_IF_ERROR(product.Set(CUBLASLT_MATMUL_DESC_TRANSA, operation(product.b)));
  ABSL_RETURN_IF_ERROR(product.Set(CUBLASLT_MATMUL_DESC_TRANSB, operation(product.a)));
  ABSL_RETURN_IF_ERROR(product.Set(CUBLASLT_MATMUL_DESC_POINTER_MODE, mode));

  const Operand result = Operand::Of(args.out);
  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t out;
  ABSL_RETURN_IF_ERROR(product.a.Describe(a));
  ABSL_RETURN_IF_ERROR(product.b.Describe(b));
  ABSL_RETURN_IF_ERROR(result.Describe(out));

  cublasLtMatmulPreferenceOpaque_t preference;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceInit(&preference)));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Check(
        cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  ABSL_RETURN_IF_ERROR(
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{args.scratch.size()}));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.b.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.a.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.Alignment()));

  // cuBLASLt caches its choice for each shape.
  cublasLtMatmulHeuristicResult_t choice;
  int choices = 0;
  ABSL_RETURN_IF_ERROR(Check(cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), &product.matmul, &b, &a, &out, &out, &preference, 1, &choice, &choices)));
  if (choices == 0) {
    return absl::InternalError(absl::StrFormat("cuBLASLt has no GEMM of size %d x %d x %d",
                                               args.out.rows, args.out.cols, args.depth()));
  }
  const float* constants = on_device ? zero_and_one_.get() : kZeroAndOne.data();
  return Check(cublasLtMatmul(
      handle_.get(), &product.matmul, on_device ? product.alpha : constants + 1, product.b.data, &b,
      product.a.data, &a, constants + int{args.accumulate}, args.out.data, &out, args.out.data,
      &out, &choice.algo, args.scratch.data(), args.scratch.size(), stream));
}

}  // namespace lossd::kernels
