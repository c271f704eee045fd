#include "lossd/server/scheduling/turns.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace lossd::server {
namespace {

bool IsBacklogOf(const GradientStore::Slot& slot, const kernels::HeadGradient* target) {
  return slot.filled_at != 0 && slot.job->target().get() == target;
}

// Whether their rows of G can form one matrix.
bool AreAlike(const kernels::Shapes& a, const kernels::Shapes& b) {
  return a.vocab == b.vocab && a.precision == b.precision && a.head.dtype == b.head.dtype;
}

}  // namespace

Turns::Turns(kernels::Backend& backend, Workspace workspace, int64_t chunk_rows,
             MemoryBudget* overflow)
    : backend_(backend),
      workspace_(std::move(workspace)),
      chunk_rows_(chunk_rows),
      overflow_(overflow),
      steps_(backend.queue(), workspace_.steps()),
      store_(workspace_.store()) {}

void Turns::WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) {
  backend_.WhenDone(
      [in_use = std::exchange(in_use_, {}), done = std::move(done)](absl::Status status) mutable {
        in_use.clear();
        std::move(done)(std::move(status));
      });
}

absl::Status Turns::ScoreChunk(const std::shared_ptr<Job>& job) {
  in_use_.push_back(job);
  const int64_t index = job->next_chunk_++;
  const kernels::Range rows = job->chunk(index);
  const kernels::Job& planned = *job->planned_;
  const kernels::Wanted& wanted = job->shapes().wanted;
  const bool needs_grad = rows.size() > 0 && (wanted.grad_input || wanted.head());
  std::byte* const grad = needs_grad ? Claim(job, index) : nullptr;
  if (index == 0) ABSL_RETURN_IF_ERROR(steps_.Begin(planned));
  ABSL_RETURN_IF_ERROR(steps_.Project(planned, rows, job->tiling_.slice_rows,
                                      {.grad = grad,
                                       .stats = planned.arrays().stats,
                                       .reference_stats = planned.arrays().reference_stats,
                                       .rough = job->rough_}));
  if (!wanted.grad_input) return absl::OkStatus();
  if (!job->weights_known_early()) {
    return steps_.Multiply(planned, rows, grad, job->fp8_head_,
                           job->product_ + rows.begin * job->shapes().head.hidden);
  }
  job->grad_input_rows_ = planned.InputRowsBefore(rows.end);
  return steps_.AddInput(planned, rows, grad, job->fp8_head_, planned.Weights(),
                         planned.request().grad_input);
}

absl::StatusOr<kernels::LossResult> Turns::Reduce(const std::shared_ptr<Job>& job) {
  const kernels::Job& planned = *job->planned_;
  const kernels::Plan& plan = planned.plan();
  const int64_t rows = plan.rows.size();
  std::vector<kernels::RowStats> student(rows);
  std::vector<kernels::RowStats> reference(plan.reference ? rows : 0);
  ABSL_RETURN_IF_ERROR(backend_.ReadArray(planned.arrays().stats, std::span(student)));
  ABSL_RETURN_IF_ERROR(backend_.ReadArray(planned.arrays().reference_stats, std::span(reference)));
  std::vector<float> weights(rows);
  kernels::LossResult result = kernels::Reduce(plan, {plan.rows, student, reference}, weights);
  if (job->weights_known_early()) return result;

  ABSL_RETURN_IF_ERROR(backend_.WriteArray<float>(planned.arrays().weights, weights));
  if (job->shapes().wanted.grad_input) {
    in_use_.push_back(job);
    job->grad_input_rows_ = job->shapes().input_rows;
    ABSL_RETURN_IF_ERROR(steps_.Weigh(planned, {0, rows}, job->product_, planned.Weights(),
                                      planned.request().grad_input));
  }
  return result;
}

std::span<std::byte> Turns::Overflow(Job& job, int64_t chunk) {
  if (overflow_ == nullptr) return {};
  int64_t bytes = job.GradientBytes(chunk);
  for (int64_t later = job.next_chunk_; job.shapes().wanted.head() && later < job.chunks();
       ++later) {
    bytes += job.GradientBytes(later);
  }
  absl::StatusOr<Reservation> reservation =
      overflow_->Reserve(bytes, "the logits' gradient", job.tenant());
  if (!reservation.ok()) return {};
  absl::StatusOr<kernels::Buffer> memory = backend_.Allocate(bytes);
  if (!memory.ok()) return {};
  const std::shared_ptr<MemoryBudget::Reservation> held = *std::move(reservation);
  const auto free = [held, free = memory->get_deleter()](std::byte* data) { free(data); };
  return {job.overflow_.emplace_back(memory->release(), free).get(), static_cast<size_t>(bytes)};
}

std::span<std::byte> Turns::MakeRoom(Job& job, int64_t chunk) {
  while (std::ssize(store_.LargestGap()) < job.GradientBytes(chunk)) {
    if (const std::vector<Backlog> backlogs = Backlogs(); !backlogs.empty()) {
      AddBacklog(backlogs.front().target);
      continue;
    }
    if (const std::span<std::byte> room = Overflow(job, chunk); !room.empty()) return room;
    const Slots::iterator victim = store_.Victim();
    if (victim->second.filled_at != 0) victim->second.job->evicted_.insert(victim->second.chunk);
    store_.slots().erase(victim);
  }
  return store_.LargestGap();
}

