// The engine's life cycle and its forward steps. engine_backward.cc has the head's gradient.

#include "lossd/kernels/engine.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace lossd::kernels {
namespace {

template <typename T>
T* Advance(T* array, int64_t count) {
  return array == nullptr ? nullptr : array + count;
}

}  // namespace

Engine::Engine(Backend& backend, const EngineOptions& options, Workspace workspace)
    : backend_(backend),
      options_(options),
      workspace_(std::move(workspace)),
      store_(workspace_.store()) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Backend& backend,
                                                       const EngineOptions& options) {
  if (options.chunk_rows < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("chunk_rows is %d, but must be at least 1", options.chunk_rows));
  }
  ABSL_ASSIGN_OR_RETURN(Workspace workspace, Workspace::Allocate(backend, options.workspace_bytes));
  return absl::WrapUnique(new Engine(backend, options, std::move(workspace)));
}

absl::StatusOr<std::shared_ptr<Job>> Engine::Prepare(Request request) const {
  return Job::Create(backend_, workspace_, options_.chunk_rows, std::move(request));
}

absl::StatusOr<LossResult> Engine::Run(Request request,
                                       const std::shared_ptr<HeadGradient>& target) {
  request.head_gradient = target != nullptr;
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Prepare(std::move(request)));
  LossResult result;
  absl::Status status = RunSteps(job, target, result);
  if (!status.ok()) Abandon(*job, status);
  status.Update(Fence().get());
  if (!status.ok()) return status;
  return result;
}

absl::Status Engine::RunSteps(const std::shared_ptr<Job>& job,
                              const std::shared_ptr<HeadGradient>& target, LossResult& result) {
  const bool early = job->weights_known_early();
  if (target && early) ABSL_RETURN_IF_ERROR(Commit(*job, target));
  // What is queued after the last scores runs while the host reduces.
  std::future<absl::Status> scored;
  const auto fence_the_last = [&] {
    if (!job->has_chunks_to_score()) scored = Fence();
  };
  while (job->has_chunks_to_score()) ABSL_RETURN_IF_ERROR(ScoreChunk(job, fence_the_last));
  if (target && early) ABSL_RETURN_IF_ERROR(Settle(target));
  ABSL_RETURN_IF_ERROR(scored.get());
  ABSL_ASSIGN_OR_RETURN(result, Reduce(job));
  if (!target || early) return absl::OkStatus();

  ABSL_RETURN_IF_ERROR(Commit(*job, target));
  while (job->has_chunks_to_recompute()) ABSL_RETURN_IF_ERROR(RecomputeChunk(job));
  return Settle(target);
}

std::future<absl::Status> Engine::Fence() {
  std::promise<absl::Status> promise;
  std::future<absl::Status> future = promise.get_future();
  WhenDone([promise = std::move(promise)](absl::Status status) mutable {
    promise.set_value(std::move(status));
  });
  return future;
}

void Engine::WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) {
  backend_.WhenDone(
      [in_use = std::exchange(in_use_, {}), done = std::move(done)](absl::Status status) mutable {
        in_use.clear();
        std::move(done)(std::move(status));
      });
}

absl::Status Engine::ScoreChunk(const std::shared_ptr<Job>& job) {
  return ScoreChunk(job, [] {});
}

absl::Status Engine::ScoreChunk(const std::shared_ptr<Job>& job, absl::FunctionRef<void()> scored) {
  in_use_.push_back(job);
  const int64_t index = job->next_chunk_++;
  const Request& request = job->request_;
  const bool wants_grad_input = request.grad_input.data != nullptr;
  const bool empty = job->chunk(index).rows() == 0;
  std::byte* grad = nullptr;
  if (!empty && (wants_grad_input || request.head_gradient)) {
    const Slots::iterator slot = Claim(job, index);
    grad = slot->first;
    if (!request.head_gradient) store_.slots().erase(slot);  // Its next user queues behind us.
  }
  ABSL_RETURN_IF_ERROR(Project(*job, job->chunk(index), grad, /*with_reference=*/true));
  scored();
  if (!wants_grad_input) return absl::OkStatus();
  in_use_.push_back(job);
  return empty ? WeighGradInput(*job, nullptr, 0, request.hidden.rows)
               : BackProject(*job, index, grad);
}

