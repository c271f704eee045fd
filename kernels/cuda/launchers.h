// The kernels' launchers. None allocates or synchronises.

#ifndef LOSSD_KERNELS_CUDA_LAUNCHERS_H_
#define LOSSD_KERNELS_CUDA_LAUNCHERS_H_

#include <cuda_runtime_api.h>

#include <optional>

#include "lossd/kernels/final_norm.h"
#include "lossd/kernels/losses/classes.h"
#include "lossd/kernels/losses/report.h"
#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/losses/spans.h"
#include "lossd/kernels/losses/tape.h"
#include "lossd/kernels/losses/top_tokens.h"
#include "lossd/kernels/operations.h"

namespace lossd::kernels {

// For any card from Ampere on, and any vocabulary.
cudaError_t ScorePortable(const RowFunction& function, const ScoreArgs& args, cudaStream_t stream);

// What a device of compute capability 9.0 has. Cut-down cards and MIG slices have less.
struct Hopper {
  int multiprocessors = 0;
  int cluster_blocks = 0;  // A power of two.
};

// The blocks in the largest cluster that the current device runs ScoreHopper with; 0 for none.
int LargestCluster();

// Whether a row fits the shared memory of one cluster.
bool FitsCluster(const ScoreArgs& args, const Hopper& device);

// If FitsCluster.
cudaError_t ScoreHopper(const RowFunction& function, const ScoreArgs& args, const Hopper& device,
                        cudaStream_t stream);

// For clusters of two blocks or more. Nothing, if it has no fused kernel for these arguments.
std::optional<cudaError_t> ProjectHopper(const RowFunction& function, const ProjectArgs& args,
                                         const Hopper& device, cudaStream_t stream);

cudaError_t Replay(const RowFunction& function, const ReplayArgs& args, cudaStream_t stream);

// For a plain function, and operands that can be fused.
cudaError_t ReplayHopper(const RowFunction& function, const Projection& projection,
                         const ReplayArgs& args, const Hopper& device, cudaStream_t stream);

// Nothing, unless these arguments need only one pass over each row.
std::optional<cudaError_t> ScoreInOnePass(const RowFunction& function, const ScoreArgs& args,
                                          cudaStream_t stream);

// Zeroes their counts, if G is SplitRows. Check cudaGetLastError().
void ClearSplitRows(const ScoreArgs& args, cudaStream_t stream);

// For a GEMM with `split`: before and after the product of its fp8 operands.
cudaError_t PrepareSplitOperands(const GemmArgs& args, cudaStream_t stream);
cudaError_t AddLargeEntries(const GemmArgs& args, cudaStream_t stream);

cudaError_t Normalize(const NormalizeArgs& args, cudaStream_t stream);
cudaError_t SpreadTail(const SpreadTailArgs& args, cudaStream_t stream);
cudaError_t GatherClasses(const GatherClassesArgs& args, cudaStream_t stream);

// Also maps the student's logits, and fills in the softmaxes, which args.score must point to, and
// the spans' terms.
cudaError_t SpreadClasses(const RowFunction& function, const AcrossArgs& args,
                          int most_shared_bytes, cudaStream_t stream);

cudaError_t Report(const ReportArgs& args, cudaStream_t stream);

cudaError_t FindPeak(const PeakArgs& args, cudaStream_t stream);
cudaError_t Gather(const GatherArgs& args, cudaStream_t stream);
cudaError_t MeanRow(const MeanRowArgs& args, cudaStream_t stream);
cudaError_t Combine(const CombineArgs& args, cudaStream_t stream);
cudaError_t Rescale(const RescaleArgs& args, cudaStream_t stream);

// Where the current device has the floats 0 and 1.
cudaError_t FindZeroAndOne(const float** address);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_LAUNCHERS_H_
