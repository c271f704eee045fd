// Projections on Hopper whose epilogues do a softmax's first pass (tile_softmax.cuh), and the small
// kernels that merge the tiles of each row.
//
// For a divergence that leaves the row kernel a third less to do. For a plain log-probability it
// leaves nothing: the logits never reach memory.

#include <cuda_bf16.h>

#include <array>
#include <optional>
#include <span>
#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/cuda/rough.cuh"
#include "lossd/kernels/cuda/tile_gemm.cuh"
#include "lossd/kernels/cuda/tile_softmax.cuh"
#include "lossd/kernels/fusion.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 128;
using Team = BlockTeam<kThreads>;

bool Suits(const Projection& projection) {
  return CanFuse(projection.rows) && CanFuse(projection.weight);
}

// The merge of a row's tiles, in every thread.
template <typename Accumulator>
__device__ Accumulator MergeTiles(const Accumulator* sums, int tiles, Accumulator mine) {
  __shared__ Partial of_warps[Team::kWarps];
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads)
    mine.Merge(sums[int64_t{blockIdx.x} * tiles + tile]);
  return Team(of_warps).Merge(mine);
}

// The kernels have one block per row.

__global__ void MergeSoftmaxKernel(KeepLogits tiles, KnownSoftmax* out, Gate gate) {
  if (!gate.is_open()) return;
  const ExpSum<float> sum = MergeTiles(tiles.sums, tiles.tiles, ExpSum<float>{tiles.sharpness});
  if (threadIdx.x == 0) out[blockIdx.x] = {sum.max, sum.argmax, sum.rest};
}

__global__ void GuessLabelLogitKernel(Projection projection, LogitMap map, const int32_t* labels,
                                      float* guesses) {
  __shared__ Partial of_warps[Team::kWarps];
  const int64_t pairs = projection.rows.cols / 2;
  const auto row_of = [](const Matrix& matrix, int64_t row) {
    return static_cast<const __nv_bfloat162*>(matrix.data) + row * (matrix.pitch() / 2);
  };
  const __nv_bfloat162* x = row_of(projection.rows, blockIdx.x);
  const __nv_bfloat162* w = row_of(projection.weight, labels[blockIdx.x]);
  Sums<float, 1> sum = {};
#pragma unroll 8
  for (int i = threadIdx.x; i < pairs; i += kThreads) {
    const float2 a = __bfloat1622float2(x[i]);
    const float2 b = __bfloat1622float2(w[i]);
    sum.values[0] += a.x * b.x + a.y * b.y;
  }
  sum = Team(of_warps).Merge(sum);
  if (threadIdx.x == 0)
    guesses[blockIdx.x] = map.Apply(sum.values[0], Column<float>{labels[blockIdx.x]});
}

// Brings the tiles that took another base than the row's into line. Only a row whose label is far
// less likely than its best token has any. Returns the new TileSums::excess.
__device__ float Rebase(const KeepExponentials& tiles, int64_t row, float guess, float base) {
  __shared__ Partial of_warps[Team::kWarps];
  Sums<float, 1> excess = {};
  for (int tile = threadIdx.x / kWarpSize; tile < tiles.tiles; tile += Team::kWarps) {
    const TileSums& sums = tiles.sums[row * tiles.tiles + tile];
    const float factor = Exp(tiles.Base(sums.exp.max, guess) - base, tiles.sharpness);
    if (threadIdx.x % kWarpSize == 0) excess.values[0] += sums.excess * factor;
    auto* const pairs = reinterpret_cast<__nv_bfloat162*>(tiles.grad + row * tiles.stride);
    const int end = min((tile + 1) * kTileColumns, tiles.stride) / 2;
    for (int i = tile * kTileColumns / 2 + threadIdx.x % kWarpSize; i < end; i += kWarpSize) {
      const float2 pair = __bfloat1622float2(pairs[i]);
      const __nv_bfloat162 rounded = __floats2bfloat162_rn(pair.x * factor, pair.y * factor);
      pairs[i] = rounded;
      excess.values[0] +=
          (__low2float(rounded) - pair.x * factor) + (__high2float(rounded) - pair.y * factor);
    }
  }
  // The label's entry is not written again after the merge's barrier.
  return Team(of_warps).Merge(excess).values[0];
}

// Completes the row's statistics, and its G.
template <typename Function>
__global__ void FinishRowKernel(Function function, const __grid_constant__ ScoreArgs args,
                                KeepExponentials tiles) {
  const int64_t row = blockIdx.x;
  const RowInputs in = {.label = args.labels[row], .label_logit = tiles.label_logits[row]};
  TileSums sum = MergeTiles(tiles.sums, tiles.tiles, TileSums{{tiles.sharpness}});
  const float guess = tiles.guesses[row];
  const float base = tiles.Base(sum.exp.max, guess);
  if (tiles.grad != nullptr && base != guess) sum.excess = Rebase(tiles, row, guess, base);
  if (threadIdx.x != 0) return;

  sum.Merge({{tiles.sharpness, in.label_logit, static_cast<float>(in.label)}});
  const Softmax softmax(sum.exp);
  const float entropy = softmax.log_sum - tiles.sharpness * sum.gap / (1 + sum.exp.rest);
  RowStats stats = function.Stats(args, in, softmax, entropy, sum.logits);
  if (tiles.grad != nullptr) {
    // The probability that a stored 1 stands for. Only rounding, at a temperature so low that it
    // decides the result, can take it past these bounds.
    const float unit = Exp(Min(Max(softmax.LogProb(base), -60.f), 60.f));
    const float exact = Expm1(stats.log_prob) / unit * CapSlope(tiles.map)(in.label_logit);
    const __nv_bfloat16 at_label = exact;
    tiles.grad[row * tiles.stride + in.label] = at_label;
    stats.grad_excess = sum.excess + (static_cast<float>(at_label) - exact);
    stats.grad_factor = function.MissFactor(args, in, stats.log_prob) * unit * tiles.map.scale;
  }
  args.stats[row] = stats;
  if (args.tapes == nullptr) return;
  // The merges that the function itself would have made.
  args.tapes[row].in = in;
  Record(Sums<float, 2>{-entropy, sum.logits}, Record(sum.exp, args.tapes[row].merges));
}

