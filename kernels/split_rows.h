// G as Precision::kFast stores it. The few large entries of a row are listed in float32, and the
// rest, its tail, are rounded to fp8 (e4m3) for GEMMs that run twice as fast.
//
// An entry is large if it is above 1/32 of the row's norm, so there are fewer than 32^2. The row is
// scaled so that this threshold is the largest fp8 number. On GPT-2's gradients the list has 14
// entries on average and the result is off by 3e-3; at 1/16, 8 entries and 4e-3.

#ifndef LOSSD_KERNELS_SPLIT_ROWS_H_
#define LOSSD_KERNELS_SPLIT_ROWS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

enum class Precision : uint8_t { kExact, kFast };

inline constexpr float kLargestFp8 = 448;
inline constexpr int kNormOverThreshold = 32;
inline constexpr int kMaxLargeEntries = kNormOverThreshold * kNormOverThreshold;
// What fp8 GEMMs ask of each of their sizes.
inline constexpr int64_t kFp8Multiple = 16;

struct LargeEntry {
  int32_t column;
  float value;  // In the tail's units.
};

// A view of such rows. Each is `stride` bytes of tail, with 0 for a large entry; the number of
// large entries; and these, in any order.
struct SplitRows {
  static constexpr int64_t kCountBytes = 128;  // Keeps every tail on a cache line's edge.

  void* data = nullptr;
  int64_t stride = 0;  // A multiple of 64.

  constexpr int capacity() const {
    return static_cast<int>(stride < kMaxLargeEntries ? stride : kMaxLargeEntries);
  }
  constexpr int64_t row_bytes() const {
    return RoundUp(stride + capacity() * int64_t{sizeof(LargeEntry)}, kCountBytes) + kCountBytes;
  }

  LOSSD_INLINE uint8_t* tail(int64_t row) const {
    return static_cast<uint8_t*>(data) + row * row_bytes();
  }
  LOSSD_INLINE int32_t* count(int64_t row) const {
    return reinterpret_cast<int32_t*>(tail(row) + stride);
  }
  LOSSD_INLINE LargeEntry* large(int64_t row) const {
    return reinterpret_cast<LargeEntry*>(count(row) + 2);
  }
};

// The size of a stored row of G.
inline int64_t GradientRowBytes(Precision precision, int64_t stride, DType dtype) {
  return precision == Precision::kFast ? SplitRows{nullptr, stride}.row_bytes()
                                       : stride * SizeOf(dtype);
}

// Memory for an operand of an fp8 GEMM, with the axis that is summed over last: its scale, and
// [width, depth] bytes.
struct Fp8Operand {
  static constexpr int64_t kScaleBytes = 256;

  static int64_t Bytes(int64_t width, int64_t depth) {
    return kScaleBytes + width * RoundUp(depth, kFp8Multiple);
  }

  std::byte* data = nullptr;

  float* scale() const { return reinterpret_cast<float*>(data); }
  uint8_t* values() const { return reinterpret_cast<uint8_t*>(data + kScaleBytes); }
};

// Memory in which a GPU sorts the large entries by column and then by row, so that their products
// with the rows are summed in a fixed order.
struct LargeByColumn {
  std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  constexpr int64_t words() const { return CeilDiv(rows, 32); }  // Of a column's marks.
  // Those that start as zeros: a total, each column's count and start, and the marks.
  constexpr int64_t zeroed_bytes() const { return RoundUp(8 + columns * (2 + words()) * 4, 8); }
  constexpr int64_t bytes() const {
    return zeroed_bytes() + rows * std::min<int64_t>(columns, kMaxLargeEntries) * 8;
  }
};

// What a GEMM needs whose operand `a` is SplitRows. The large entries meet `b` itself, and the tail
// a copy in fp8 with one scale.
struct SplitOperands {
  Fp8Operand a;  // Only if it is to be transposed.
  Fp8Operand b;
  std::byte* by_column = nullptr;   // For a LargeByColumn, if a GPU is to transpose.
  bool b_is_rounded = false;        // By an earlier GEMM.
  const float* b_center = nullptr;  // A row that is first taken off each of the copy's, or null.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_SPLIT_ROWS_H_
