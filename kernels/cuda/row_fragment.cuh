#ifndef LOSSD_KERNELS_CUDA_ROW_FRAGMENT_CUH_
#define LOSSD_KERNELS_CUDA_ROW_FRAGMENT_CUH_

#include <cstdint>

#include "lossd/kernels/fusion.h"

namespace lossd::kernels {

inline constexpr int kQuad = 4;

// What one thread has of one row of a GEMM's tile. The threads of a quad share the row: z[i] is the
// logit of column first + Offset(i).
struct RowFragment {
  static constexpr int kCount = kTileColumns / kQuad;

  int64_t row;
  bool live;  // False past the last row. The thread must still take part in shuffles.
  int tile;
  int first;
  float z[kCount];

  static constexpr __device__ int Offset(int i) { return i / 2 * 8 + i % 2; }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_ROW_FRAGMENT_CUH_
