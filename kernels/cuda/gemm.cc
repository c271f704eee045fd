#include "lossd/kernels/cuda/gemm.h"

#include <array>
#include <bit>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr std::array<float, 2> kZeroAndOne = {0, 1};

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kBFloat16) return CUDA_R_16BF;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_32F;
}

// cuBLAS's fast kernels need whole vectors along each operand's rows. Where only the length of an
// axis stands in the way, as a vocabulary of 50,257 does, its last few entries get a GEMM of their
// own. Returns both, or nothing.
std::optional<std::array<GemmArgs, 2>> CutRaggedEnd(const GemmArgs& args) {
  if (!args.a.is_aligned() || !args.b.is_aligned() || !args.out.is_aligned()) return std::nullopt;
  const auto is_ragged = [](int64_t size) { return size > 64 && size % 8 != 0; };
  const auto cut = [&](int64_t size, auto narrow) {
    std::array<GemmArgs, 2> parts = {args, args};
    narrow(parts[0], 0, size / 8 * 8);
    narrow(parts[1], size / 8 * 8, size % 8);
    return parts;
  };
  const auto narrow = [](Matrix& matrix, bool by_columns, int64_t first, int64_t count) {
    matrix = by_columns ? matrix.Columns(first, count) : matrix.Rows(first, count);
  };
  if (is_ragged(args.out.cols)) {
    return cut(args.out.cols, [&](GemmArgs& part, int64_t first, int64_t count) {
      narrow(part.b, !args.transpose_b, first, count);
      narrow(part.out, true, first, count);
    });
  }
  if (args.transpose_a && is_ragged(args.out.rows)) {
    return cut(args.out.rows, [&](GemmArgs& part, int64_t first, int64_t count) {
      narrow(part.a, true, first, count);
      narrow(part.out, false, first, count);
    });
  }
  if (!args.transpose_a && is_ragged(args.depth()) && args.out.dtype == DType::kFloat32) {
    return cut(args.depth(), [&](GemmArgs& part, int64_t first, int64_t count) {
      narrow(part.a, true, first, count);
      narrow(part.b, args.transpose_b, first, count);
      part.accumulate |= first > 0;
    });
  }
  return std::nullopt;
}

}  // namespace

// A row-major matrix. cuBLAS is column-major, so to it this is the transpose.
struct CudaGemm::Operand {
  static Operand Of(const Matrix& matrix, bool transposed = false) {
    return {matrix.data, TypeOf(matrix.dtype), matrix.rows,
            matrix.cols, matrix.pitch(),       matrix.pitch() * SizeOf(matrix.dtype),
            transposed};
  }

