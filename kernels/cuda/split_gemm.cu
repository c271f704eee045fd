// The operands of the fp8 GEMMs of Precision::kFast; see split_rows.h. Hopper's fp8 instructions
// want the summed axis last in both operands, so operands are transposed as they are rounded.

#include <cuda_fp8.h>

#include <algorithm>

#include "lossd/kernels/cuda/element_type.cuh"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 128;

// Finding an operand's largest entry would take a pass of its own. So its scale is guessed from a
// sample of rows, with room to spare, and it is rounded again only if an entry does not fit.
constexpr int64_t kSampledRows = 1024;
constexpr float kHeadroom = 4;

// Both start as 0. As unsigned integers, magnitudes are in order, with NaN above them all.
struct Scales {
  unsigned needed;  // Fp8Operand::scale(). It is no less than the guess.
  unsigned guessed;
};

// Four numbers from column `col` of a row, less that of `center` unless it is null.
template <typename T>
__device__ float4 LoadCentered(const T* row, const float* center, int col) {
  const float4 four = LoadFour(row + col);
  if (center == nullptr) return four;
  const float4 off = *reinterpret_cast<const float4*>(center + col);
  return {four.x - off.x, four.y - off.y, four.z - off.z, four.w - off.w};
}

__global__ void ClearCountsKernel(SplitRows grad, int64_t rows) {
  if (const int64_t row = blockIdx.x * kThreads + threadIdx.x; row < rows) *grad.count(row) = 0;
}

__device__ unsigned Magnitude(float4 four) {
  const auto of = [](float value) { return __float_as_uint(value) & 0x7fffffffu; };
  return max(max(of(four.x), of(four.y)), max(of(four.z), of(four.w)));
}

// The scale at which the largest of a warp's magnitudes, times `headroom`, just fits.
__device__ unsigned ScaleFor(unsigned magnitude, float headroom) {
  return __float_as_uint(__uint_as_float(__reduce_max_sync(~0u, magnitude)) / kLargestFp8 *
                         headroom);
}

// One block for each row of the sample.
template <typename T>
__global__ void GuessScaleKernel(Matrix in, const float* center, Scales* scales) {
  const T* const row =
      static_cast<const T*>(in.data) + blockIdx.x * in.rows / gridDim.x * in.pitch();
  unsigned largest = 0;
  for (int col = threadIdx.x * 4; col < in.cols; col += 4 * kThreads)
    largest = max(largest, Magnitude(LoadCentered(row, center, col)));
  const unsigned scale = ScaleFor(largest, kHeadroom);
  if (threadIdx.x % warpSize != 0) return;
  atomicMax(&scales->needed, scale);
  atomicMax(&scales->guessed, scale);
}

// A source says whether there is anything to do, gives four consecutive entries of a row as fp8,
// and is told when its thread has read all.
struct TailSource {
  const uint8_t* data;
  int64_t pitch;

  __device__ bool Begin() const { return true; }
  __device__ uint32_t Read(int64_t row, int col) const {
    return __ldcs(reinterpret_cast<const uint32_t*>(data + row * pitch + col));
  }
  __device__ void End() const {}
};

template <typename T>
struct RoundingSource {
  const T* data;
  int64_t pitch;
  const float* center;
  Scales* scales;
  bool again;
  float factor = 0;
  unsigned largest = 0;

  __device__ bool Begin() {
    const float scale = __uint_as_float(again ? scales->needed : scales->guessed);
    factor = scale == 0 ? 0 : 1 / scale;
    return !again || scales->needed != scales->guessed;
  }
  __device__ uint32_t Read(int64_t row, int col) {
    const float4 four = LoadCentered(data + row * pitch, center, col);
    largest = max(largest, Magnitude(four));
    return __nv_fp8x4_e4m3(
               float4{four.x * factor, four.y * factor, four.z * factor, four.w * factor})
        .__x;
  }
  __device__ void End() const {
    const unsigned needed = ScaleFor(largest, 1);
    if (!again && threadIdx.x % warpSize == 0 && needed > scales->guessed)
      atomicMax(&scales->needed, needed);
  }
};

// out[col, row] = in[row, col], with zeros up to a multiple of 16 rows. One block for each tile; a
// thread turns 16 rows of 4 columns.
template <typename Source>
__global__ void __launch_bounds__(kThreads)
    TransposeKernel(Source source, int64_t rows, int cols, uint8_t* out) {
  // [column][16 rows]. The XOR spreads a warp's accesses over all the banks, both times.
  __shared__ uint4 tile[kTile][kTile / 16];
  const auto place = [&](int col, int part) -> uint4& { return tile[col][part ^ (col / 4 % 8)]; };
  const int64_t first_row = int64_t{blockIdx.x} * kTile;
  const int first_col = blockIdx.y * kTile;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;

  if (!source.Begin()) return;
  uint32_t words[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int64_t row = first_row + 16 * warp + i;
    words[i] =
        row < rows && first_col + 4 * lane < cols ? source.Read(row, first_col + 4 * lane) : 0;
  }
  source.End();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto column = [&](int i) {
      const int both = 0x40 + 0x11 * j;  // Byte j of each of two words.
      return __byte_perm(__byte_perm(words[i], words[i + 1], both),
                         __byte_perm(words[i + 2], words[i + 3], both), 0x5410);
    };
    place(4 * lane + j, warp) = {column(0), column(4), column(8), column(12)};
  }
  __syncthreads();  // The tile is whole.

  const int64_t depth = RoundUp(rows, kFp8Multiple);
  const int part = threadIdx.x % 8;
  for (int col = threadIdx.x / 8; col < kTile; col += kThreads / 8) {
    if (first_col + col >= cols || first_row + 16 * part >= depth) continue;
    *reinterpret_cast<uint4*>(out + (first_col + col) * depth + first_row + 16 * part) =
        place(col, part);
  }
}

template <typename Source>
void Transpose(const Source& source, const Matrix& shape, uint8_t* out, cudaStream_t stream) {
  const dim3 tiles(CeilDiv(shape.rows, kTile), CeilDiv(shape.cols, kTile));
  TransposeKernel<<<tiles, kThreads, 0, stream>>>(source, shape.rows, shape.cols, out);
}

}  // namespace

void ClearSplitRows(const ScoreArgs& args, cudaStream_t stream) {
  if (args.precision != Precision::kFast || args.grad == nullptr) return;
  ClearCountsKernel<<<CeilDiv(args.rows, kThreads), kThreads, 0, stream>>>({args.grad, args.stride},
                                                                           args.rows);
}

cudaError_t PrepareSplitOperands(const GemmArgs& args, cudaStream_t stream) {
  const SplitOperands& split = *args.split;
  if (args.transpose_a) {
    const SplitRows grad = {args.a.data, args.a.stride};
    Transpose(TailSource{static_cast<const uint8_t*>(grad.data), grad.row_bytes()}, args.a,
              split.a.values(), stream);
  }
  if (split.b_is_rounded) return cudaGetLastError();
  auto* const scales = reinterpret_cast<Scales*>(split.b.scale());
  cudaMemsetAsync(scales, 0, sizeof(Scales), stream);
  return WithType(args.b.dtype, [&]<typename T>(T) {
    const T* const b = static_cast<const T*>(args.b.data);
    GuessScaleKernel<T><<<std::min(args.b.rows, kSampledRows), kThreads, 0, stream>>>(
        args.b, split.b_center, scales);
    for (const bool again : {false, true}) {
      Transpose(RoundingSource<T>{b, args.b.pitch(), split.b_center, scales, again}, args.b,
                split.b.values(), stream);
    }
  });
}

}  // namespace lossd::kernels
