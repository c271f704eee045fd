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
      static_cast<const T*>(args.in) + (args.source[row] - args.first) * cols;
  T* __restrict__ out = static_cast<T*>(args.out.data) + row * cols;
  const float factor = args.Factor(row);
#pragma unroll 8
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    out[col] = static_cast<T>(factor * (args.in != nullptr ? static_cast<float>(in[col]) : 1.f));
  }
}

// One block per row.
template <typename T>
__global__ void CombineKernel(CombineArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t cols = args.out.cols;
  const int begin = args.starts[row];
  const int end = args.starts[row + 1];
  T* __restrict__ out = static_cast<T*>(args.out.data) + row * cols;
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    float sum = 0;
    for (int i = begin; i < end; ++i) {
      sum += args.weights[i] * args.in[(i - args.first) * cols + col];
    }
    out[col] = static_cast<T>(sum);
  }
}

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

cudaError_t Combine(const CombineArgs& args, cudaStream_t stream) {
  return WithType(args.out.dtype, [&](auto type) {
    CombineKernel<decltype(type)><<<args.out.rows, kThreads, 0, stream>>>(args);
  });
}

}  // namespace lossd::kernels
