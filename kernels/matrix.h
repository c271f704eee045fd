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

// A view of dense, row-major memory on a back end's device.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t row_bytes() const { return cols * SizeOf(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }

  Matrix Rows(int64_t first, int64_t count) const {
    return {static_cast<std::byte*>(data) + first * row_bytes(), dtype, count, cols};
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATRIX_H_
