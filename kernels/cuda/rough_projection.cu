// The int8 GEMM of rough.cuh, and the order of its steps.

#include <array>
#include <utility>

#include "lossd/kernels/cuda/rough.cuh"
#include "lossd/kernels/cuda/tile_gemm.cuh"
#include "lossd/kernels/rough.h"

namespace lossd::kernels {
namespace {

// Turns the integer products into logits, and goes on as for exact ones.
struct KeepRoughLogits {
  const Int8Rows::Terms* of_rows;
  const Int8Rows::Terms* of_head;  // For whole tiles. Past the vocabulary they may be anything.
  KeepLogits keep;

  __device__ __forceinline__ void operator()(RowFragment& part) const {
    const Int8Rows::Terms row = of_rows[part.live ? part.row : 0];
    const auto logit = [&](float product, float scale, float offset) {
      return fmaf(product * scale, row.scale, offset + row.offset);
    };
#pragma unroll
    for (int i = 0; i < part.kCount; i += 2) {
      const float4 two =
          __ldg(reinterpret_cast<const float4*>(of_head + part.first + part.Offset(i)));
      part.z[i] = logit(part.z[i], two.x, two.y);
      part.z[i + 1] = logit(part.z[i + 1], two.z, two.w);
    }
    keep(part);
  }
};

// Hands out the parts that RoughBytes counts. They lie in the same places for every slice.
class Parts {
 public:
  explicit Parts(std::byte* data) : next_(data) {}

  template <typename T>
  T* Take(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next_, next_ + RoundUp(count * sizeof(T), 256)));
  }

  Int8Rows TakeRows(int64_t rows, int64_t cols) {
    return {Take<int8_t>(rows * cols), Take<Int8Rows::Terms>(rows)};
  }

 private:
  std::byte* next_;
};

}  // namespace

Gate ProjectRoughly(std::span<const Side> sides, const int32_t* labels, const RoughMemory& memory,
                    int multiprocessors, cudaStream_t stream) {
  static_assert(sizeof(RoughErrors) <= 32 && sizeof(ExpSum<float>) == 16);  // See RoughBytes.
  Parts parts(memory.data);
  auto* const exact = parts.Take<int32_t>(1);
  auto* const row_errors = parts.Take<RoughErrors>(kMaxRoughSliceRows);
  const Gate roughly = {exact, 0};
  if (!memory.filled) cudaMemsetAsync(exact, 0, sizeof(*exact), stream);

  std::array<Side, 2> projected;
  for (size_t index = 0; index < sides.size(); ++index) {
    Side& side = projected[index] = sides[index];
    const auto& [rows, weight] = side.projection;
    const int64_t hidden = rows.cols, tiles = side.keep.tiles;
    const auto vector = [&] { return parts.Take<__nv_bfloat16>(hidden); };
    const Frame frame = {vector(), vector(), vector()};
    const Int8Rows of_head = parts.TakeRows(tiles * kTileColumns, hidden);
    const Int8Rows of_rows = parts.TakeRows(kMaxRoughSliceRows, hidden);
    // The repair reads both sides' sums at once.
    side.keep.sums = parts.Take<ExpSum<float>>(kMaxRoughSliceRows * tiles);
    if (!memory.filled) {
      FindFrame(side.projection, frame, stream);
      RoundHead(weight, frame, of_head, stream);
    }
    RoundRows(rows, frame, of_rows, roughly, stream);
    LaunchTileGemm<int8_t>({{.data = of_rows.values, .rows = rows.rows, .cols = hidden},
                            {.data = of_head.values, .rows = weight.rows, .cols = hidden}},
                           KeepRoughLogits{of_rows.terms, of_head.terms, side.keep}, roughly,
                           multiprocessors, stream);
  }
  RepairAndJudge({projected.data(), sides.size()}, labels, row_errors, exact, stream);
  return {exact, 1};
}

}  // namespace lossd::kernels
