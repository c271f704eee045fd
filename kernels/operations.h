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

// out = alpha a b, or out += alpha a b. a and b share a dtype, and sums are float32. So is out,
// unless it has a's dtype and is overwritten. With `split` only a GPU can do that, for a transposed
// a.
struct GemmArgs {
  Matrix a;
  bool transpose_a = false;
  Matrix b;
  bool transpose_b = false;
  Matrix out;
  const float* alpha = nullptr;  // Null for 1.
  bool accumulate = false;
  std::span<std::byte> scratch;
  // If set, a's data is SplitRows with a's stride, b is not transposed, and out has no gaps.
  std::optional<SplitOperands> split;

  int64_t depth() const { return transpose_a ? a.rows : a.cols; }
};

// logits = rows weight^T
struct Projection {
  Matrix rows;
  Matrix weight;  // [vocab, hidden]
};

// What projections in int8 keep from one slice of a call to the next; see rough.h.
struct RoughMemory {
  std::byte* data = nullptr;  // Null to project exactly.
  bool filled = false;        // By an earlier slice, with the same heads.
};

// Fills in score's logits from the projections, and scores them. If score has no place for logits,
// the device has been found to do without; see fusion.h.
struct ProjectArgs {
  ScoreArgs score;
  Projection student;
  Projection teacher;  // If score has a teacher.
  std::span<std::byte> scratch;
  std::byte* tiles = nullptr;  // On Hopper, TileRowBytes for each row.
  RoughMemory rough;
};

// The GEMM that writes a projection to `logits`, whose rows are `stride` apart.
inline GemmArgs ToGemm(const Projection& projection, float* logits, int64_t stride,
                       std::span<std::byte> scratch) {
  return {.a = projection.rows,
          .b = projection.weight,
          .transpose_b = true,
          .out = {logits, DType::kFloat32, projection.rows.rows, projection.weight.rows, stride},
          .scratch = scratch};
}

// A gradient from upstream that is on the device: none, one number, or one for each input row.
struct Upstream {
  const float* values = nullptr;
  bool per_row = false;
};

// What each work row's stored G is multiplied by.
struct RowWeights {
  const float* weights = nullptr;
  const RowStats* stats = nullptr;
  const int32_t* source = nullptr;
  float scale = 1;
  Upstream upstream;

  // Of the work rows from `row` on.
  RowWeights From(int64_t row) const {
    return {weights + row, stats + row, source + row, scale, upstream};
  }

  LOSSD_INLINE float operator[](int64_t row) const {
    const float late =
        upstream.values == nullptr ? 1 : upstream.values[upstream.per_row ? source[row] : 0];
    return weights[row] * (scale * late) * stats[row].grad_factor;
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
  Matrix in;  // As wide as out, and of its dtype. With null data it stands for all ones.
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

// out = about the mean of in's rows, from a few that are evenly spread. Its error is a sixteenth of
// their spread, which is nothing beside what CombineArgs is left with in any case.
struct MeanRowArgs {
  static constexpr int64_t kMaxRows = 256;

  Matrix in;
  float* out = nullptr;

  constexpr int64_t rows() const { return in.rows < kMaxRows ? in.rows : kMaxRows; }
  constexpr int64_t Row(int64_t index) const { return index * in.rows / rows(); }
};

// out[r] = the sum of weights[i] * (in[i - first] - grad_excess[i] * mean_row) over i in
// [starts[r], starts[r + 1]), which has at most two terms. out has no gaps.
//
// A row of G sums to about 0, so what a head's rows have in common cancels in G W. In the product
// of a rounded row it does not, and it can be far larger than the rest.
struct CombineArgs {
  const float* in = nullptr;  // As wide as out.
  const float* mean_row = nullptr;
  int64_t first = 0;
  const int32_t* starts = nullptr;
  RowWeights weights;
  Matrix out;
};

// out = *factor in, or out += *factor in if out is float32. Both have one shape, and no gaps. They
// may be the same.
struct RescaleArgs {
  Matrix in;
  Matrix out;
  const float* factor = nullptr;  // Null for 1.
  bool accumulate = false;

  LOSSD_INLINE float Factor() const { return factor == nullptr ? 1 : *factor; }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_OPERATIONS_H_
