#include "lossd/kernels/job.h"

#include <cstring>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kArrayAlignment = 256;

absl::Status CheckHidden(std::string_view name, const Matrix& hidden, const HeadSpec& head) {
  if (hidden.cols != head.hidden) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has size %d, but its head has shape [%d, %d]%s", name, hidden.cols, head.vocab,
        head.hidden,
        hidden.cols == head.vocab ? "; a weight must be [vocab, hidden], so transpose it" : ""));
  }
  if (hidden.dtype != head.dtype) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %s, but its head is %s; cast one to the other", name,
                        NameOf(hidden.dtype), NameOf(head.dtype)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> CheckShapes(const Request& request) {
  if (request.head == nullptr) return absl::InvalidArgumentError("the request has no head");
  const HeadSpec& student = request.head->spec();
  const int64_t rows = request.hidden.rows;
  if (rows < 0) return absl::InvalidArgumentError(absl::StrFormat("hidden has %d rows", rows));
  if (rows > kMaxRows) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "hidden has %d rows, past the limit of %d; split the batch", rows, kMaxRows));
  }
  ABSL_RETURN_IF_ERROR(CheckHidden("hidden", request.hidden, student));
  if (request.teacher_head == nullptr) {
    if (!request.cut_vocab) return student.vocab;
    return absl::InvalidArgumentError("cut_vocab has no meaning without a teacher_head");
  }

  const HeadSpec& teacher = request.teacher_head->spec();
  ABSL_RETURN_IF_ERROR(CheckHidden("teacher_hidden", request.teacher_hidden, teacher));
  if (request.teacher_hidden.rows != rows) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "teacher_hidden has %d rows, but hidden has %d", request.teacher_hidden.rows, rows));
  }
  if (teacher.vocab != student.vocab && !request.cut_vocab) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the student's vocabulary has %d entries and the teacher's %d; if they share a tokenizer, "
        "set cut_vocab to use the first %d of both",
        student.vocab, teacher.vocab, std::min(student.vocab, teacher.vocab)));
  }
  return std::min(student.vocab, teacher.vocab);
}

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
  const HeadSpec* teacher = asked.teacher_head ? &asked.teacher_head->spec() : nullptr;
  BatchReader reader(asked.batch, asked.hidden.rows, job->vocab_, teacher != nullptr);
  ABSL_ASSIGN_OR_RETURN(job->plan_, PlanLoss(asked.objective, reader));

  const int64_t rows = job->plan_.rows.size();
  ABSL_ASSIGN_OR_RETURN(
      job->tiling_, workspace.Tile(rows, max_chunk_rows, job->vocab_, asked.head->spec(), teacher));
  job->chunks_ = std::max<int64_t>(CeilDiv(rows, job->tiling_.chunk_rows), 1);
  job->weights_ = job->plan_.weights.value_or(std::vector<float>(rows));
  ABSL_RETURN_IF_ERROR(job->PlaceArrays(backend));
  return job;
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
  const int64_t depth = gemms * request_.hidden.cols + request_.teacher_hidden.cols;
  return 2.0 * static_cast<double>(plan_.rows.size() * vocab_) * static_cast<double>(depth);
}

}  // namespace lossd::kernels