// For a plain function, in one pass without logits.
template <typename Function>
cudaError_t ThroughExponentials(const Function& function, const ProjectArgs& args,
                                const Hopper& device, cudaStream_t stream) {
  const ScoreArgs& score = args.score;
  static_assert(sizeof(TileSums) <= TileRowBytes(1, false) - TileRowBytes(0, false));
  auto* const guesses = reinterpret_cast<float*>(args.tiles);
  const KeepExponentials tiles = {.vocab = score.vocab,
                                  .stride = score.stride,
                                  .tiles = TilesOf(score.stride),
                                  .sharpness = function.sharpness,
                                  .map = score.student_map,
                                  .labels = score.labels,
                                  .guesses = guesses,
                                  .label_logits = guesses + score.rows,
                                  .grad = static_cast<__nv_bfloat16*>(score.grad),
                                  .sums = reinterpret_cast<TileSums*>(guesses + 2 * score.rows)};
  GuessLabelLogitKernel<<<score.rows, kThreads, 0, stream>>>(args.student, tiles.map, score.labels,
                                                             guesses);
  const auto project = [&](const auto& visit) {
    LaunchTileGemm<cutlass::bfloat16_t>(args.student, visit, {}, device.multiprocessors, stream);
  };
  tiles.map.is_identity() ? project(ExponentialsVisitor<false>{tiles})
                          : project(ExponentialsVisitor<true>{tiles});
  FinishRowKernel<<<score.rows, kThreads, 0, stream>>>(function, score, tiles);
  return cudaGetLastError();
}

cudaError_t ThroughLogits(const RowFunction& function, const ProjectArgs& args,
                          const Hopper& device, cudaStream_t stream) {
  static_assert(sizeof(ExpSum<float>) <= TileRowBytes(1, true) - TileRowBytes(0, true));
  static_assert(2 * sizeof(KnownSoftmax) <= TileRowBytes(0, true));
  ScoreArgs score = args.score;
  const int tiles = TilesOf(score.stride);
  auto* const sums = reinterpret_cast<ExpSum<float>*>(args.tiles);
  auto* const known = reinterpret_cast<KnownSoftmax*>(sums + score.rows * tiles);
  const auto side_of = [&](const Projection& projection, const LogitMap& map, float* logits,
                           KnownSoftmax* softmax) {
    return Side{projection,
                {score.vocab, score.stride, tiles, SharpnessOf(function), map, logits, sums},
                softmax};
  };
  const std::array both = {
      side_of(args.student, score.student_map, score.student, known),
      side_of(args.teacher, score.teacher_map, score.teacher, known + score.rows)};
  const std::span sides(both.data(), score.teacher != nullptr ? 2 : 1);
  score.student_softmax = both[0].softmax;
  if (score.teacher != nullptr) score.teacher_softmax = both[1].softmax;

  Gate exactly;
  if (args.rough.data != nullptr) {
    exactly = ProjectRoughly(sides, score.labels, args.rough, device.multiprocessors, stream);
  }
  for (const auto& [projection, keep, softmax] : sides) {
    LaunchTileGemm<cutlass::bfloat16_t>(projection, keep, exactly, device.multiprocessors, stream);
    MergeSoftmaxKernel<<<score.rows, kThreads, 0, stream>>>(keep, softmax, exactly);
  }
  if (const auto error = ScoreInOnePass(function, score, stream)) return *error;
  return ScoreHopper(function, score, device, stream);
}

}  // namespace

std::optional<cudaError_t> ProjectHopper(const RowFunction& function, const ProjectArgs& args,
                                         const Hopper& device, cudaStream_t stream) {
  const ScoreArgs& score = args.score;
  // A slice whose vocabulary is cut shorter than its job's has tiles that no GEMM reaches.
  if (PaddedVocab(score.vocab) != score.stride || !Suits(args.student) ||
      (score.teacher != nullptr && !Suits(args.teacher))) {
    return std::nullopt;
  }
  const auto launch = [&]<typename Function>(const Function& chosen) -> std::optional<cudaError_t> {
    if constexpr (!Function::kUsesTeacher) {
      if (chosen.is_plain() && score.entropy_weights == nullptr &&
          score.precision == Precision::kExact) {
        return ThroughExponentials(chosen, args, device, stream);
      }
    }
    if (!FitsCluster(score, device)) return std::nullopt;
    return ThroughLogits(function, args, device, stream);
  };
  return std::visit(launch, function);
}

}  // namespace lossd::kernels
