// How the engine holds G and adds it to a head's gradient.

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/engine.h"

namespace lossd::kernels {
namespace {

bool IsBacklogOf(const GradientStore::Slot& slot, const HeadGradient* target) {
  return slot.filled_at != 0 && slot.job->target().get() == target;
}

}  // namespace

Engine::Slots::iterator Engine::Claim(const std::shared_ptr<Job>& job, int64_t chunk) {
  Slots& slots = store_.slots();
  Slots::iterator slot = store_.Find(*job, chunk);
  if (slot == slots.end()) {
    while (std::ssize(store_.LargestGap()) < job->GradientBytes(chunk)) {
      if (const std::vector<Backlog> backlogs = Backlogs(); !backlogs.empty()) {
        AddBacklog(backlogs.front().target);
        continue;
      }
      const Slots::iterator victim = store_.Victim();
      if (victim->second.filled_at != 0) victim->second.job->evicted_.insert(victim->second.chunk);
      slots.erase(victim);
    }
    std::span<std::byte> gap = store_.LargestGap();
    const auto place = [&](int64_t index) {
      const int64_t bytes = job->GradientBytes(index);
      const auto placed = slots.emplace(gap.data(), GradientStore::Slot{job, index, bytes}).first;
      gap = gap.subspan(bytes);
      return placed;
    };
    slot = place(chunk);
    // Room beside it for the job's later chunks lets one pass take them all, whatever else runs.
    for (int64_t later = job->next_chunk_;
         job->request_.head_gradient && later < job->chunks_ &&
         job->GradientBytes(later) <= std::ssize(gap) && store_.Find(*job, later) == slots.end();
         ++later) {
      place(later);
    }
  }
  slot->second.filled_at = ++step_;
  return slot;
}

absl::Status Engine::Commit(Job& job, std::shared_ptr<HeadGradient> target, double scale,
                            std::optional<std::span<const float>> row_scales) {
  const HeadSpec& head = job.request_.head->spec();
  if (target->spec().vocab != head.vocab || target->spec().hidden != head.hidden) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the gradient has shape [%d, %d], but the head [%d, %d]",
                        target->spec().vocab, target->spec().hidden, head.vocab, head.hidden));
  }
  ABSL_RETURN_IF_ERROR(CheckPrecision(job.request_, backend_, target->spec().bias));
  if (row_scales && std::ssize(*row_scales) != job.request_.hidden.rows) {
    return absl::InvalidArgumentError("row_scales must have one entry for each row");
  }
  job.target_ = std::move(target);
  job.target_weights_ = {job.device_.weights, job.device_.stats,
                         static_cast<float>(scale * job.request_.upstream_scale)};
  if (!row_scales) return absl::OkStatus();

  std::vector<float> scaled = job.weights_;
  for (size_t i = 0; i < scaled.size(); ++i) scaled[i] *= (*row_scales)[job.plan_.rows.source[i]];
  job.target_weights_.weights = job.device_.scaled_weights;
  return backend_.WriteArray<float>(job.device_.scaled_weights, scaled);
}

absl::Status Engine::RecomputeChunk(const std::shared_ptr<Job>& job) {
  in_use_.push_back(job);
  const int64_t index = job->evicted_.extract(job->evicted_.begin()).value();
  return Project(*job, job->chunk(index), Claim(job, index)->first, /*with_reference=*/false);
}

std::vector<Engine::Backlog> Engine::Backlogs() const {
  std::vector<Backlog> backlogs;
  for (const auto& [data, slot] : store_.slots()) {
    if (slot.filled_at == 0 || slot.job->target_ == nullptr) continue;
    auto backlog = std::ranges::find(backlogs, slot.job->target_, &Backlog::target);
    if (backlog == backlogs.end()) backlog = backlogs.insert(backlog, {slot.job->target_});
    backlog->rows += slot.job->chunk(slot.chunk).rows();
    backlog->age = std::max(backlog->age, step_ - slot.filled_at);
  }
  return backlogs;
}

bool Engine::AddBacklog(const std::shared_ptr<HeadGradient>& target) {
  Slots& slots = store_.slots();
  const Slots::iterator begin = std::ranges::find_if(
      slots, [&](const auto& entry) { return IsBacklogOf(entry.second, target.get()); });
  if (begin == slots.end()) return false;

  // The pass takes the run of slots that form one matrix.
  const Job& first = *begin->second.job;
  const int64_t most_rows =
      workspace_.MaxPassRows(first.request_.head->spec(), first.request_.precision);
  int64_t rows = 0;
  Slots::iterator end = begin;
  for (std::byte* next = begin->first; end != slots.end() && end->first == next; ++end) {
    const GradientStore::Slot& slot = end->second;
    const int64_t more = slot.job->chunk(slot.chunk).rows();
    if (!IsBacklogOf(slot, target.get()) || slot.job->stride() != first.stride() ||
        slot.job->splits() != first.splits() ||
        slot.job->request_.hidden.dtype != first.request_.hidden.dtype || rows + more > most_rows) {
      break;
    }
    in_use_.push_back(slot.job);
    rows += more;
    next += slot.bytes;
  }
  target->status_.Update(AddPass(*target, begin, end, rows));
  slots.erase(begin, end);
  return true;
}

