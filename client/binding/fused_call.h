#ifndef LOSSD_BINDING_FUSED_CALL_H_
#define LOSSD_BINDING_FUSED_CALL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/binding/spec.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/report.h"
#include "lossd/kernels/engine/schedule.h"
#include "lossd/kernels/queue.h"

namespace lossd::binding {

// A fused loss that is ready for the engine's passes, whichever framework it came from.
struct FusedCall {
  struct Given {
    // "hidden", "weight", "bias" and "norm", and the same for each teacher. A vector is a column.
    std::map<std::string, kernels::Matrix, std::less<>> arrays;
    std::span<const double> inputs;  // See Spec::MakeBatch.
    std::span<const int64_t> sizes;
    std::optional<int64_t> sequences;  // The first axis of hidden, if it has three.
    kernels::QueueOptions place;
  };

  // A backward pass gives the forward pass's `schedule`, since its arrays may lie elsewhere by
  // then.
  static absl::StatusOr<FusedCall> Create(const Spec& spec, Given given,
                                          const std::optional<kernels::Schedule>& schedule = {});

  std::unique_ptr<kernels::Queue> queue;
  std::unique_ptr<kernels::Job> job;
  kernels::Schedule schedule;
};

// `prefix` is empty, or a teacher's.
absl::StatusOr<kernels::HeadSpec> HeadSpecOf(const Spec& spec, const std::string& prefix,
                                             const kernels::Matrix& weight, bool has_bias);

// What that call reports, whatever its arrays hold.
absl::StatusOr<kernels::ReportNames> NameReport(const Spec& spec);

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_FUSED_CALL_H_
