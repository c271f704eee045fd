// Makes the logits that matter exact, and judges whether the others may stay rough.
//
// Let q and p be the student's and the teacher's probabilities; without a teacher, p is the label's
// one-hot. Near q = p every loss that comes here has a gradient that is a multiple of q - p, and a
// value that is the same multiple of 2 sum (sqrt q - sqrt p)^2. Noise of variance v in a side's
// rough logits adds v sum q^2 to the gradient's squared error, and about v sum q / 2 to the value.

#include <array>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/rough.cuh"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
using Team = BlockTeam<kThreads>;

// A side's logits are repaired if they are above all but this many of its tiles' maxima. Real
// vocabularies put likely tokens close together, so that makes about 40 of them.
constexpr int kRepairedTiles = 16;
constexpr int kMaxRepaired = 1024;  // A row with more has the call project exactly.

// Similar tokens round alike, which the estimates leave out. On GPT-2 and SmolLM2 the true errors
// were up to twice the gradient's estimate and half the value's, and a token's log-probability was
// off by up to a third of the noise's deviation. These limits keep all three within their bounds.
constexpr float kMaxGradientError = 4e-3f;
constexpr float kMaxValueError = 1.5e-3f;
constexpr float kMaxNoise = 0.05f;

// The logit above which a side's are repaired, in every thread. The tiles are taken in as many
// groups as there are threads.
__device__ float CutoffOf(const ExpSum<float>* sums, int tiles) {
  __shared__ float maxima[kThreads];
  __shared__ float cutoff;
  float mine = -FLT_MAX;
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) mine = Max(mine, sums[tile].max);
  maxima[threadIdx.x] = mine;
  __syncthreads();  // The maxima are written, and an earlier call's cutoff has been read.
  int rank = 0;
#pragma unroll 16
  for (int i = 0; i < kThreads; ++i) rank += i < threadIdx.x ? maxima[i] >= mine : maxima[i] > mine;
  if (rank == kRepairedTiles) cutoff = mine;
  __syncthreads();  // The cutoff is written, and the maxima have been read.
  return cutoff;
}

// By a whole warp.
__device__ __forceinline__ float ExactLogit(const Side& side, int64_t row, int column) {
  const auto& [rows, weight] = side.projection;
  const auto* const x = static_cast<const uint4*>(rows.data) + row * (rows.pitch() / 8);
  const auto* const w = static_cast<const uint4*>(weight.data) + column * (weight.pitch() / 8);
  const auto dot = [](uint32_t a, uint32_t b) {
    return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
           __uint_as_float(a & 0xffff0000u) * __uint_as_float(b & 0xffff0000u);
  };
  Sums<float, 1> sum = {};
  const int vectors = rows.cols / 8;
#pragma unroll 8
  for (int i = threadIdx.x % kWarpSize; i < vectors; i += kWarpSize) {
    const uint4 a = __ldg(x + i);
    const uint4 b = __ldcg(w + i);  // Leaves x in the L1 cache.
    sum.values[0] += (dot(a.x, b.x) + dot(a.y, b.y)) + (dot(a.z, b.z) + dot(a.w, b.w));
  }
  return side.keep.map.Apply(MergeLanes(sum, kWarpSize).values[0], Column<float>{column});
}

// One block's row. A column is repaired on every side if any side calls for it.
template <int kSides>
class Row {
 public:
  using Logits = std::array<float, kSides>;