absl::StatusOr<Projection> Engine::ProjectionOf(const Job& job, const Matrix& hidden,
                                                int64_t first_row, const Head& head, Chunk slice,
                                                Scratch& scratch) {
  const std::vector<int32_t>& source = job.plan_.rows.source;
  const auto gap = std::adjacent_find(source.begin() + slice.begin, source.begin() + slice.end,
                                      [](int32_t a, int32_t b) { return b != a + 1; });
  Matrix rows = hidden.Rows(source[slice.begin] - first_row, slice.rows());
  const std::optional<FinalNorm>& norm = head.spec().norm;
  if (norm || gap != source.begin() + slice.end) {
    rows = scratch.Take(hidden.dtype, slice.rows(), hidden.cols);
    ABSL_RETURN_IF_ERROR(backend_.Gather({.in = hidden.data,
                                          .source = job.device_.source + slice.begin,
                                          .out = rows,
                                          .first = first_row}));
  }
  if (norm) {
    ABSL_RETURN_IF_ERROR(backend_.Normalize({*norm, head.norm(), head.norm() + rows.cols, rows}));
  }
  return Projection{rows, head.weight().Rows(0, job.stride())};
}

absl::Status Engine::Project(const Job& job, Chunk chunk, std::byte* grad, bool with_reference) {
  for (int64_t begin = chunk.begin; begin < chunk.end;) {
    const Job::Teacher* teacher = job.TeacherOf(begin);
    const int64_t end = std::min({begin + job.tiling_.slice_rows, chunk.end,
                                  teacher != nullptr ? teacher->work_rows.end : chunk.end});
    if (job.plan_.reference && !with_reference) teacher = nullptr;
    ABSL_RETURN_IF_ERROR(
        ProjectSlice(job, {begin, end}, teacher,
                     Advance(grad, (begin - chunk.begin) * job.gradient_row_bytes())));
    begin = end;
  }
  return absl::OkStatus();
}

absl::Status Engine::ProjectSlice(const Job& job, Chunk slice, const Job::Teacher* teacher,
                                  std::byte* grad) {
  const Request& request = job.request_;
  const Job::Arrays& device = job.device_;
  const int64_t begin = slice.begin;
  Scratch scratch = workspace_.scratch();
  const auto new_logits = [&] {
    return static_cast<float*>(scratch.Take(DType::kFloat32, slice.rows(), job.stride()).data);
  };
  ProjectArgs args = {.score = {.rows = slice.rows(),
                                .vocab = static_cast<int>(job.vocab_),
                                .stride = static_cast<int>(job.stride()),
                                .student = new_logits(),
                                .labels = Advance(device.labels, begin)},
                      .scratch = workspace_.gemm()};
  ScoreArgs& score = args.score;
  if (teacher != nullptr) {
    ABSL_ASSIGN_OR_RETURN(args.teacher, ProjectionOf(job, teacher->hidden, teacher->first_input_row,
                                                     *teacher->head, slice, scratch));
    if (job.plan_.reference) {
      ProjectArgs alone = {.score = score, .student = args.teacher, .scratch = args.scratch};
      alone.score.student_map = teacher->head->logit_map();
      alone.score.stats = device.reference_stats + begin;
      ABSL_RETURN_IF_ERROR(backend_.ProjectAndScore(*job.plan_.reference, alone));
    } else {
      score.teacher = new_logits();
      score.teacher_map = teacher->head->logit_map();
    }
  }
  ABSL_ASSIGN_OR_RETURN(args.student,
                        ProjectionOf(job, request.hidden, 0, *request.head, slice, scratch));
  score.student_map = request.head->logit_map();
  score.class_weights = device.class_weights;
  score.value_weights = Advance(device.value_weights, begin);
  score.entropy_weights = Advance(device.entropy_weights, begin);
  score.grad = grad;
  score.grad_dtype = request.hidden.dtype;
  score.precision = request.precision;
  score.stats = device.stats + begin;
  if (!job.plan_.top_tokens) return backend_.ProjectAndScore(job.plan_.function, args);
  score.teacher = new_logits();
  return ScoreAgainstTopTokens(job, begin, args);
}

