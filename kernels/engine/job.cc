#include "lossd/kernels/engine/job.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/checks.h"
#include "lossd/kernels/fusion.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {

int64_t Job::MostArrayBytes(int64_t work_rows, const HeadSpec& head) {
  // Top tokens and classes have four arrays each, and no call has both.
  constexpr int64_t kArrays = sizeof(Arrays) / sizeof(void*) - 4;
  return work_rows * (kArrays * 4 + 2 * sizeof(RowStats)) + (head.vocab + head.hidden) * 4 +
         (kArrays + 1) * kAlignment;
}

absl::StatusOr<std::unique_ptr<Job>> Job::Create(Request request, const Wanted& wanted,
                                                 const DeviceTraits& device) {
  std::unique_ptr<Job> job(new Job(std::move(request)));
  const Request& asked = job->request_;
  ABSL_ASSIGN_OR_RETURN(const int64_t vocab,
                        CheckShapes(asked, asked.batch.inputs.contains("classes")));
  ABSL_RETURN_IF_ERROR(
      CheckGradients(asked.head->spec(), wanted.grad_input || wanted.head(), wanted.grad_bias));
  ABSL_RETURN_IF_ERROR(CheckPrecision(asked, device, wanted.grad_bias));
  const std::vector<TeacherSpan> spans = TeachersOf(asked);
  const int64_t teacher_vocab = spans.empty() ? 0 : spans.front().head->spec().vocab;
  BatchReader reader(asked.batch, asked.hidden.rows, vocab, teacher_vocab);
  ABSL_ASSIGN_OR_RETURN(job->plan_, PlanLoss(asked.objective, reader));
  const Plan& plan = job->plan_;

  job->starts_.resize(asked.hidden.rows + 1);
  for (const int32_t row : plan.rows.source) ++job->starts_[row + 1];
  std::partial_sum(job->starts_.begin(), job->starts_.end(), job->starts_.begin());
  job->shapes_ = {
      .wanted = wanted,
      .head = asked.head->spec(),
      .precision = asked.precision,
      .input_rows = asked.hidden.rows,
      .rows = plan.rows.size(),
      .vocab = vocab,
      .needs_teacher = !spans.empty() && !plan.reference,
      .on_sequences = !plan.weights,
      .can_replay = !plan.top_tokens && !plan.classes && asked.precision == Precision::kExact,
      .is_cuda = device.is_cuda,
      .teacher_vocab = plan.classes ? teacher_vocab : 0};
  ABSL_RETURN_IF_ERROR(job->PlaceTeachers(spans));
  job->MeasureRows(device);
  if (wanted.upstream == Arrival::kPerRow) ABSL_RETURN_IF_ERROR(CheckTakesRowScales(asked.batch));
  if (device.is_hopper) job->shapes_.rough_bytes = job->MeasureRough();
  return job;
}

absl::Status Job::PlaceTeachers(const std::vector<TeacherSpan>& spans) {
  int64_t row = 0;
  for (const TeacherSpan& span : spans) {
    const int64_t first = std::exchange(row, row + span.hidden.rows);
    const int64_t vocab =
        plan_.classes ? shapes_.vocab : std::min(span.head->spec().vocab, shapes_.head.vocab);
    if (CutBefore(starts_[first]) != starts_[first]) {
      return absl::InvalidArgumentError("the rows of a span must have one teacher");
    }
    teachers_.push_back({span, first, {starts_[first], starts_[row]}, vocab});
    const std::vector<int32_t>& labels = plan_.rows.labels;
    for (int64_t at = starts_[first]; !labels.empty() && at < starts_[row]; ++at) {
      if (labels[at] < vocab) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "a row has the label %d, but its teacher's vocabulary is cut to %d", labels[at], vocab));
    }
  }
  return absl::OkStatus();
}

void Job::MeasureRows(const DeviceTraits& device) {
  const auto needs_logits = [&](const Head& head) {
    return !device.is_hopper || !NeedsNoLogits(plan_.function, head.weight());
  };
  const auto gathered = [&](const Matrix& hidden, const Head& head, Range work_rows) {
    return MustGather(hidden, head, work_rows) ? hidden.row_bytes() : 0;
  };
  bool one_side =
      needs_logits(*request_.head) || shapes_.is_fast() || !plan_.entropy_weights.empty();
  for (const Teacher& teacher : teachers_) {
    const bool shorter = teacher.vocab < shapes_.vocab;
    if (shorter) shapes_.can_replay = false;
    one_side |= shorter || needs_logits(*teacher.head);
    shapes_.teacher_hidden = std::max(shapes_.teacher_hidden, teacher.hidden.cols);
    shapes_.gather_row_bytes = std::max(shapes_.gather_row_bytes,
                                        gathered(teacher.hidden, *teacher.head, teacher.work_rows));
  }
  shapes_.gather_row_bytes += gathered(request_.hidden, *request_.head, {0, shapes_.rows});
  // Top tokens too become a row of logits. A reference's take the student's place.
  shapes_.logit_sides = shapes_.needs_teacher || plan_.top_tokens ? 2 : int{one_side};
  shapes_.tile_row_bytes =
      device.is_hopper && !plan_.classes ? TileRowBytes(shapes_.vocab, shapes_.needs_teacher) : 0;
  for (const SpanRow& row : plan_.spans) {
    shapes_.span_rows = std::max<int64_t>(shapes_.span_rows, row.rows);
  }
}

