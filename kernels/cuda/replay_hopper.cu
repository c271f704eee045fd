// Some columns of a plain function's G again, in the epilogue of their projection. With the row's
// softmax on its tape (losses/tape.h), G is MissFactor (q - one_hot) and needs no merge.

#include <cstring>
#include <variant>

#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/cuda/tile_gemm.cuh"
#include "lossd/kernels/cuda/tile_softmax.cuh"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 128;

__device__ Softmax SoftmaxOn(const RowTape& tape) {
  ExpSum<float> sum;
  memcpy(&sum, tape.merges, sizeof(sum));
  return Softmax(sum);
}

// Stores (q - one_hot) times the softcap's slope. Its columns count from `begin`, as the map's do.
struct KeepMisses {
  int begin;
  int count;
  int stride;
  LogitMap map;
  const RowTape* tapes;
  __nv_bfloat16* grad;

  __device__ __forceinline__ void operator()(RowFragment& part) const {
    Map</*kQuickCap=*/true>(part, map, count);
    const RowTape& tape = tapes[part.live ? part.row : 0];
    const Softmax softmax = SoftmaxOn(tape);
    const float at_label = Expm1(softmax.LabelLogProb(tape.in));
    const int label = tape.in.label - begin - part.first;
    const auto fill = [&](auto slope) {
#pragma unroll
      for (int i = 0; i < part.kCount; ++i) {
        const float miss = part.Offset(i) == label ? at_label : Exp(softmax.LogProb(part.z[i]));
        part.z[i] = miss * slope(part.z[i]);
      }
    };
    map.softcap == 0 ? fill([](float) { return 1.f; }) : fill(CapSlope(map));
    StoreRounded(part, 1, grad, stride);
  }
};

template <typename Function>
__global__ void FindFactorsKernel(Function function, const __grid_constant__ ScoreArgs args) {
  const int64_t row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= args.rows) return;
  const RowTape& tape = args.tapes[row];
  const float log_prob = SoftmaxOn(tape).LabelLogProb(tape.in);
  args.stats[row].grad_factor =
      function.MissFactor(args, tape.in, log_prob) * args.student_map.scale;
}

}  // namespace

cudaError_t ReplayHopper(const RowFunction& function, const Projection& projection,
                         const ReplayArgs& args, const Hopper& device, cudaStream_t stream) {
  const auto& [score, columns] = args;
  KeepMisses keep = {.begin = static_cast<int>(columns.begin),
                     .count = static_cast<int>(columns.size()),
                     .stride = score.stride,
                     .map = score.student_map,
                     .tapes = score.tapes,
                     .grad = static_cast<__nv_bfloat16*>(score.grad)};
  if (keep.map.bias != nullptr) keep.map.bias += columns.begin;
  LaunchTileGemm<cutlass::bfloat16_t>(projection, keep, {}, device.multiprocessors, stream);
  const auto find_factors = [&]<typename Function>(const Function& chosen) {
    if constexpr (!Function::kUsesTeacher)
      FindFactorsKernel<<<CeilDiv(args.score.rows, kThreads), kThreads, 0, stream>>>(chosen,
                                                                                     args.score);
  };
  std::visit(find_factors, function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
