// Projections on Hopper whose epilogues do a softmax's first pass (tile_softmax.cuh), and the small
// kernels that merge the tiles of each row.
//
// For a divergence that leaves the row kernel a third less to do. For a plain log-probability it
// leaves nothing: the logits never reach memory.

#include <cuda_bf16.h>

#include <optional>
#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/cuda/tile_gemm.cuh"
#include "lossd/kernels/cuda/tile_softmax.cuh"
#include "lossd/kernels/fusion.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 128;
using Team = BlockTeam<kThreads>;

int TilesOf(const ScoreArgs& args) { return static_cast<int>(CeilDiv(args.stride, kTileColumns)); }

bool Suits(const Projection& projection, const LogitMap& map) {
  return CanFuse(projection.rows) && CanFuse(projection.weight) && map.is_identity();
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

__global__ void MergeSoftmaxKernel(KeepLogits tiles, KnownSoftmax* out) {
  const ExpSum<float> sum = MergeTiles(tiles.sums, tiles.tiles, ExpSum<float>{tiles.sharpness});
  if (threadIdx.x == 0) out[blockIdx.x] = {sum.max, sum.argmax, sum.rest};
}

__global__ void GuessLabelLogitKernel(Projection projection, const int32_t* labels,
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
  if (threadIdx.x == 0) guesses[blockIdx.x] = sum.values[0];
}

// Brings the tiles that took another base than the row's into line. Only a row whose label is far
// less likely than its best token has any. Returns the new TileSums::stored.
__device__ float Rebase(const KeepExponentials& tiles, int64_t row, float guess, float base) {
  __shared__ Partial of_warps[Team::kWarps];
  Sums<float, 1> stored = {};
  for (int tile = threadIdx.x / kWarpSize; tile < tiles.tiles; tile += Team::kWarps) {
    const float own = tiles.Base(tiles.sums[row * tiles.tiles + tile].exp.max, guess);
    const float factor = Exp(own - base, tiles.sharpness);
    auto* const pairs = reinterpret_cast<__nv_bfloat162*>(tiles.grad + row * tiles.stride);
    const int end = min((tile + 1) * kTileColumns, tiles.stride) / 2;
    for (int i = tile * kTileColumns / 2 + threadIdx.x % kWarpSize; i < end; i += kWarpSize) {
      const float2 pair = __bfloat1622float2(pairs[i]);
      const __nv_bfloat162 rounded = __floats2bfloat162_rn(pair.x * factor, pair.y * factor);
      pairs[i] = rounded;
      stored.values[0] += __low2float(rounded) + __high2float(rounded);
    }
  }
  // The label's entry is not written again after the merge's barrier.
  return Team(of_warps).Merge(stored).values[0];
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
  if (tiles.grad != nullptr && base != guess) sum.stored = Rebase(tiles, row, guess, base);
  if (threadIdx.x != 0) return;

  sum.Merge({{tiles.sharpness, in.label_logit, static_cast<float>(in.label)}});
  const Softmax softmax(sum.exp);
  const float entropy = softmax.log_sum - tiles.sharpness * sum.gap / (1 + sum.exp.rest);
  RowStats stats = function.Stats(args, in, softmax, entropy, sum.logits);
  if (tiles.grad != nullptr) {
    // The probability that a stored 1 stands for. Only rounding, at a temperature so low that it
    // decides the result, can take it past these bounds.
    const float unit = Exp(Min(Max(softmax.LogProb(base), -60.f), 60.f));
    const __nv_bfloat16 at_label = Expm1(stats.log_prob) / unit;
    tiles.grad[row * tiles.stride + in.label] = at_label;
    stats.grad_excess = sum.stored + static_cast<float>(at_label);  // The true row sums to 0.
    stats.grad_factor = function.MissFactor(args, in, stats.log_prob) * unit;
  }
  args.stats[row] = stats;
  if (args.tapes == nullptr) return;
  // The merges that the function itself would have made.
  args.tapes[row].in = in;
  Record(Sums<float, 2>{-entropy, sum.logits}, Record(sum.exp, args.tapes[row].merges));
}

template <typename Function>
std::optional<cudaError_t> Launch(const Function& function, const ProjectArgs& args,
                                  const Hopper& device, cudaStream_t stream)
  requires(!Function::kUsesTeacher)
{
  const ScoreArgs& score = args.score;
  if (!function.is_plain() || score.entropy_weights != nullptr ||
      score.precision != Precision::kExact || !Suits(args.student, score.student_map)) {
    return std::nullopt;
  }
  static_assert(sizeof(TileSums) <= TileRowBytes(1, false) - TileRowBytes(0, false));
  auto* const guesses = reinterpret_cast<float*>(args.tiles);
  const KeepExponentials tiles = {.vocab = score.vocab,
                                  .stride = score.stride,
                                  .tiles = TilesOf(score),
                                  .sharpness = function.sharpness,
                                  .labels = score.labels,
                                  .guesses = guesses,
                                  .label_logits = guesses + score.rows,
                                  .grad = static_cast<__nv_bfloat16*>(score.grad),
                                  .sums = reinterpret_cast<TileSums*>(guesses + 2 * score.rows)};
  GuessLabelLogitKernel<<<score.rows, kThreads, 0, stream>>>(args.student, score.labels, guesses);
  LaunchTileGemm(args.student, tiles, device.multiprocessors, stream);
  FinishRowKernel<<<score.rows, kThreads, 0, stream>>>(function, score, tiles);
  return cudaGetLastError();
}

template <typename Function>
std::optional<cudaError_t> Launch(const Function& function, const ProjectArgs& args,
                                  const Hopper& device, cudaStream_t stream)
  requires Function::kUsesTeacher
{
  ScoreArgs score = args.score;
  const int64_t sums = score.rows * TilesOf(score);
  if (!Suits(args.student, score.student_map) || !Suits(args.teacher, score.teacher_map) ||
      !FitsCluster(score, device)) {
    return std::nullopt;
  }
  static_assert(sizeof(ExpSum<float>) <= TileRowBytes(1, true) - TileRowBytes(0, true));
  static_assert(2 * sizeof(KnownSoftmax) <= TileRowBytes(0, true));
  KeepLogits tiles = {.vocab = score.vocab,
                      .stride = score.stride,
                      .tiles = TilesOf(score),
                      .sharpness = function.sharpness,
                      .logits = nullptr,
                      .sums = reinterpret_cast<ExpSum<float>*>(args.tiles)};
  auto* known = reinterpret_cast<KnownSoftmax*>(tiles.sums + sums);
  const auto project = [&](const Projection& projection, float* logits) {
    tiles.logits = logits;
    LaunchTileGemm(projection, tiles, device.multiprocessors, stream);
    MergeSoftmaxKernel<<<score.rows, kThreads, 0, stream>>>(tiles, known);
    return std::exchange(known, known + score.rows);
  };
  score.teacher_softmax = project(args.teacher, score.teacher);
  score.student_softmax = project(args.student, score.student);
  return ScoreHopper(function, score, device, stream);
}

}  // namespace

std::optional<cudaError_t> ProjectHopper(const RowFunction& function, const ProjectArgs& args,
                                         const Hopper& device, cudaStream_t stream) {
  // A slice whose vocabulary is cut shorter than its job's has tiles that no GEMM reaches.
  if (PaddedVocab(args.score.vocab) != args.score.stride) return std::nullopt;
  return std::visit([&](const auto& chosen) { return Launch(chosen, args, device, stream); },
                    function);
}

}  // namespace lossd::kernels
