#include "lossd/kernels/engine.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine/passes.h"

namespace lossd::kernels {

absl::StatusOr<LossResult> Engine::Run(Request request,
                                       const std::shared_ptr<HeadGradient>& target) {
  Gradients gradients = {.input = request.grad_input};
  Wanted wanted = {.adds = true};
  if (gradients.input.data != nullptr) wanted.grad_input = gradients.input.dtype;
  if (target) {
    ABSL_RETURN_IF_ERROR(target->status);
    gradients.head = target->sum;
    if (target->spec().weight) wanted.grad_weight = DType::kFloat32;
    wanted.grad_bias = target->spec().bias;
  }
  Queue& queue = backend_.queue();
  ABSL_ASSIGN_OR_RETURN(const auto job, Job::Create(std::move(request), wanted, queue.traits()));
  const Shapes& shapes = job->shapes();
  ABSL_RETURN_IF_ERROR(CheckGradients(shapes, gradients));
  ABSL_ASSIGN_OR_RETURN(const Schedule schedule, MakeSchedule(shapes, options_));
  const int64_t saved_bytes = SavedBytes(*job, schedule);
  const int64_t bytes =
      saved_bytes + std::max(schedule.ForwardBytes(shapes), schedule.BackwardBytes(shapes));
  ABSL_ASSIGN_OR_RETURN(const Buffer memory, backend_.Allocate(bytes));
  const auto saved = std::span(memory.get(), bytes).first(saved_bytes);
  const auto workspace = std::span(memory.get(), bytes).subspan(saved_bytes);

  absl::Status status = Forward(*job, schedule, queue,
                                {.saved = saved, .workspace = workspace, .gradients = &gradients});
  if (status.ok()) status = Backward(*job, schedule, queue, {saved, workspace}, gradients);
  absl::StatusOr<LossResult> result = ReadResult(*job, queue);  // Nothing uses the memory after it.
  status.Update(result.status());
  if (target) {
    target->sum = gradients.head;
    target->status = status;
  }
  if (!status.ok()) return status;
  return result;
}

}  // namespace lossd::kernels