  __device__ Row(const std::array<Side, kSides>& sides, int label) : sides_(sides), label_(label) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) cutoffs_[side] = CutoffOf(Tiles(side), keep().tiles);
  }

  __device__ float* LogitsOf(int side) const {
    return sides_[side].keep.logits + int64_t{blockIdx.x} * keep().stride;
  }

  // Calls whole(side, sums) for each tile with nothing to repair. Whole warps go over the others,
  // and call each(column, logits, matters), where `column` may lie past the vocabulary.
  template <typename Whole, typename Each>
  __device__ __forceinline__ void Walk(Whole whole, Each each) const {
    const int lane = threadIdx.x % kWarpSize;
    // Neighbouring tiles go to different warps.
    for (int first = threadIdx.x / kWarpSize; first < keep().tiles; first += kThreads) {
      const int tile = first + lane * Team::kWarps;
      bool opened = false;
      if (tile < keep().tiles) {
        opened = label_ >= 0 && label_ / kTileColumns == tile;
#pragma unroll
        for (int side = 0; side < kSides; ++side) opened |= Tiles(side)[tile].max > cutoffs_[side];
#pragma unroll
        for (int side = 0; side < kSides; ++side) {
          if (!opened) whole(side, Tiles(side)[tile]);
        }
      }
      for (unsigned left = __ballot_sync(~0u, opened); left != 0; left &= left - 1)
        WalkTile(first + (__ffs(left) - 1) * Team::kWarps, each);
    }
  }

 private:
  __device__ const KeepLogits& keep() const { return sides_[0].keep; }

  __device__ const ExpSum<float>* Tiles(int side) const {
    return sides_[side].keep.sums + int64_t{blockIdx.x} * keep().tiles;
  }

  template <typename Each>
  __device__ __forceinline__ void WalkTile(int tile, Each each) const {
    constexpr int kSteps = kTileColumns / kWarpSize;
    const int first = tile * kTileColumns + threadIdx.x % kWarpSize;
    Logits logits[kSteps];  // All the loads are in flight at once.
#pragma unroll
    for (int i = 0; i < kSteps * kSides; ++i) {
      const int column = first + i / kSides * kWarpSize;
      logits[i / kSides][i % kSides] =
          column < keep().vocab ? LogitsOf(i % kSides)[column] : -FLT_MAX;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = first + step * kWarpSize;
      bool matters = column == label_;
#pragma unroll
      for (int side = 0; side < kSides; ++side) matters |= logits[step][side] > cutoffs_[side];
      each(column, logits[step], matters);
    }
  }

  const std::array<Side, kSides>& sides_;
  int label_;
  Logits cutoffs_;
};

// Makes the logits that matter exact. Returns each side's mean squared miss, in every thread.
template <int kSides>
__device__ std::array<float, kSides> Repair(const std::array<Side, kSides>& sides,
                                            const Row<kSides>& row) {
  // The list has no fixed order, so the squares are summed as integers.
  constexpr float kUnitsInOne = 0x1p32f;
  __shared__ int columns[kMaxRepaired];
  __shared__ int count;
  __shared__ unsigned long long squares[kSides];
  if (threadIdx.x == 0) count = 0;
  if (threadIdx.x < kSides) squares[threadIdx.x] = 0;
  __syncthreads();  // They are zero.
  const auto list = [&](int column, const std::array<float, kSides>&, bool matters) {
    const int place = matters ? atomicAdd(&count, 1) : kMaxRepaired;
    if (place < kMaxRepaired) columns[place] = column;
  };
  row.Walk([](int, const ExpSum<float>&) {}, list);
  __syncthreads();  // The list is whole, and the rough logits have been read.

  const int listed = count <= kMaxRepaired ? count : 0;
#pragma unroll 1
  for (int i = threadIdx.x / kWarpSize; i < listed * kSides; i += Team::kWarps) {
    const int side = i % kSides, column = columns[i / kSides];
    float& logit = row.LogitsOf(side)[column];
    const float rough = logit;
    const float exact = ExactLogit(sides[side], blockIdx.x, column);
    __syncwarp();  // Every lane has read the logit.
    if (threadIdx.x % kWarpSize != 0) continue;
    logit = exact;
    const float square = Min((exact - rough) * (exact - rough), 1e3f);
    atomicAdd(squares + side, static_cast<unsigned long long>(square * kUnitsInOne));
  }
  __syncthreads();  // The logits and the squares are written.
  std::array<float, kSides> noise;
#pragma unroll
  for (int side = 0; side < kSides; ++side) noise[side] = squares[side] / kUnitsInOne / listed;
  return noise;  // NaN if none was listed.
}

