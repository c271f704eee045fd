// What a teacher with another tokenizer adds to a slice: see classes.h and spans.h.

#ifndef LOSSD_KERNELS_CPU_ACROSS_TOKENIZERS_H_
#define LOSSD_KERNELS_CPU_ACROSS_TOKENIZERS_H_

#include "lossd/kernels/losses/classes.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/losses/spans.h"

namespace lossd::kernels {

void CpuGatherClasses(const GatherClassesArgs& args);

// Also fills in the spans' terms.
void CpuSpreadClasses(const RowFunction& function, const AcrossArgs& args);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_ACROSS_TOKENIZERS_H_
