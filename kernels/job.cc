#include "lossd/kernels/job.h"

#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kArrayAlignment = 256;

}  // namespace

int64_t Job::DeviceBytes(int64_t work_rows, const HeadSpec& head, bool late_grad_input) {
  constexpr int64_t kArrays = sizeof(Arrays) / sizeof(void*);
  constexpr int64_t kRowBytes = kArrays * 4 + 2 * sizeof(RowStats);
  return work_rows * (kRowBytes + (late_grad_input ? head.hidden * 4 : 0)) + head.vocab * 4 +
         (kArrays + 1) * kArrayAlignment;
}

absl::StatusOr<std::shared_ptr<Job>> Job::Create(Backend& backend, const Workspace& workspace,
                                                 int64_t max_chunk_rows, Request request) {
  std::shared_ptr<Job> job(new Job(std::move(request)));
  const Request& asked = job->request_;
  ABSL_ASSIGN_OR_RETURN(job->vocab_, CheckShapes(asked));
  if (asked.grad_input.data != nullptr &&
      (asked.grad_input.rows != asked.hidden.rows || asked.grad_input.cols != asked.hidden.cols)) {
    return absl::InvalidArgumentError("grad_input must have the shape of hidden");
  }
  if (asked.grad_input.data != nullptr || asked.head_gradient) {
    ABSL_RETURN_IF_ERROR(CheckTrainable(asked.head->spec()));
  }
  ABSL_RETURN_IF_ERROR(CheckPrecision(asked, backend, /*grad_bias=*/false));
  const std::vector<TeacherSpan> spans = TeachersOf(asked);
  BatchReader reader(asked.batch, asked.hidden.rows, job->vocab_, !spans.empty());
  ABSL_ASSIGN_OR_RETURN(job->plan_, PlanLoss(asked.objective, reader));

  const int64_t rows = job->plan_.rows.size();
  job->PlaceTeachers(spans);
  const auto widest = std::ranges::max_element(
      spans, {}, [](const TeacherSpan& span) { return span.hidden.row_bytes(); });
  const HeadSpec* teacher = spans.empty() ? nullptr : &widest->head->spec();
  if (job->plan_.top_tokens) teacher = &asked.head->spec();  // They too become a row of logits.
  ABSL_ASSIGN_OR_RETURN(job->tiling_, workspace.Tile(rows, max_chunk_rows, job->vocab_,
                                                     asked.head->spec(), teacher, asked.precision));
  job->chunks_ = std::max<int64_t>(CeilDiv(rows, job->tiling_.chunk_rows), 1);
  job->weights_ = job->plan_.weights.value_or(std::vector<float>(rows));
  ABSL_RETURN_IF_ERROR(job->PlaceArrays(backend));
  if (job->splits() && asked.grad_input.data != nullptr) {
    ABSL_ASSIGN_OR_RETURN(job->fp8_head_, backend.Allocate(Fp8HeadBytes(asked.head->spec())));
  }
  return job;
}

void Job::PlaceTeachers(const std::vector<TeacherSpan>& spans) {
  const std::vector<int32_t>& source = plan_.rows.source;
  int64_t input_row = 0;
  int64_t work_row = 0;
  for (const TeacherSpan& span : spans) {
    const int64_t first = std::exchange(input_row, input_row + span.hidden.rows);
    const int64_t end = std::ranges::lower_bound(source, input_row) - source.begin();
    teachers_.push_back({span, first, {std::exchange(work_row, end), end}});
  }
}

const Job::Teacher* Job::TeacherOf(int64_t work_row) const {
  const auto found = std::ranges::upper_bound(
      teachers_, work_row, {}, [](const Teacher& teacher) { return teacher.work_rows.end; });
  return found == teachers_.end() ? nullptr : &*found;
}

// Lays all the arrays out in one allocation, those with contents first, and sends them in one copy.
absl::Status Job::PlaceArrays(Backend& backend) {
  const int64_t rows = plan_.rows.size();
  std::vector<int32_t> starts(request_.hidden.rows + 1);
  for (const int32_t row : plan_.rows.source) ++starts[row + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  std::string contents;
  int64_t bytes = 0;
  std::vector<std::function<void(std::byte*)>> bindings;
  const auto reserve = [&]<typename T>(T*& array, int64_t count) {
    if (count == 0) return;
    bindings.push_back(
        [&array, bytes](std::byte* base) { array = reinterpret_cast<T*>(base + bytes); });
    bytes += RoundUp(count * static_cast<int64_t>(sizeof(T)), kArrayAlignment);
  };
  const auto fill = [&]<typename T>(T*& array, const auto& values) {
    contents.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    reserve(array, std::ssize(values));
    contents.resize(bytes);
  };
  fill(device_.source, plan_.rows.source);
  fill(device_.starts, starts);
  fill(device_.labels, plan_.rows.labels);
  fill(device_.value_weights, plan_.value_weights);
  fill(device_.entropy_weights, plan_.entropy_weights);
  fill(device_.class_weights, plan_.class_weights);
  if (plan_.top_tokens) {
    fill(device_.top_ids, plan_.top_tokens->ids);
    fill(device_.top_logits, plan_.top_tokens->logits);
    fill(device_.top_log_tail, plan_.top_tokens->log_tail);
  }
  fill(device_.weights, weights_);
  reserve(device_.scaled_weights, rows);
  reserve(device_.stats, rows);
  reserve(device_.reference_stats, plan_.reference ? rows : 0);
  const bool late = !weights_known_early() && request_.grad_input.data != nullptr;
  reserve(device_.unweighted_grad_input, late ? rows * request_.hidden.cols : 0);

  ABSL_ASSIGN_OR_RETURN(memory_, backend.Allocate(bytes));
  for (const auto& bind : bindings) bind(memory_.get());
  return backend.Write(memory_.get(), absl::Cord(std::move(contents)));
}

double Job::flops() const {
  const int gemms = 1 + int{request_.grad_input.data != nullptr} + int{request_.head_gradient};
  int64_t products = gemms * request_.hidden.cols * plan_.rows.size();
  for (const Teacher& teacher : teachers_)
    products += teacher.hidden.cols * teacher.work_rows.rows();
  return 2.0 * static_cast<double>(vocab_) * static_cast<double>(products);
}

}  // namespace lossd::kernels