// One block per row.
template <int kSides>
__global__ void __launch_bounds__(kThreads, 4)
    RepairKernel(const __grid_constant__ std::array<Side, kSides> sides, const int32_t* labels,
                 RoughErrors* row_errors, Gate gate) {
  __shared__ Partial of_warps[Team::kWarps];
  if (!gate.is_open()) return;
  Team team(of_warps);
  const int label = labels != nullptr ? labels[blockIdx.x] : -1;
  const float sharpness = sides[0].keep.sharpness;
  const Row<kSides> row(sides, label);
  const std::array<float, kSides> noise = Repair<kSides>(sides, row);

  ExpSum<float> sums[kSides];
  for (ExpSum<float>& sum : sums) sum = {sharpness};
  const auto sum_column = [&](int column, const std::array<float, kSides>& logits, bool) {
#pragma unroll
    for (int side = 0; side < kSides; ++side)
      sums[side].Merge({sharpness, logits[side], static_cast<float>(column)});
  };
  row.Walk([&](int side, const ExpSum<float>& tile) { sums[side].Merge(tile); }, sum_column);
  float log_sums[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    const ExpSum<float>& sum = sums[side] = team.Merge(sums[side]);
    if (threadIdx.x == 0) sides[side].softmax[blockIdx.x] = {sum.max, sum.argmax, sum.rest};
    log_sums[side] = Log1p(sum.rest);
  }

  const auto probability = [&](int side, float logit) {
    return Exp((logit - sums[side].max) * sharpness - log_sums[side]);
  };
  RoughErrors errors;
  const auto add_rough = [&](int side, float mass, float most) {
    const float variance = noise[side] * sharpness * sharpness;
    errors.gradient_error += variance * mass * most;
    errors.value_error += variance * mass / 2;
  };
  const auto add_tile = [&](int side, const ExpSum<float>& tile) {
    const float most = probability(side, tile.max);
    add_rough(side, most * (1 + tile.rest), most);
  };
  const auto add_column = [&](int column, std::array<float, kSides> logits, bool matters) {
    const float q = probability(0, logits[0]);
    const float p = kSides == 2 ? probability(kSides - 1, logits[kSides - 1]) : column == label;
    errors.gradient += (q - p) * (q - p);
    errors.value += 2 * Max(q + p - 2 * (q * p) * rsqrtf(q * p + FLT_MIN), 0.f);
    if (!matters) add_rough(0, q, q);
    if (!matters && kSides == 2) add_rough(kSides - 1, p, p);
  };
  row.Walk(add_tile, add_column);
  errors = team.Merge(errors);
  errors.noise = Max(noise[0], noise[kSides - 1]) * Max(sharpness * sharpness, 1.f);
  if (threadIdx.x == 0) row_errors[blockIdx.x] = errors;
}

// One block. A NaN fails too.
__global__ void JudgeKernel(const RoughErrors* row_errors, int64_t rows, int32_t* exact) {
  __shared__ Partial of_warps[Team::kWarps];
  if (*exact == 1) return;
  RoughErrors sum;
  for (int row = threadIdx.x; row < rows; row += kThreads) sum.Merge(row_errors[row]);
  sum = Team(of_warps).Merge(sum);
  const bool passes = sum.noise <= kMaxNoise * kMaxNoise * rows &&
                      sum.gradient_error <= kMaxGradientError * kMaxGradientError * sum.gradient &&
                      sum.value_error <= kMaxValueError * sum.value;
  if (threadIdx.x == 0 && !passes) *exact = 1;
}

}  // namespace

void RepairAndJudge(std::span<const Side> sides, const int32_t* labels, RoughErrors* row_errors,
                    int32_t* exact, cudaStream_t stream) {
  const int64_t rows = sides[0].projection.rows.rows;
  const Gate gate = {exact, 0};
  if (sides.size() == 1) {
    RepairKernel<1><<<rows, kThreads, 0, stream>>>({sides[0]}, labels, row_errors, gate);
  } else {
    RepairKernel<2><<<rows, kThreads, 0, stream>>>({sides[0], sides[1]}, labels, row_errors, gate);
  }
  JudgeKernel<<<1, kThreads, 0, stream>>>(row_errors, rows, exact);
}

}  // namespace lossd::kernels