absl::Status Engine::ScoreAgainstTopTokens(const Job& job, int64_t first_work_row,
                                           const ProjectArgs& args) {
  const TopTokens& top = *job.plan_.top_tokens;
  const Job::Arrays& device = job.device_;
  ABSL_RETURN_IF_ERROR(backend_.Gemm(ToGemm(args.student, args.score.student, args.scratch)));
  ABSL_RETURN_IF_ERROR(backend_.SpreadTail(
      {args.score, top.k, top.temperature, device.top_ids + first_work_row * top.k,
       device.top_logits + first_work_row * top.k, device.top_log_tail + first_work_row}));
  return backend_.Score(job.plan_.function, args.score);
}

absl::Status Engine::BackProject(Job& job, int64_t index, std::byte* grad) {
  const Chunk chunk = job.chunk(index);
  const Matrix& hidden = job.request_.hidden;
  const bool early = job.weights_known_early();
  const Matrix product = early
                             ? workspace_.scratch().Take(DType::kFloat32, chunk.rows(), hidden.cols)
                             : Matrix{job.device_.unweighted_grad_input + chunk.begin * hidden.cols,
                                      DType::kFloat32, chunk.rows(), hidden.cols};
  GemmArgs gemm = {.a = {grad, hidden.dtype, chunk.rows(), job.stride()},
                   .b = job.request_.head->weight().Rows(0, job.stride()),
                   .out = product,
                   .scratch = workspace_.gemm()};
  if (job.splits()) gemm.split = {.b = {job.fp8_head_.get()}, .b_is_rounded = index > 0};
  ABSL_RETURN_IF_ERROR(backend_.Gemm(gemm));
  if (!early) return absl::OkStatus();
  return WeighGradInput(job, static_cast<float*>(product.data), chunk.begin,
                        job.InputRowsThrough(index));
}

// Completes grad_input up to `input_rows`, from G W of the work rows from `first_work_row` on.
absl::Status Engine::WeighGradInput(Job& job, const float* unweighted, int64_t first_work_row,
                                    int64_t input_rows) {
  const int64_t first = std::exchange(job.grad_input_rows_, input_rows);
  if (first == input_rows) return absl::OkStatus();
  return backend_.Combine({.in = unweighted,
                           .first = first_work_row,
                           .starts = job.device_.starts + first,
                           .weights = {job.device_.weights, job.device_.stats,
                                       static_cast<float>(job.request_.upstream_scale)},
                           .out = job.request_.grad_input.Rows(first, input_rows - first)});
}

absl::StatusOr<LossResult> Engine::Reduce(const std::shared_ptr<Job>& job) {
  const Plan& plan = job->plan_;
  std::vector<RowStats> student(plan.rows.size());
  std::vector<RowStats> reference(plan.reference ? plan.rows.size() : 0);
  ABSL_RETURN_IF_ERROR(backend_.ReadArray(job->device_.stats, std::span(student)));
  ABSL_RETURN_IF_ERROR(backend_.ReadArray(job->device_.reference_stats, std::span(reference)));
  LossResult result = kernels::Reduce(plan, {plan.rows, student, reference}, job->weights_);
  if (job->weights_known_early()) return result;

  ABSL_RETURN_IF_ERROR(backend_.WriteArray<float>(job->device_.weights, job->weights_));
  if (job->request_.grad_input.data != nullptr) {
    in_use_.push_back(job);
    ABSL_RETURN_IF_ERROR(
        WeighGradInput(*job, job->device_.unweighted_grad_input, 0, job->request_.hidden.rows));
  }
  return result;
}

}  // namespace lossd::kernels