int64_t Job::MeasureRough() const {
  // A loss on sequences sums its tokens' errors, and on real models that takes it past its bound.
  if (!shapes_.is_fast() || shapes_.on_sequences || !ToleratesRoughLogits(plan_.function) ||
      plan_.top_tokens || plan_.classes || !plan_.entropy_weights.empty() || plan_.reference ||
      shapes_.rows < kMinRoughRows || shapes_.vocab < kMinRoughVocab ||
      !CanRound(request_.head->weight())) {
    return 0;
  }
  const int64_t of_student = RoughBytes(shapes_.vocab, shapes_.head.hidden);
  if (teachers_.empty()) return of_student;
  const auto& head = teachers_.front().head;
  const auto has_it = [&](const Teacher& teacher) { return teacher.head == head; };
  if (!std::ranges::all_of(teachers_, has_it) || !CanRound(head->weight())) return 0;
  return of_student + RoughBytes(shapes_.vocab, head->spec().hidden);
}

int64_t Job::CutBefore(int64_t work_row) const {
  if (work_row >= std::ssize(plan_.spans) || plan_.spans[work_row].rows == 0) return work_row;
  return work_row - plan_.spans[work_row].position;
}

Range Job::ChunkFrom(int64_t begin, int64_t most_rows) const {
  const int64_t end = CutBefore(begin + most_rows);
  return {begin, end < shapes_.rows ? starts_[plan_.rows.source[end]] : shapes_.rows};
}

bool Job::MustGather(const Matrix& hidden, const Head& head, Range work_rows) const {
  const auto source = plan_.rows.source.begin();
  const auto gap = std::adjacent_find(source + work_rows.begin, source + work_rows.end,
                                      [](int32_t a, int32_t b) { return b != a + 1; });
  const bool copy_would_align = !hidden.is_aligned() && hidden.row_bytes() % 16 == 0;
  return head.spec().norm || copy_would_align || gap != source + work_rows.end;
}

const Job::Teacher* Job::TeacherOf(int64_t work_row) const {
  const auto found = std::ranges::upper_bound(
      teachers_, work_row, {}, [](const Teacher& teacher) { return teacher.work_rows.end; });
  return found == teachers_.end() ? nullptr : &*found;
}

void Job::ForEachArray(Arrays& arrays, auto fill, auto reserve) const {
  fill(arrays.source, plan_.rows.source);
  fill(arrays.starts, starts_);
  fill(arrays.labels, plan_.rows.labels);
  fill(arrays.row_weights, plan_.row_weights);
  fill(arrays.entropy_weights, plan_.entropy_weights);
  fill(arrays.class_weights, plan_.class_weights);
  if (plan_.top_tokens) {
    fill(arrays.top_ids, plan_.top_tokens->ids);
    fill(arrays.top_logits, plan_.top_tokens->logits);
    fill(arrays.top_log_tail, plan_.top_tokens->log_tail);
    fill(arrays.top_best, plan_.top_tokens->best);
  }
  if (plan_.classes) {
    fill(arrays.teacher_lists, plan_.classes->teacher_numbers);
    fill(arrays.student_lists, plan_.classes->student_numbers);
    fill(arrays.class_sources, plan_.classes->sources);
    fill(arrays.class_places, plan_.classes->places);
  }
  fill(arrays.spans, plan_.spans);
  plan_.weights ? fill(arrays.weights, *plan_.weights) : reserve(arrays.weights, shapes_.rows);
  reserve(arrays.stats, shapes_.rows);
  reserve(arrays.reference_stats, plan_.reference ? shapes_.rows : 0);
  reserve(arrays.mean_row, shapes_.wanted.grad_input ? shapes_.head.hidden : 0);
}

Job::Arrays Job::LayOut(Scratch& memory) const {
  Arrays arrays;
  const auto reserve = [&]<typename T>(T*& array, int64_t count) {
    array = memory.TakeArray<T>(count);
  };
  ForEachArray(
      arrays, [&](auto& array, const auto& values) { reserve(array, std::ssize(values)); },
      reserve);
  return arrays;
}

int64_t Job::array_bytes() const {
  Scratch counting;
  LayOut(counting);
  return counting.taken();
}

void Job::Place(std::span<std::byte> memory) {
  Scratch scratch(memory);
  arrays_ = LayOut(scratch);
}

std::vector<std::byte> Job::InitialArrays() const {
  std::vector<std::byte> contents;
  const auto append = [&](auto& /*array*/, const auto& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    contents.insert(contents.end(), bytes.begin(), bytes.end());
    contents.resize(RoundUp(std::ssize(contents), kAlignment));
  };
  Arrays unused;
  ForEachArray(unused, append, [](auto& /*array*/, int64_t /*count*/) {});
  return contents;
}

double Job::flops() const {
  const int gemms = 1 + int{shapes_.wanted.grad_input.has_value()} + int{shapes_.wanted.head()};
  const int64_t of_student = gemms * request_.hidden.cols * shapes_.rows;
  int64_t of_teachers = 0;
  for (const Teacher& teacher : teachers_)
    of_teachers += teacher.hidden.cols * teacher.work_rows.size();
  const int64_t teacher_vocab = plan_.classes ? shapes_.teacher_vocab : shapes_.vocab;
  return 2 * (static_cast<double>(shapes_.vocab) * static_cast<double>(of_student) +
              static_cast<double>(teacher_vocab) * static_cast<double>(of_teachers));
}

}  // namespace lossd::kernels
