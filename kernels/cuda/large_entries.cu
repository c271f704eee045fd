// The products of G's large entries, which are added to those of its tail; see split_rows.h. The
// entries are listed in no fixed order, and every sum here has one.

#include "lossd/kernels/cuda/element_type.cuh"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;

// out[row] += alpha * the sum of value * b[column] over the row's large entries. One block per row.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    GatherLargeKernel(SplitRows grad, const T* b, int64_t pitch, int64_t cols, const float* alpha,
                      float* out) {
  __shared__ LargeEntry sorted[kMaxLargeEntries];
  const int64_t row = blockIdx.x;
  const int count = min(*grad.count(row), grad.capacity());
  const LargeEntry* const large = grad.large(row);
  for (int i = threadIdx.x; i < count; i += kThreads) {
    int rank = 0;
    for (int j = 0; j < count; ++j) rank += large[j].column < large[i].column;
    sorted[rank] = {large[i].column, large[i].value * (alpha != nullptr ? *alpha : 1)};
  }
  __syncthreads();  // The list is whole.
  for (int col = 4 * threadIdx.x; col < cols && count > 0; col += 4 * kThreads) {
    float4& to = *reinterpret_cast<float4*>(out + row * cols + col);
    float4 sum = to;
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const float value = sorted[i].value;
      const float4 four = LoadFour(b + sorted[i].column * pitch + col);
      sum = {sum.x + value * four.x, sum.y + value * four.y, sum.z + value * four.z,
             sum.w + value * four.w};
    }
    to = sum;
  }
}

// The parts of a LargeByColumn.
struct Index {
  struct alignas(8) Segment {
    int32_t count;
    int32_t start;
  };
  struct alignas(8) Entry {
    int32_t row;
    float value;
  };

  explicit Index(const LargeByColumn& memory)
      : total(reinterpret_cast<int32_t*>(memory.data)),
        segments(reinterpret_cast<Segment*>(total + 2)),
        marks(reinterpret_cast<uint32_t*>(segments + memory.columns)),
        entries(reinterpret_cast<Entry*>(memory.data + memory.zeroed_bytes())),
        words(memory.words()) {}

  int32_t* total;
  Segment* segments;  // [columns]: where each has its entries.
  uint32_t* marks;    // [columns, words]: a bit for each row.
  Entry* entries;
  int64_t words;
};

// One warp per row.
__global__ void MarkKernel(SplitRows grad, Index index) {
  const int64_t row = blockIdx.x;
  for (int i = threadIdx.x; i < min(*grad.count(row), grad.capacity()); i += warpSize) {
    const int column = grad.large(row)[i].column;
    atomicOr(index.marks + column * index.words + row / 32, 1u << row % 32);
    atomicAdd(&index.segments[column].count, 1);
  }
}

// Where a segment lies has no effect on its sum.
__global__ void AllotKernel(Index index, int64_t columns) {
  const int64_t column = blockIdx.x * kThreads + threadIdx.x;
  if (column < columns && index.segments[column].count > 0)
    index.segments[column].start = atomicAdd(index.total, index.segments[column].count);
}

// One block per row, and a warp for each entry. Its place is the number of marks before its own.
__global__ void PlaceKernel(SplitRows grad, Index index) {
  const int row = blockIdx.x;
  const int lane = threadIdx.x % 32;
  for (int i = threadIdx.x / 32; i < min(*grad.count(row), grad.capacity()); i += kThreads / 32) {
    const auto [column, value] = grad.large(row)[i];
    const uint32_t* const marks = index.marks + column * index.words;
    int before = lane == 0 ? __popc(marks[row / 32] & ((1u << row % 32) - 1)) : 0;
#pragma unroll 8
    for (int word = lane; word < row / 32; word += 32) before += __popc(marks[word]);
    before = __reduce_add_sync(~0u, before);
    if (lane == 0) index.entries[index.segments[column].start + before] = {row, value};
  }
}

constexpr int kQuadsOfThread = 4;
constexpr int kColumnsOfBlock = 4 * kQuadsOfThread * kThreads;

// out[column] += alpha * the sum of value * b[row] over the column's entries. One block for each
// row of `out` and kColumnsOfBlock of its width.
template <typename T, typename Out>
__global__ void __launch_bounds__(kThreads)
    ScatterLargeKernel(Index index, const T* b, int64_t pitch, int cols, const float* alpha,
                       Out* out) {
  const auto [count, start] = index.segments[blockIdx.x];
  const int first = blockIdx.y * kColumnsOfBlock + 4 * threadIdx.x;
  if (count == 0 || first >= cols) return;
  const auto col_of = [&](int quad) { return first + quad * 4 * kThreads; };
  const float factor = alpha != nullptr ? *alpha : 1;
  Out* const to = out + int64_t{blockIdx.x} * cols;
  float4 sums[kQuadsOfThread];
#pragma unroll
  for (int quad = 0; quad < kQuadsOfThread; ++quad)
    sums[quad] = LoadFour(to + (col_of(quad) < cols ? col_of(quad) : first));
#pragma unroll 2
  for (int i = start; i < start + count; ++i) {
    const Index::Entry entry = index.entries[i];
    const float value = entry.value * factor;
#pragma unroll
    for (int quad = 0; quad < kQuadsOfThread; ++quad) {
      if (col_of(quad) >= cols) continue;
      const float4 four = LoadFour(b + entry.row * pitch + col_of(quad));
      float4& sum = sums[quad];
      sum = {sum.x + value * four.x, sum.y + value * four.y, sum.z + value * four.z,
             sum.w + value * four.w};
    }
  }
#pragma unroll
  for (int quad = 0; quad < kQuadsOfThread; ++quad) {
    if (col_of(quad) < cols) StoreFour(to + col_of(quad), sums[quad]);
  }
}

template <typename T>
void Scatter(const GemmArgs& args, const SplitRows& grad, cudaStream_t stream) {
  const LargeByColumn memory = {args.split->by_column, args.a.rows, args.a.cols};
  const Index index(memory);
  cudaMemsetAsync(memory.data, 0, memory.zeroed_bytes(), stream);
  MarkKernel<<<memory.rows, 32, 0, stream>>>(grad, index);
  AllotKernel<<<CeilDiv(memory.columns, kThreads), kThreads, 0, stream>>>(index, memory.columns);
  PlaceKernel<<<memory.rows, kThreads, 0, stream>>>(grad, index);
  const auto add = [&](auto* out) {
    const dim3 blocks(memory.columns, CeilDiv(args.b.cols, kColumnsOfBlock));
    ScatterLargeKernel<<<blocks, kThreads, 0, stream>>>(
        index, static_cast<const T*>(args.b.data), args.b.pitch(), args.b.cols, args.alpha, out);
  };
  args.out.dtype == DType::kFloat32 ? add(static_cast<float*>(args.out.data))
                                    : add(static_cast<T*>(args.out.data));
}

}  // namespace

cudaError_t AddLargeEntries(const GemmArgs& args, cudaStream_t stream) {
  const SplitRows grad = {args.a.data, args.a.stride};
  return WithType(args.b.dtype, [&]<typename T>(T) {
    if (args.transpose_a) return Scatter<T>(args, grad, stream);
    GatherLargeKernel<<<args.a.rows, kThreads, 0, stream>>>(
        grad, static_cast<const T*>(args.b.data), args.b.pitch(), args.b.cols, args.alpha,
        static_cast<float*>(args.out.data));
  });
}

}  // namespace lossd::kernels
