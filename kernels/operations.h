// The arguments of a back end's operations, apart from the row functions'. Pointers are on its
// device.

#ifndef LOSSD_KERNELS_OPERATIONS_H_
#define LOSSD_KERNELS_OPERATIONS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// out = alpha a b, or out += alpha a b. a and b share a dtype; out, and all sums, are float32.
struct GemmArgs {
  Matrix a;
  bool transpose_a = false;
  Matrix b;
  bool transpose_b = false;
  Matrix out;
  const float* alpha = nullptr;  // Null for 1.
  bool accumulate = false;
  std::span<std::byte> scratch;
  // If set, a's data is SplitRows, and b is not transposed.
  std::optional<SplitOperands> split;

  int64_t depth() const { return transpose_a ? a.rows : a.cols; }
};

// logits = rows weight^T
struct Projection {
  Matrix rows;
  Matrix weight;  // [stride, hidden]
};

// Fills in score's logits from the projections, unless it can do without them, and scores them.
struct ProjectArgs {
  ScoreArgs score;
  Projection student;
  Projection teacher;  // If score has a teacher.
  std::span<std::byte> scratch;
};

// The GEMM that writes a projection to `logits`.
inline GemmArgs ToGemm(const Projection& projection, float* logits, std::span<std::byte> scratch) {
  return {.a = projection.rows,
          .b = projection.weight,
          .transpose_b = true,
          .out = {logits, DType::kFloat32, projection.rows.rows, projection.weight.rows},
          .scratch = scratch};
}

// What each work row's stored G is multiplied by.
struct RowWeights {
  const float* weights = nullptr;
  const RowStats* stats = nullptr;
  float scale = 1;

  LOSSD_INLINE float operator[](int64_t row) const {
    return weights[row] * scale * stats[row].grad_factor;
  }
};

// *peak = max(*peak, |weights[i]|) over i < rows. NaN counts as largest.
struct PeakArgs {
  RowWeights weights;
  int64_t rows = 0;
  float* peak = nullptr;
};

// out[i] = in[source[i] - first], times weights[i] / *peak if there is a peak (0 if that is 0).
struct GatherArgs {
  const void* in = nullptr;  // As wide as out, and of its dtype. Null stands for all ones.
  const int32_t* source = nullptr;
  RowWeights weights;
  const float* peak = nullptr;
  Matrix out;
  int64_t first = 0;

  LOSSD_INLINE float Factor(int64_t row) const {
    if (peak == nullptr) return 1;
    return *peak == 0 ? 0 : weights[row] / *peak;
  }
};

// out[r] = the sum of weights[i] * in[i - first] over i in [starts[r], starts[r + 1]).
struct CombineArgs {
  const float* in = nullptr;  // As wide as out.
  int64_t first = 0;
  const int32_t* starts = nullptr;
  RowWeights weights;
  Matrix out;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_OPERATIONS_H_
