#include "lossd/server/scheduling/job.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace lossd::server {
namespace {

// A GEMM of fewer rows takes as long, since it waits for the head to be read.
constexpr int64_t kMinRowsCharged = 64;

// Operations on wider numbers take longer.
double Cost(const kernels::Shapes& shapes, double flops_per_row, int64_t rows) {
  return flops_per_row *
         static_cast<double>(std::max(rows, kMinRowsCharged) * kernels::SizeOf(shapes.head.dtype));
}

double PassFlopsPerRow(const kernels::Shapes& shapes) {
  return 2.0 * static_cast<double>(shapes.vocab * shapes.head.hidden);
}

}  // namespace

int64_t Job::DeviceBytes(const kernels::Request& request, int64_t work_rows, bool grad_input,
                         bool on_sequences) {
  const kernels::HeadSpec& head = request.head->spec();
  const kernels::Shapes shapes = {
      .head = head, .precision = request.precision, .vocab = head.vocab};
  int64_t bytes = kernels::Job::MostArrayBytes(work_rows, head) + work_rows * 4;
  if (grad_input) bytes += shapes.Fp8HeadBytes() + (on_sequences ? work_rows * head.hidden * 4 : 0);
  if (shapes.is_fast() && !on_sequences && work_rows >= kernels::kMinRoughRows &&
      head.vocab >= kernels::kMinRoughVocab) {
    const std::vector<kernels::TeacherSpan> teachers = TeachersOf(request);
    bytes += kernels::RoughBytes(head.vocab, head.hidden);
    if (!teachers.empty())
      bytes += kernels::RoughBytes(head.vocab, teachers[0].head->spec().hidden);
  }
  return bytes + 4 * kernels::kAlignment;
}

absl::StatusOr<std::shared_ptr<Job>> Job::Create(kernels::Backend& backend,
                                                 const Workspace& workspace, int64_t max_chunk_rows,
                                                 kernels::Request request, bool head_gradient,
                                                 std::string tenant) {
  kernels::Wanted wanted = {.adds = true};
  if (request.grad_input.data != nullptr) wanted.grad_input = request.grad_input.dtype;
  if (head_gradient) wanted.grad_weight = kernels::DType::kFloat32;
  const auto job = std::make_shared<Job>();
  job->tenant_ = std::move(tenant);
  ABSL_ASSIGN_OR_RETURN(job->planned_,
                        kernels::Job::Create(std::move(request), wanted, backend.traits()));
  ABSL_ASSIGN_OR_RETURN(job->tiling_, workspace.Tile(job->shapes(), max_chunk_rows));
  do {
    const int64_t end = job->planned_->CutBefore(job->cuts_.back() + job->tiling_.chunk_rows);
    job->cuts_.push_back(static_cast<int32_t>(std::min(end, job->shapes().rows)));
  } while (job->cuts_.back() < job->shapes().rows);

  kernels::Scratch counting;
  job->LayOut(counting);
  const int64_t array_bytes = job->planned_->array_bytes();
  ABSL_ASSIGN_OR_RETURN(job->memory_, backend.Allocate(array_bytes + counting.taken()));
  kernels::Scratch memory(std::span(job->memory_.get(), array_bytes + counting.taken()));
  job->planned_->Place(memory.TakeBytes(array_bytes));
  job->LayOut(memory);
  ABSL_RETURN_IF_ERROR(
      backend.WriteArray<std::byte>(job->memory_.get(), job->planned_->InitialArrays()));
  return job;
}

double Job::ChunkCost() const {
  if (shapes().rows == 0) return 0;
  const double per_row = flops() / static_cast<double>(shapes().rows) -
                         (shapes().wanted.head() ? PassFlopsPerRow(shapes()) : 0);
  return Cost(shapes(), per_row,
              chunk(has_chunks_to_score() ? next_chunk_ : *evicted_.begin()).size());
}

double Job::PassCost(int64_t rows) const { return Cost(shapes(), PassFlopsPerRow(shapes()), rows); }

void Job::LayOut(kernels::Scratch& memory) {
  const kernels::Shapes& sizes = shapes();
  if (!sizes.on_sequences) row_scales_ = memory.TakeArray<float>(sizes.input_rows);
  rough_ = memory.TakeBytes(sizes.rough_bytes).data();
  if (!sizes.wanted.grad_input) return;
  if (sizes.on_sequences) product_ = memory.TakeArray<float>(sizes.rows * sizes.head.hidden);
  fp8_head_.memory = {memory.TakeBytes(sizes.Fp8HeadBytes()).data()};
}

}  // namespace lossd::server
