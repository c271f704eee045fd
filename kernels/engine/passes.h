// A loss on the caller's memory and stream:
//
//   job = Job::Create(request, wanted, queue.traits());
//   schedule = MakeSchedule(job->shapes(), options);
//   Forward(*job, schedule, queue, ...);
//   Backward(*job, schedule, queue, ...);
//
// The passes allocate nothing on the device and keep nothing. Their memory must be aligned to
// kAlignment, and last until the work that they queue has run.

#ifndef LOSSD_KERNELS_ENGINE_PASSES_H_
#define LOSSD_KERNELS_ENGINE_PASSES_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/schedule.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

// Those that the job wants, in the dtypes that it named.
struct Gradients {
  Matrix input;  // [rows, hidden], without gaps.
  HeadSum head;
};

// INVALID_ARGUMENT unless they are what the shapes want. Backward calls it too.
absl::Status CheckGradients(const Shapes& shapes, const Gradients& gradients);

// What the forward pass leaves for the backward pass: the job's arrays, and the schedule's.
inline int64_t SavedBytes(const Job& job, const Schedule& schedule) {
  return job.array_bytes() + schedule.SavedBytes(job.shapes());
}

struct ForwardArgs {
  std::span<std::byte> saved;      // Of SavedBytes.
  std::span<std::byte> workspace;  // Of Schedule::ForwardBytes, given `spare`.
  std::span<std::byte> spare;      // Any that is free until the backward pass, as grad_weight is.
  float* report = nullptr;         // See report.h. Null for none.
  Gradients* gradients = nullptr;  // Needed with Arrival::kKnown or Schedule::borrows.
  // Both null, or both [input rows], to stand for the batch's inputs of these names.
  float* row_weights = nullptr;
  float* entropy_weights = nullptr;
};

// Waits for the device only in a loss on sequences, once.
absl::Status Forward(Job& job, const Schedule& schedule, Queue& queue, const ForwardArgs& args);

struct BackwardArgs {
  std::span<std::byte> saved;       // It is only read, unless the schedule borrows.
  std::span<std::byte> workspace;   // Of Schedule::BackwardBytes.
  const float* upstream = nullptr;  // As the job was told it would come. Null for 1.
};

// Completes the gradients, and never waits. It can be repeated unless the schedule borrows.
// The hidden states and the heads must be as they were.
// The job may want less than the forward pass's did, by giving up the head's gradient.
absl::Status Backward(Job& job, const Schedule& schedule, Queue& queue, const BackwardArgs& args,
                      Gradients& gradients);

// After Forward: waits for all that is queued, and forms the result on the host, in float64.
absl::StatusOr<LossResult> ReadResult(const Job& job, Queue& queue);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_PASSES_H_
