#ifndef LOSSD_KERNELS_MATRIX_H_
#define LOSSD_KERNELS_MATRIX_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lossd::kernels {

enum class DType : uint8_t { kBFloat16, kFloat16, kFloat32 };

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr std::string_view NameOf(DType dtype) {
  if (dtype == DType::kBFloat16) return "bfloat16";
  return dtype == DType::kFloat16 ? "float16" : "float32";
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Rows of logits are padded to this, which keeps odd vocabularies on the fast GEMMs.
constexpr int64_t PaddedVocab(int64_t vocab) { return RoundUp(vocab, 64); }

// A view of row-major memory on a device.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next; 0 if there are no gaps.

  constexpr int64_t pitch() const { return stride != 0 ? stride : cols; }

  // Without the gaps.
  int64_t row_bytes() const { return cols * SizeOf(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }

  // Whether every row starts on a boundary of 16 bytes, as a GPU's fast kernels need.
  bool is_aligned() const {
    return (reinterpret_cast<uintptr_t>(data) | pitch() * SizeOf(dtype)) % 16 == 0;
  }

  Matrix Rows(int64_t first, int64_t count) const {
    return {static_cast<std::byte*>(data) + first * pitch() * SizeOf(dtype), dtype, count, cols,
            stride};
  }

  Matrix Columns(int64_t first, int64_t count) const {
    return {static_cast<std::byte*>(data) + first * SizeOf(dtype), dtype, rows, count, pitch()};
  }
};

// Rows or columns [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATRIX_H_