// target += G^T (w x). The weights are divided by the largest, which the GEMM multiplies back in
// float32. So equal weights leave x exact, and in fp16 small weights do not underflow.
absl::Status Engine::AddPass(HeadGradient& target, Slots::iterator begin, Slots::iterator end,
                             int64_t rows) {
  const Job& first = *begin->second.job;
  const Matrix grad = {begin->first, first.request_.hidden.dtype, rows, first.stride()};
  if (grad.cols < PaddedVocab(target.spec().vocab)) ABSL_RETURN_IF_ERROR(ZeroIfUnwritten(target));

  const auto weights_of = [](const GradientStore::Slot& slot) {
    const RowWeights& all = slot.job->target_weights_;
    const int64_t row = slot.job->chunk(slot.chunk).begin;
    return RowWeights{all.weights + row, all.stats + row, all.scale};
  };
  Scratch scratch = workspace_.scratch();
  auto* const peak = static_cast<float*>(scratch.Take(DType::kFloat32, 1, 1).data);
  ABSL_RETURN_IF_ERROR(backend_.Zero(peak, sizeof(float)));
  for (const auto& [data, slot] : std::ranges::subrange(begin, end)) {
    ABSL_RETURN_IF_ERROR(
        backend_.FindPeak({weights_of(slot), slot.job->chunk(slot.chunk).rows(), peak}));
  }

  // A bias is the weight of a hidden state that is always 1.
  const auto weigh = [&](bool ones) -> absl::StatusOr<Matrix> {
    const Matrix out = scratch.Take(grad.dtype, rows, ones ? 1 : target.spec().hidden);
    int64_t row = 0;
    for (const auto& [data, slot] : std::ranges::subrange(begin, end)) {
      const Chunk chunk = slot.job->chunk(slot.chunk);
      ABSL_RETURN_IF_ERROR(backend_.Gather({.in = ones ? nullptr : slot.job->request_.hidden.data,
                                            .source = slot.job->device_.source + chunk.begin,
                                            .weights = weights_of(slot),
                                            .peak = peak,
                                            .out = out.Rows(row, chunk.rows())}));
      row += chunk.rows();
    }
    return out;
  };
  GemmArgs gemm = {.transpose_a = true,
                   .alpha = peak,
                   .accumulate = std::exchange(target.written_, true),
                   .scratch = workspace_.gemm()};
  if (target.spec().weight) {
    gemm.a = grad;
    ABSL_ASSIGN_OR_RETURN(gemm.b, weigh(/*ones=*/false));
    gemm.out = target.weight().Rows(0, grad.cols);
    if (first.splits())
      gemm.split = {scratch.TakeFp8(grad.cols, rows), scratch.TakeFp8(gemm.b.cols, rows)};
    ABSL_RETURN_IF_ERROR(backend_.Gemm(gemm));
  }
  if (target.spec().bias) {
    ABSL_ASSIGN_OR_RETURN(gemm.a, weigh(/*ones=*/true));
    gemm.b = grad;
    gemm.out = {target.bias().data, DType::kFloat32, 1, grad.cols};
    ABSL_RETURN_IF_ERROR(backend_.Gemm(gemm));
  }
  return absl::OkStatus();
}

absl::Status Engine::ZeroIfUnwritten(HeadGradient& target) {
  if (std::exchange(target.written_, true)) return absl::OkStatus();
  return backend_.Zero(target.memory_.get(), target.spec().device_bytes());
}

absl::Status Engine::Settle(const std::shared_ptr<HeadGradient>& target) {
  in_use_.push_back(target);
  while (AddBacklog(target)) {
  }
  target->status_.Update(ZeroIfUnwritten(*target));
  return target->status_;
}

void Engine::Clear(HeadGradient& target) {
  target.written_ = false;
  target.status_ = absl::OkStatus();
}

void Engine::Abandon(Job& job, const absl::Status& reason) {
  if (job.target_ != nullptr) job.target_->status_.Update(reason);
  std::erase_if(store_.slots(), [&](const auto& entry) { return entry.second.job.get() == &job; });
}

}  // namespace lossd::kernels
