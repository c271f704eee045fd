// What stands between other sources and a teacher's logits, on the CPU.

#ifndef LOSSD_KERNELS_CPU_TEACHER_ROWS_H_
#define LOSSD_KERNELS_CPU_TEACHER_ROWS_H_

#include "lossd/kernels/final_norm.h"
#include "lossd/kernels/losses/top_tokens.h"

namespace lossd::kernels {

void CpuNormalize(const NormalizeArgs& args);
void CpuSpreadTail(const SpreadTailArgs& args);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_TEACHER_ROWS_H_
