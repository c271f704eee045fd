#ifndef LOSSD_KERNELS_CPU_SCORE_H_
#define LOSSD_KERNELS_CPU_SCORE_H_

#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/losses/tape.h"

namespace lossd::kernels {

// Rows are spread over OpenMP's threads, and columns over SIMD lanes.
void CpuScore(const RowFunction& function, const ScoreArgs& args);
void CpuReplay(const RowFunction& function, const ReplayArgs& args);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_SCORE_H_
