#include "lossd/kernels/cpu/gemm.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lossd/kernels/cpu/convert.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace lossd::kernels {
namespace {

constexpr int64_t kBlock = 2048;

float AlphaOf(const GemmArgs& args) { return args.alpha != nullptr ? *args.alpha : 1; }

bool MultipliesBFloat16() {
  constexpr int kNeeded = dnnl_cpu_isa_avx512_core_bf16;
  return (dnnl_get_effective_cpu_isa() & kNeeded) == kNeeded;
}

// With the processor's bf16 dot products, which are twice as fast as float32 or better.
void BFloat16Gemm(const GemmArgs& args) {
  using dnnl::memory;
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto wrap = [](const Matrix& matrix, bool transposed) {
    const auto type =
        matrix.dtype == DType::kFloat32 ? memory::data_type::f32 : memory::data_type::bf16;
    const memory::desc layout =
        transposed
            ? memory::desc({matrix.cols, matrix.rows}, type, memory::dims{1, matrix.pitch()})
            : memory::desc({matrix.rows, matrix.cols}, type, memory::dims{matrix.pitch(), 1});
    return memory(layout, engine, matrix.data);
  };
  const memory a = wrap(args.a, args.transpose_a);
  const memory b = wrap(args.b, args.transpose_b);
  const memory out = wrap(args.out, false);
  float alpha = AlphaOf(args);

  dnnl::primitive_attr attributes;
  attributes.set_scales_mask(DNNL_ARG_SRC, 0);
  if (args.accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  dnnl::stream stream(engine);
  dnnl::matmul({engine, a.get_desc(), b.get_desc(), out.get_desc(), attributes})
      .execute(stream, {{DNNL_ARG_SRC, a},
                        {DNNL_ARG_WEIGHTS, b},
                        {DNNL_ARG_DST, out},
                        {DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC,
                         wrap({&alpha, DType::kFloat32, 1, 1}, false)}});
  stream.wait();
}

// A block of an operand in float32, as BLAS takes it.
class Block {
 public:
  Block(const Matrix& matrix, bool transposed) : matrix_(matrix), transposed_(transposed) {}

  // Selects rows [row, row + rows) and columns [col, col + cols) of the operand as it is used.
  void Select(int64_t row, int64_t rows, int64_t col, int64_t cols) {
    if (transposed_) {
      std::swap(row, col);
      std::swap(rows, cols);
    }
    const auto* first =
        static_cast<const std::byte*>(matrix_.Rows(row, rows).data) + col * SizeOf(matrix_.dtype);
    if (matrix_.dtype == DType::kFloat32) {
      data_ = reinterpret_cast<const float*>(first);
      stride_ = matrix_.pitch();
      return;
    }
    widened_.resize(rows * cols);
#pragma omp parallel for
    for (int64_t r = 0; r < rows; ++r) {
      ToFloat(first + r * matrix_.pitch() * SizeOf(matrix_.dtype), cols, matrix_.dtype,
              &widened_[r * cols]);
    }
    data_ = widened_.data();
    stride_ = cols;
  }

  char transposition() const { return transposed_ ? 'T' : 'N'; }
  const float* data() const { return data_; }
  int64_t stride() const { return stride_; }

 private:
  Matrix matrix_;
  bool transposed_;
  std::vector<float> widened_;
  const float* data_ = nullptr;
  int64_t stride_ = 0;
};

// Block by block, so that widening 16-bit operands takes 32 MiB whatever their size.
void Float32Gemm(const GemmArgs& args) {
  Block a(args.a, args.transpose_a);
  Block b(args.b, args.transpose_b);
  const Matrix& out = args.out;
  for (int64_t row = 0; row < out.rows; row += kBlock) {
    const int64_t rows = std::min(kBlock, out.rows - row);
    for (int64_t k = 0; k < args.depth(); k += kBlock) {
      const int64_t depth = std::min(kBlock, args.depth() - k);
      a.Select(row, rows, k, depth);
      for (int64_t col = 0; col < out.cols; col += kBlock) {
        const int64_t cols = std::min(kBlock, out.cols - col);
        b.Select(k, depth, col, cols);
        dnnl::error::wrap_c_api(
            dnnl_sgemm(a.transposition(), b.transposition(), rows, cols, depth, AlphaOf(args),
                       a.data(), a.stride(), b.data(), b.stride(), args.accumulate || k > 0 ? 1 : 0,
                       static_cast<float*>(out.Rows(row, rows).data) + col, out.pitch()),
            "sgemm");
      }
    }
  }
}

// For a result in 16 bits, whose rows are summed in float32 a few at a time.
void RoundedGemm(GemmArgs args) {
  const Matrix a = args.a;
  const Matrix out = args.out;
  const int64_t most = std::min(out.rows, CeilDiv(kBlock * kBlock, out.cols));
  std::vector<float> sums(most * out.cols);
  for (int64_t first = 0; first < out.rows; first += most) {
    const int64_t rows = std::min(most, out.rows - first);
    args.a = args.transpose_a ? a.Columns(first, rows) : a.Rows(first, rows);
    args.out = {sums.data(), DType::kFloat32, rows, out.cols};
    Float32Gemm(args);
    for (int64_t row = 0; row < rows; ++row) {
      FromFloat(&sums[row * out.cols], out.cols, out.dtype, out.Rows(first + row, 1).data);
    }
  }
}

}  // namespace

absl::Status CpuGemm(const GemmArgs& args) {
  try {
    if (args.a.dtype == DType::kBFloat16 && MultipliesBFloat16()) {
      BFloat16Gemm(args);
    } else if (args.out.dtype != DType::kFloat32) {
      RoundedGemm(args);
    } else {
      Float32Gemm(args);
    }
  } catch (const dnnl::error& error) {
    return absl::InternalError(absl::StrCat("oneDNN failed: ", error.what()));
  }
  return absl::OkStatus();
}

}  // namespace lossd::kernels
