// The small kernels that apply row weights on the hidden side of the GEMMs; see operations.h.

#include "lossd/kernels/cuda/element_type.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void FindPeakKernel(PeakArgs args) {
  // As unsigned integers, magnitudes are in order, with NaN above them all.
  const int64_t row = blockIdx.x * kThreads + threadIdx.x;
  const unsigned mine = row < args.rows ? __float_as_uint(args.weights[row]) & 0x7fffffffu : 0;
  const unsigned largest = __reduce_max_sync(~0u, mine);
  if (threadIdx.x % warpSize == 0) atomicMax(reinterpret_cast<unsigned*>(args.peak), largest);
}

// One block per row.
template <typename T>
__global__ void GatherKernel(GatherArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t cols = args.out.cols;
  const T* __restrict__ in =
      static_cast<const T*>(args.in.data) + (args.source[row] - args.first) * args.in.pitch();
  T* __restrict__ out = static_cast<T*>(args.out.data) + row * cols;
  const float factor = args.Factor(row);
#pragma unroll 8
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    out[col] =
        static_cast<T>(factor * (args.in.data != nullptr ? static_cast<float>(in[col]) : 1.f));
  }
}

// One block for each 32 columns. Each of its warps takes some of the rows.
template <typename T>
__global__ void MeanRowKernel(MeanRowArgs args) {
  constexpr int kWarps = kThreads / 32;
  __shared__ float of_warps[kWarps][32];
  const int lane = threadIdx.x % 32;
  const int64_t col = blockIdx.x * 32 + lane;
  const T* const in = static_cast<const T*>(args.in.data) + min(col, args.in.cols - 1);
  const float share = 1.f / args.rows();
  float sum = 0;
#pragma unroll 16
  for (int index = threadIdx.x / 32; index < args.rows(); index += kWarps)
    sum += share * static_cast<float>(in[args.Row(index) * args.in.pitch()]);
  of_warps[threadIdx.x / 32][lane] = sum;
  __syncthreads();  // Every warp's sum is written.
  if (threadIdx.x >= 32 || col >= args.in.cols) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += of_warps[warp][lane];
  args.out[col] = sum;
}

// One block per row.
template <typename T>
__global__ void CombineKernel(CombineArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t cols = args.out.cols;
  const int begin = args.starts[row];
  const int end = args.starts[row + 1];
  T* __restrict__ out = static_cast<T*>(args.out.data) + row * cols;
  // A row has at most two labels. Its weights are found once, and not for each column.
  const float* __restrict__ in = args.in + (begin - args.first) * cols;
  const float first = end > begin ? args.weights[begin] : 0;
  const float second = end > begin + 1 ? args.weights[begin + 1] : 0;
  float excess = end > begin ? first * args.weights.stats[begin].grad_excess : 0;
  if (end > begin + 1) excess += second * args.weights.stats[begin + 1].grad_excess;
#pragma unroll 8
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    float sum = end > begin ? first * in[col] - excess * args.mean_row[col] : 0;
    if (end > begin + 1) sum += second * in[cols + col];
    out[col] = static_cast<T>(sum);
  }
}

constexpr int kRescaledByThread = 8;

template <typename In, typename Out>
__global__ void RescaleKernel(RescaleArgs args) {
  const In* in = static_cast<const In*>(args.in.data);
  Out* out = static_cast<Out*>(args.out.data);
  const int64_t count = args.out.rows * args.out.cols;
  const int64_t first = int64_t{blockIdx.x} * kThreads * kRescaledByThread + threadIdx.x;
  const float factor = args.Factor();
  float values[kRescaledByThread];  // All the loads are in flight before the first store.
#pragma unroll
  for (int i = 0; i < kRescaledByThread; ++i) {
    const int64_t at = min(first + i * kThreads, count - 1);
    values[i] = factor * static_cast<float>(in[at]);
    if (args.accumulate && at == first + i * kThreads) values[i] += static_cast<float>(out[at]);
  }
#pragma unroll
  for (int i = 0; i < kRescaledByThread; ++i) {
    if (first + i * kThreads < count) out[first + i * kThreads] = static_cast<Out>(values[i]);
  }
}

__device__ float zero_and_one[2] = {0, 1};

}  // namespace

cudaError_t FindPeak(const PeakArgs& args, cudaStream_t stream) {
  FindPeakKernel<<<CeilDiv(args.rows, kThreads), kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

cudaError_t Gather(const GatherArgs& args, cudaStream_t stream) {
  return WithType(args.out.dtype, [&](auto type) {
    GatherKernel<decltype(type)><<<args.out.rows, kThreads, 0, stream>>>(args);
  });
}

cudaError_t MeanRow(const MeanRowArgs& args, cudaStream_t stream) {
  return WithType(args.in.dtype, [&](auto type) {
    MeanRowKernel<decltype(type)><<<CeilDiv(args.in.cols, 32), kThreads, 0, stream>>>(args);
  });
}

cudaError_t Combine(const CombineArgs& args, cudaStream_t stream) {
  return WithType(args.out.dtype, [&](auto type) {
    CombineKernel<decltype(type)><<<args.out.rows, kThreads, 0, stream>>>(args);
  });
}

cudaError_t Rescale(const RescaleArgs& args, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(args.out.rows * args.out.cols, kThreads * kRescaledByThread);
  cudaError_t error = cudaSuccess;
  WithType(args.in.dtype, [&]<typename In>(In) {
    error = WithType(args.out.dtype, [&]<typename Out>(Out) {
      RescaleKernel<In, Out><<<blocks, kThreads, 0, stream>>>(args);
    });
  });
  return error;
}

cudaError_t FindZeroAndOne(const float** address) {
  void* found = nullptr;
  const cudaError_t error = cudaGetSymbolAddress(&found, zero_and_one);
  *address = static_cast<const float*>(found);
  return error;
}

}  // namespace lossd::kernels
