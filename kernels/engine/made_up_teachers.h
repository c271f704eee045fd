// Scoring a slice against a teacher whose row of logits the engine must make up. `first` is the
// slice's first work row.

#ifndef LOSSD_KERNELS_ENGINE_MADE_UP_TEACHERS_H_
#define LOSSD_KERNELS_ENGINE_MADE_UP_TEACHERS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/workspace.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

// See top_tokens.h.
absl::Status ScoreAgainstTopTokens(Queue& queue, const Job& job, int64_t first,
                                   const ProjectArgs& args);

// See classes.h and spans.h. The place of the student's logits has Shapes::StudentLogits, and
// `scratch` has AcrossArgs::kRowBytes for each row.
absl::Status ScoreAcrossTokenizers(Queue& queue, const Job& job, int64_t first,
                                   const ProjectArgs& args, Scratch& scratch);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_MADE_UP_TEACHERS_H_
