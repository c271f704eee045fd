// A LossResult as one array of floats, for callers that must know every shape beforehand and cannot
// wait for the device: the loss and the live rows; each metric's sum and count; each per-row
// series; and each per-sequence series. Token ids are exact in it, since a vocabulary is below
// 2^24.

#ifndef LOSSD_KERNELS_ENGINE_REPORT_H_
#define LOSSD_KERNELS_ENGINE_REPORT_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/objective.h"

namespace lossd::kernels {

// Each list is sorted.
struct ReportNames {
  std::vector<std::string> metrics;
  std::vector<std::string> per_row;
  std::vector<std::string> per_sequence;
};

// What the loss reports when it is given inputs of these names, whatever they hold. Fails as a call
// would for a bad option, or an input that is missing or has no use.
absl::StatusOr<ReportNames> NameReport(const Objective& objective,
                                       std::span<const std::string> inputs, bool has_teacher);

std::vector<float> Flatten(const LossResult& result);

// For a job that is a sum over rows, once they are scored.
ReportArgs ReportArgsOf(const Job& job, float* out);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_REPORT_H_