  static Operand OfFp8(const uint8_t* data, int64_t rows, int64_t cols, int64_t pitch,
                       bool transposed) {
    return {data, CUDA_R_8F_E4M3, rows, cols, pitch, pitch, transposed};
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

// Its numbers are on the device, and null for 1.
struct CudaGemm::Product {
  Operand a;
  Operand b;
  const float* alpha = nullptr;
  const float* a_scale = nullptr;  // For fp8.
  const float* b_scale = nullptr;
};

absl::Status CudaGemm::Check(cublasStatus_t status) const {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuBLASLt failed: ", cublas_->GetStatusString(status)));
}

absl::StatusOr<CudaGemm> CudaGemm::Create() {
  CudaGemm gemm;
  ABSL_ASSIGN_OR_RETURN(gemm.cublas_, LoadCublas());
  ABSL_RETURN_IF_ERROR(gemm.Check(gemm.cublas_->Create(&gemm.handle_)));
  ABSL_RETURN_IF_ERROR(ToStatus(FindZeroAndOne(&gemm.zero_and_one_), "loading the kernels"));
  return gemm;
}

absl::Status CudaGemm::Launch(const GemmArgs& args, cudaStream_t stream) const {
  if (const auto parts = CutRaggedEnd(args)) {
    ABSL_RETURN_IF_ERROR(Launch(parts->front(), stream));
    return Launch(parts->back(), stream);
  }
  return Run(
      {Operand::Of(args.a, args.transpose_a), Operand::Of(args.b, args.transpose_b), args.alpha},
      args, stream);
}

absl::Status CudaGemm::LaunchTail(const GemmArgs& args, cudaStream_t stream) const {
  const int64_t depth = RoundUp(args.depth(), kFp8Multiple);
  const SplitRows grad = {args.a.data, args.a.stride};
  return Run(
      {.a = args.transpose_a
                ? Operand::OfFp8(args.split->a.values(), args.out.rows, depth, depth, false)
                : Operand::OfFp8(grad.tail(0), args.out.rows, depth, grad.row_bytes(), false),
       .b = Operand::OfFp8(args.split->b.values(), args.out.cols, depth, depth, true),
       .a_scale = args.alpha,
       .b_scale = args.split->b.scale()},
      args, stream);
}

// Computes out^T = b^T a^T, so b is cuBLAS's first operand.
absl::Status CudaGemm::Run(const Product& product, const GemmArgs& args,
                           cudaStream_t stream) const {
  const Cublas& cublas = *cublas_;
  cublasLtMatmulDescOpaque_t matmul;
  ABSL_RETURN_IF_ERROR(Check(
      cublas.MatmulDescInit_internal(&matmul, sizeof(matmul), CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    const auto* bytes = static_cast<const void*>(&value);
    return Check(cublas.MatmulDescSetAttribute(&matmul, attribute, bytes, sizeof(value)));
  };
  const auto operation = [](const Operand& operand) -> int32_t {
    return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const bool on_device = product.alpha != nullptr;
  const int32_t mode = on_device ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST;
  ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSA, operation(product.b)));
  ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSB, operation(product.a)));
  ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_POINTER_MODE, mode));
  if (product.b_scale != nullptr) {
    ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.b_scale));
  }
  if (product.a_scale != nullptr) {
    ABSL_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.a_scale));
  }

  const auto describe = [&](const Operand& operand, cublasLtMatrixLayoutOpaque_t& layout) {
    return Check(cublas.MatrixLayoutInit_internal(&layout, sizeof(layout), operand.type,
                                                  operand.cols, operand.rows, operand.pitch));
  };
  const Operand result = Operand::Of(args.out);
  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t out;
  ABSL_RETURN_IF_ERROR(describe(product.a, a));
  ABSL_RETURN_IF_ERROR(describe(product.b, b));
  ABSL_RETURN_IF_ERROR(describe(result, out));

  cublasLtMatmulPreferenceOpaque_t preference;
  ABSL_RETURN_IF_ERROR(
      Check(cublas.MatmulPreferenceInit_internal(&preference, sizeof(preference))));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Check(
        cublas.MatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  ABSL_RETURN_IF_ERROR(
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{args.scratch.size()}));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.b.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.a.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result.Alignment()));
  ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.Alignment()));
  if (args.out.dtype != DType::kFloat32) {  // Or a split GEMM might add its parts in 16 bits.
    ABSL_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  }

  // cuBLASLt caches its choice for each shape.
  cublasLtMatmulHeuristicResult_t choice;
  int choices = 0;
  ABSL_RETURN_IF_ERROR(Check(cublas.MatmulAlgoGetHeuristic(handle_, &matmul, &b, &a, &out, &out,
                                                           &preference, 1, &choice, &choices)));
  if (choices == 0) {
    return absl::InternalError(absl::StrFormat("cuBLASLt has no GEMM of size %d x %d x %d",
                                               args.out.rows, args.out.cols, args.depth()));
  }
  const float* constants = on_device ? zero_and_one_ : kZeroAndOne.data();
  return Check(cublas.Matmul(handle_, &matmul, on_device ? product.alpha : constants + 1,
                             product.b.data, &b, product.a.data, &a,
                             constants + int{args.accumulate}, args.out.data, &out, args.out.data,
                             &out, &choice.algo, args.scratch.data(), args.scratch.size(), stream));
}

}  // namespace lossd::kernels
