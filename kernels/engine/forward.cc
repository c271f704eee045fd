#include <array>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine/passes.h"
#include "lossd/kernels/engine/report.h"
#include "lossd/kernels/engine/steps.h"

namespace lossd::kernels {
namespace {

absl::StatusOr<LossResult> ReduceOnHost(const Job& job, Queue& queue, std::span<float> weights,
                                        absl::FunctionRef<absl::Status()> meanwhile) {
  const Plan& plan = job.plan();
  std::vector<RowStats> student(plan.rows.size());
  std::vector<RowStats> reference(plan.reference ? plan.rows.size() : 0);
  const std::array<Queue::Copy, 2> copies = {
      {{job.arrays().stats, std::as_writable_bytes(std::span(student))},
       {job.arrays().reference_stats, std::as_writable_bytes(std::span(reference))}}};
  ABSL_RETURN_IF_ERROR(queue.Download(copies, meanwhile));
  return Reduce(plan, {plan.rows, student, reference}, weights);
}

// Gives the rows of a loss on sequences their weights.
absl::Status ReduceSequences(const Job& job, Queue& queue, float* report,
                             absl::FunctionRef<absl::Status()> meanwhile) {
  std::vector<float> weights(job.shapes().rows);
  ABSL_ASSIGN_OR_RETURN(const LossResult result, ReduceOnHost(job, queue, weights, meanwhile));
  ABSL_RETURN_IF_ERROR(queue.Upload(job.arrays().weights, std::as_bytes(std::span(weights))));
  if (report == nullptr) return absl::OkStatus();
  const std::vector<float> flat = Flatten(result);
  return queue.Upload(report, std::as_bytes(std::span(flat)));
}

// From byte `begin` up to the aligned end of a part of that size.
absl::Status Clear(Queue& queue, void* part, int64_t begin, int64_t size) {
  const int64_t bytes = RoundUp(size, kAlignment) - begin;
  if (part == nullptr || bytes == 0) return absl::OkStatus();
  return queue.Zero(static_cast<std::byte*>(part) + begin, bytes);
}

// What no step writes. So what is saved depends on the inputs alone, as an operator's output must.
absl::Status ClearGaps(const Shapes& shapes, Queue& queue, const Schedule::Saved& saved) {
  const auto bytes = [](const Matrix& part) { return part.rows * part.row_bytes(); };
  const std::array<std::pair<void*, int64_t>, 5> written = {
      {{saved.grad, shapes.rows * shapes.gradient_row_bytes()},
       {saved.product, shapes.rows * shapes.head.hidden * 4},
       {saved.grad_input.data, bytes(saved.grad_input)},
       {saved.sum.weight.data, bytes(saved.sum.weight)},
       {saved.sum.bias.data, bytes(saved.sum.bias)}}};
  for (const auto& [part, size] : written) ABSL_RETURN_IF_ERROR(Clear(queue, part, size, size));
  return Clear(queue, saved.tapes, 0, shapes.rows * int64_t{sizeof(RowTape)});
}

absl::Status FillArrays(const Job& job, Queue& queue, const ForwardArgs& args) {
  const std::vector<std::byte> initial = job.InitialArrays();
  ABSL_RETURN_IF_ERROR(queue.Upload(args.saved.data(), initial));
  ABSL_RETURN_IF_ERROR(Clear(queue, args.saved.data(), std::ssize(initial), job.array_bytes()));
  const Shapes& shapes = job.shapes();
  if (args.row_weights == nullptr || shapes.rows == 0) return absl::OkStatus();
  const auto gather = [&](float* in, float* out) {
    return queue.Gather({.in = {in, DType::kFloat32, shapes.input_rows, 1},
                         .source = job.arrays().source,
                         .out = {out, DType::kFloat32, shapes.rows, 1}});
  };
  ABSL_RETURN_IF_ERROR(gather(args.row_weights, job.arrays().row_weights));
  return gather(args.entropy_weights, job.arrays().entropy_weights);
}

// Copies the first columns of those rows of G to each part in turn.
absl::Status KeepColumns(const Shapes& shapes, Queue& queue, Range rows, std::byte* grad,
                         const std::array<Matrix, 2>& parts) {
  const Matrix chunk = {grad, shapes.head.dtype, rows.size(), shapes.stride()};
  int64_t first = 0;
  for (const Matrix& part : parts) {
    if (part.cols == 0) continue;
    ABSL_RETURN_IF_ERROR(
        queue.CopyMatrix(chunk.Columns(first, part.cols), part.Rows(rows.begin, rows.size())));
    first += part.cols;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Forward(Job& job, const Schedule& schedule, Queue& queue, const ForwardArgs& args) {
  const Shapes& shapes = job.shapes();
  Scratch kept(args.saved);
  job.Place(kept.TakeBytes(job.array_bytes()));
  Schedule::Saved saved = schedule.LayOutSaved(shapes, kept);
  const Matrix lent = schedule.borrows ? args.gradients->head.weight : Matrix{};
  const Matrix borrowed = schedule.LayOutBorrowed(shapes, lent).kept;
  Scratch memory(schedule.borrows ? std::span(static_cast<std::byte*>(lent.data),
                                              static_cast<std::byte*>(borrowed.data))
                                  : args.workspace);
  const Schedule::Working working = schedule.LayOutForward(
      shapes, memory, schedule.borrows ? std::span<std::byte>() : args.spare);
  ABSL_RETURN_IF_ERROR(FillArrays(job, queue, args));
  ABSL_RETURN_IF_ERROR(ClearGaps(shapes, queue, saved));

  Steps steps(queue, working.steps);
  ABSL_RETURN_IF_ERROR(steps.Begin(job));
  Steps::Fp8Head fp8_head = {working.fp8_head};
  HeadSum& sum = schedule.AddsDirectly(shapes) ? args.gradients->head : saved.sum;
  const auto add_gradients = [&](Range rows, std::byte* grad) -> absl::Status {
    if (schedule.early_input && shapes.knows_weights()) {
      ABSL_RETURN_IF_ERROR(steps.AddInput(
          job, rows, grad, fp8_head, job.Weights(),
          schedule.WritesInputEarly(shapes) ? args.gradients->input : saved.grad_input));
    } else if (schedule.early_input) {
      ABSL_RETURN_IF_ERROR(steps.Multiply(job, rows, grad, fp8_head,
                                          saved.product + rows.begin * shapes.head.hidden));
    }
    if (schedule.route != HeadRoute::kEarly) return absl::OkStatus();
    if (rows.size() == 0) return steps.Complete(sum);
    return steps.AddPass({{{&job, rows, job.Weights()}}}, grad, sum);
  };

  const Job::Arrays& arrays = job.arrays();
  const Tiling& tiling = schedule.tiling;
  Range rows;
  do {  // Once even for no rows, whose gradients are zeros.
    rows = job.ChunkFrom(rows.end, tiling.chunk_rows);
    std::byte* const grad = schedule.route == HeadRoute::kKeep
                                ? saved.grad + rows.begin * shapes.gradient_row_bytes()
                                : working.grad;
    ABSL_RETURN_IF_ERROR(
        steps.Project(job, rows, tiling.slice_rows,
                      {grad, arrays.stats, arrays.reference_stats, saved.tapes, working.rough}));
    ABSL_RETURN_IF_ERROR(KeepColumns(shapes, queue, rows, grad, {borrowed, saved.kept}));
    const auto rest = [&] { return add_gradients(rows, grad); };
    const bool reduces = shapes.on_sequences && rows.end == shapes.rows;
    ABSL_RETURN_IF_ERROR(reduces ? ReduceSequences(job, queue, args.report, rest) : rest());
  } while (rows.end < shapes.rows);
  if (shapes.on_sequences || args.report == nullptr) return absl::OkStatus();
  return queue.Report(ReportArgsOf(job, args.report));
}

absl::StatusOr<LossResult> ReadResult(const Job& job, Queue& queue) {
  std::vector<float> weights(job.shapes().rows);
  return ReduceOnHost(job, queue, weights, [] { return absl::OkStatus(); });
}

}  // namespace lossd::kernels
