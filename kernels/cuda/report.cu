// A loss's report; see losses/report.h. The first blocks each sum one tally, in float64 and in a
// fixed order. The rest write the series, a thread for each input row.

#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) ReportKernel(const __grid_constant__ ReportArgs args) {
  const int index = blockIdx.x;
  if (index >= args.tally_count) {
    const int64_t row = int64_t{index - args.tally_count} * kThreads + threadIdx.x;
    if (row < args.input_rows) args.WriteRow(row);
    return;
  }
  __shared__ double sums[kThreads];
  double sum = 0;
  for (int64_t i = threadIdx.x; i < args.work_rows; i += kThreads) {
    sum += args.rows.Addend(args.tallies[index], i);
  }
  sums[threadIdx.x] = sum;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();  // The sums that this round reads are written.
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) args.WriteTally(index, sums[0]);
}

}  // namespace

cudaError_t Report(const ReportArgs& args, cudaStream_t stream) {
  const int64_t blocks = args.tally_count + CeilDiv(args.input_rows, kThreads);
  ReportKernel<<<blocks, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
