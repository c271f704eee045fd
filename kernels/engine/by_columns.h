#ifndef LOSSD_KERNELS_ENGINE_BY_COLUMNS_H_
#define LOSSD_KERNELS_ENGINE_BY_COLUMNS_H_

#include "absl/status/status.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/schedule.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

// The backward pass's part for the head, with HeadRoute::kAgainByColumns.
absl::Status AddByColumns(const Job& job, const Schedule& schedule, Queue& queue,
                          const Schedule::Saved& saved, const Schedule::Working& working,
                          Upstream upstream, HeadSum& out);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_BY_COLUMNS_H_