std::byte* Turns::Claim(const std::shared_ptr<Job>& job, int64_t chunk) {
  ++step_;
  if (!job->shapes().wanted.head()) {  // The room's next user queues behind this one.
    return job->overflow_.empty() ? MakeRoom(*job, chunk).data() : job->overflow_.back().get();
  }
  Slots& slots = store_.slots();
  Slots::iterator slot = store_.Find(*job, chunk);
  if (slot == slots.end()) {
    std::span<std::byte> gap = MakeRoom(*job, chunk);
    const auto place = [&](int64_t index) {
      const int64_t bytes = job->GradientBytes(index);
      const auto placed = slots.emplace(gap.data(), GradientStore::Slot{job, index, bytes}).first;
      gap = gap.subspan(bytes);
      return placed;
    };
    slot = place(chunk);
    // Room beside it for the job's later chunks lets one pass take them all, whatever else runs.
    for (int64_t later = job->next_chunk_;
         later < job->chunks() && job->GradientBytes(later) <= std::ssize(gap) &&
         store_.Find(*job, later) == slots.end();
         ++later) {
      place(later);
    }
  }
  slot->second.filled_at = step_;
  return slot->first;
}

absl::Status Turns::Commit(Job& job, Target target, double scale,
                           const std::optional<std::vector<float>>& row_scales) {
  const kernels::HeadSpec& head = job.shapes().head;
  if (target->spec().vocab != head.vocab || target->spec().hidden != head.trained_columns()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the gradient has shape [%d, %d], but the head [%d, %d]", target->spec().vocab,
        target->spec().hidden, head.vocab, head.trained_columns()));
  }
  job.target_ = std::move(target);
  job.target_weights_ =
      job.planned_->Weights({row_scales ? job.row_scales_ : nullptr, /*per_row=*/true});
  job.target_weights_.scale = static_cast<float>(scale * job.planned_->request().upstream_scale);
  return row_scales ? backend_.WriteArray<float>(job.row_scales_, *row_scales) : absl::OkStatus();
}

absl::Status Turns::RecomputeChunk(const std::shared_ptr<Job>& job) {
  in_use_.push_back(job);
  const int64_t index = job->evicted_.extract(job->evicted_.begin()).value();
  return steps_.Project(*job->planned_, job->chunk(index), job->tiling_.slice_rows,
                        {Claim(job, index), job->planned_->arrays().stats});
}

std::vector<Turns::Backlog> Turns::Backlogs() const {
  std::vector<Backlog> backlogs;
  for (const auto& [data, slot] : store_.slots()) {
    if (slot.filled_at == 0 || slot.job->target_ == nullptr) continue;
    auto backlog = std::ranges::find(backlogs, slot.job->target_, &Backlog::target);
    if (backlog == backlogs.end())
      backlog = backlogs.insert(backlog, {slot.job->target_, slot.job->tenant()});
    backlog->rows += slot.job->chunk(slot.chunk).size();
    backlog->age = std::max(backlog->age, step_ - slot.filled_at);
  }
  return backlogs;
}

double Turns::AddBacklog(const Target& target) {
  Slots& slots = store_.slots();
  const Slots::iterator begin = std::ranges::find_if(
      slots, [&](const auto& entry) { return IsBacklogOf(entry.second, target.get()); });
  if (begin == slots.end()) return 0;

  // The pass takes the run of slots that form one matrix.
  const kernels::Shapes& shapes = begin->second.job->shapes();
  int64_t room = workspace_.MaxPassRows(shapes);
  std::vector<kernels::Steps::Part> parts;
  Slots::iterator end = begin;
  for (std::byte* next = begin->first; end != slots.end() && end->first == next; ++end) {
    const GradientStore::Slot& slot = end->second;
    const kernels::Range rows = slot.job->chunk(slot.chunk);
    if (!IsBacklogOf(slot, target.get()) || !AreAlike(slot.job->shapes(), shapes) ||
        rows.size() > room) {
      break;
    }
    in_use_.push_back(slot.job);
    parts.push_back({slot.job->planned_.get(), rows, slot.job->target_weights_});
    room -= rows.size();
    next += slot.bytes;
  }
  target->status.Update(steps_.AddPass(parts, begin->first, target->sum));
  const double cost = begin->second.job->PassCost(workspace_.MaxPassRows(shapes) - room);
  slots.erase(begin, end);
  return cost;
}

absl::Status Turns::Settle(const Target& target) {
  in_use_.push_back(target);
  target->status.Update(steps_.Complete(target->sum));
  return target->status;
}

void Turns::Abandon(Job& job, const absl::Status& reason) {
  if (job.target_ != nullptr) job.target_->status.Update(reason);
  std::erase_if(store_.slots(), [&](const auto& entry) { return entry.second.job.get() == &job; });
}

}  // namespace lossd::server
