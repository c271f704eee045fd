#include "lossd/kernels/cpu/split_gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/cpu/gemm.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kBlock = 1024;
constexpr uint8_t kFp8NaN = 0x7f;

// To nearest, ties to even. e4m3 has a sign, four bits of exponent with a bias of 7, and three of
// fraction.
uint8_t ToFp8(float value) {
  if (std::isnan(value)) return kFp8NaN;
  const float size = std::min(std::abs(value), kLargestFp8);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 0xf;  // In units of 2^-9.
  return (value < 0 ? 0x80 : 0) | (size < 0x1p-6f ? subnormal : normal);
}

// bfloat16 holds every fp8 number.
const std::array<uint16_t, 256> kBFloat16OfFp8 = [] {
  std::array<uint16_t, 256> table;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15;
    float size = std::ldexp(static_cast<float>((code & 7) + (exponent > 0 ? 8 : 0)),
                            std::max(exponent, 1) - 10);
    if ((code & kFp8NaN) == kFp8NaN) size = NAN;
    table[code] = std::bit_cast<uint32_t>(code < 0x80 ? size : -size) >> 16;
  }
  return table;
}();

// Leaves b's rows as they lie: only the GPU needs them transposed.
void RoundOperand(const Matrix& b, const float* center, const Fp8Operand& out) {
  std::vector<float> values(b.cols);
  const auto read = [&](int64_t row, std::vector<float>& into) {
    ToFloat(b.Rows(row, 1).data, b.cols, b.dtype, into.data());
    for (int64_t col = 0; center != nullptr && col < b.cols; ++col) into[col] -= center[col];
  };
  float peak = 0;
  for (int64_t row = 0; row < b.rows; ++row) {
    read(row, values);
    for (const float value : values)
      peak = std::isnan(value) ? value : std::max(peak, std::abs(value));
  }
  const float scale = *out.scale() = peak / kLargestFp8;
#pragma omp parallel for firstprivate(values)
  for (int64_t row = 0; row < b.rows; ++row) {
    read(row, values);
    std::ranges::transform(values, out.values() + row * b.cols,
                           [&](float value) { return ToFp8(scale == 0 ? 0 : value / scale); });
  }
}

// [rows, cols] of fp8 bytes, whose rows are `pitch` apart, in `memory`.
Matrix Widen(const uint8_t* first, int64_t pitch, int64_t rows, int64_t cols,
             std::vector<uint16_t>& memory) {
  memory.resize(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    std::transform(first + row * pitch, first + row * pitch + cols, &memory[row * cols],
                   [](uint8_t code) { return kBFloat16OfFp8[code]; });
  }
  return {memory.data(), DType::kBFloat16, rows, cols};
}

absl::Status MultiplyTail(const GemmArgs& args, const SplitRows& grad, float alpha) {
  const Fp8Operand& rounded = args.split->b;
  const float factor = alpha * *rounded.scale();
  std::vector<uint16_t> a_memory;
  std::vector<uint16_t> b_memory;
  for (int64_t k = 0; k < args.depth(); k += kBlock) {
    const int64_t depth = std::min(kBlock, args.depth() - k);
    const Matrix b =
        Widen(rounded.values() + k * args.b.cols, args.b.cols, depth, args.b.cols, b_memory);
    for (int64_t m = 0; m < args.out.rows; m += kBlock) {
      const int64_t rows = std::min(kBlock, args.out.rows - m);
      const Matrix a = args.transpose_a
                           ? Widen(grad.tail(k) + m, grad.row_bytes(), depth, rows, a_memory)
                           : Widen(grad.tail(m) + k, grad.row_bytes(), rows, depth, a_memory);
      ABSL_RETURN_IF_ERROR(CpuGemm({.a = a,
                                    .transpose_a = args.transpose_a,
                                    .b = b,
                                    .out = args.out.Rows(m, rows),
                                    .alpha = &factor,
                                    .accumulate = args.accumulate || k > 0}));
    }
  }
  return absl::OkStatus();
}

void AddLargeEntries(const GemmArgs& args, const SplitRows& grad, float alpha) {
  std::vector<float> values(args.b.cols);
  for (int64_t row = 0; row < args.a.rows; ++row) {
    for (const LargeEntry& entry : std::span(grad.large(row), *grad.count(row))) {
      ToFloat(args.b.Rows(args.transpose_a ? row : entry.column, 1).data, args.b.cols, args.b.dtype,
              values.data());
      auto* const out =
          static_cast<float*>(args.out.Rows(args.transpose_a ? entry.column : row, 1).data);
      for (int64_t col = 0; col < args.b.cols; ++col) out[col] += alpha * entry.value * values[col];
    }
  }
}

}  // namespace

float StoreSplitRow(const float* values, const SplitRows& rows, int64_t row) {
  uint8_t* const tail = rows.tail(row);
  int count = 0;
  double sum = 0;
  for (int32_t column = 0; column < rows.stride; ++column) {
    const bool large = std::abs(values[column]) > kLargestFp8 && count < rows.capacity();
    if (large) rows.large(row)[count++] = {column, values[column]};
    tail[column] = ToFp8(large ? 0 : values[column]);
    sum += large ? 0 : values[column];
  }
  *rows.count(row) = count;
  return static_cast<float>(sum);
}

absl::Status CpuSplitGemm(const GemmArgs& args) {
  const SplitRows grad = {args.a.data, args.a.stride};
  const float alpha = args.alpha != nullptr ? *args.alpha : 1;
  if (!args.split->b_is_rounded) RoundOperand(args.b, args.split->b_center, args.split->b);
  ABSL_RETURN_IF_ERROR(MultiplyTail(args, grad, alpha));
  AddLargeEntries(args, grad, alpha);
  return absl::OkStatus();
}

}  // namespace lossd::kernels
