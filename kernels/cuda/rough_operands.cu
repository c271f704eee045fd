// Hidden states x and a head w in int8. Real ones have a large common direction and a few large
// columns, which would take all of its range. So with means a and b, a balance d and a rotation H,
//
//   x . w = H((x - a) / d) . H((w - b) d) + x . b + (w - b) . a
//
// and only the first term is rounded. H mixes 16 columns; on GPT-2 and SmolLM2, mixing 64 takes no
// more than 5% off the noise.

#include "lossd/kernels/cuda/rough.cuh"

namespace lossd::kernels {
namespace {

constexpr int kFrameThreads = 256;
constexpr int kSamples = 256;
constexpr int kMixed = 16;

// The mean and the variance of one column, over a sample of rows. The higher the `power`, the more
// of them come from the front.
__device__ float2 MomentsOf(const Matrix& matrix, int64_t col, float power) {
  constexpr int kWarps = kFrameThreads / kWarpSize;
  __shared__ float2 of_warps[kWarps][kWarpSize];
  const auto sample = [&](int index) {
    const auto row = static_cast<int64_t>(__powf((index + 0.5f) / kSamples, power) * matrix.rows);
    return static_cast<float>(
        static_cast<const __nv_bfloat16*>(matrix.data)[row * matrix.pitch() + col]);
  };
  const float near = sample(kSamples / 2);  // Against cancellation.
  float2 sums = {};
#pragma unroll 16
  for (int index = threadIdx.x / kWarpSize; index < kSamples; index += kWarps) {
    const float gap = sample(index) - near;
    sums = {sums.x + gap, sums.y + gap * gap};
  }
  __syncthreads();  // An earlier call's sums have been read.
  of_warps[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = sums;
  __syncthreads();  // Every warp's sums are written.
  sums = {};
  for (const auto& warp : of_warps) {
    const float2 part = warp[threadIdx.x % kWarpSize];
    sums = {sums.x + part.x / kSamples, sums.y + part.y / kSamples};
  }
  return {near + sums.x, sums.y - sums.x * sums.x};
}

// One block for each 32 columns. The balance gives a column the same spread in both operands.
__global__ void FindFrameKernel(Projection projection, Frame frame) {
  const int64_t col = int64_t{blockIdx.x} * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t cols = projection.rows.cols;
  const float2 of_rows = MomentsOf(projection.rows, min(col, cols - 1), 1);
  // Likely tokens come first in a vocabulary. Centring on them halves a log-normaliser's error.
  const float2 of_head = MomentsOf(projection.weight, min(col, cols - 1), 3);
  if (threadIdx.x >= kWarpSize || col >= cols) return;
  const float balance = sqrtf(sqrtf(of_rows.y / of_head.y));
  frame.row_mean[col] = of_rows.x;
  frame.head_mean[col] = of_head.x;
  frame.balance[col] = balance > 1e-6f && balance < 1e6f ? balance : 1;
}

// A thread has eight columns from each half of a row, so that a warp's accesses have no gaps.
__device__ __forceinline__ void LoadMine(const __nv_bfloat16* row, int cols, float (&out)[kMixed]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(row + half * cols / 2) + threadIdx.x);
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[8 * half + 2 * i] = __uint_as_float(pairs[i] << 16);
      out[8 * half + 2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000u);
    }
  }
}

// The Hadamard transform, which multiplies lengths by 4.
__device__ __forceinline__ void Rotate(float (&values)[kMixed]) {
#pragma unroll
  for (int step = 1; step < kMixed; step *= 2) {
#pragma unroll
    for (int i = 0; i < kMixed; ++i) {
      if (i & step) continue;
      const float low = values[i];
      values[i] = low + values[i + step];
      values[i + step] = low - values[i + step];
    }
  }
}

// Adding 1.5 * 2^23 leaves the nearest integer in a float's last bits, faster than a conversion.
__device__ __forceinline__ uint32_t RoundFour(const float* values, float factor) {
  const auto bits = [&](int i) { return __float_as_uint(fmaf(values[i], factor, 0x1.8p23f)); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40),
                     0x5410);
}

struct Extent {
  float peak = 0;
  float offset = 0;  // A NaN in the row reaches the logits by this.

  __device__ void Merge(const Extent& other) {
    peak = Max(peak, other.peak);
    offset += other.offset;
  }
};

// One block per row, of whole warps.
template <bool kIsHead>
__global__ void __launch_bounds__(1024)
    RoundKernel(Matrix in, Frame frame, Int8Rows out, Gate gate) {
  __shared__ Extent of_warps[kWarpSize];
  if (!gate.is_open()) return;
  const int64_t row = blockIdx.x;
  const int cols = in.cols;
  const bool has_columns = threadIdx.x < cols / kMixed;
  float values[kMixed];
  Extent extent;
  if (has_columns) {
    float own_mean[kMixed], other_mean[kMixed], balance[kMixed];
    LoadMine(static_cast<const __nv_bfloat16*>(in.data) + row * in.pitch(), cols, values);
    LoadMine(kIsHead ? frame.head_mean : frame.row_mean, cols, own_mean);
    LoadMine(kIsHead ? frame.row_mean : frame.head_mean, cols, other_mean);
    LoadMine(frame.balance, cols, balance);
#pragma unroll
    for (int i = 0; i < kMixed; ++i) {
      const float centered = values[i] - own_mean[i];
      extent.offset += (kIsHead ? centered : values[i]) * other_mean[i];
      values[i] = kIsHead ? centered * balance[i] : __fdividef(centered, balance[i]);
    }
    Rotate(values);
#pragma unroll
    for (const float value : values) extent.peak = Max(extent.peak, Abs(value));
  }
  extent = MergeLanes(extent, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = extent;
  __syncthreads();  // Every warp's extent is written.
  const int lane = threadIdx.x % kWarpSize;
  extent = MergeLanes(lane < blockDim.x / kWarpSize ? of_warps[lane] : Extent{}, kWarpSize);

  const float step = Max(extent.peak, 1e-30f) / 127;
  if (threadIdx.x == 0) out.terms[row] = {step / 4, extent.offset};
  if (!has_columns) return;
  const float factor = 1 / step;
  // The rotated columns lie in any order that is the same in both operands.
  reinterpret_cast<uint4*>(out.values + row * cols)[threadIdx.x] = {
      RoundFour(values, factor), RoundFour(values + 4, factor), RoundFour(values + 8, factor),
      RoundFour(values + 12, factor)};
}

int ThreadsFor(const Matrix& in) { return static_cast<int>(RoundUp(in.cols / kMixed, kWarpSize)); }

}  // namespace

void FindFrame(const Projection& projection, const Frame& frame, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(projection.rows.cols, kWarpSize);
  FindFrameKernel<<<blocks, kFrameThreads, 0, stream>>>(projection, frame);
}

void RoundHead(const Matrix& weight, const Frame& frame, const Int8Rows& out, cudaStream_t stream) {
  RoundKernel<true><<<weight.rows, ThreadsFor(weight), 0, stream>>>(weight, frame, out, {});
}

void RoundRows(const Matrix& rows, const Frame& frame, const Int8Rows& out, Gate gate,
               cudaStream_t stream) {
  RoundKernel<false><<<rows.rows, ThreadsFor(rows), 0, stream>>>(rows, frame, out, gate);
}

}  // namespace lossd::kernels
