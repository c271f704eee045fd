#include "lossd/server/teachers/teacher_session.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"

namespace lossd::server {
namespace {

// A sequence that this many workers have died of is given up, before it takes down the rest.
constexpr int kMaxAttempts = 4;
constexpr size_t kMaxReasonBytes = 1024;

}  // namespace

absl::StatusOr<std::unique_ptr<TeacherSession>> TeacherSession::Open(TeacherStore& store,
                                                                     Teacher teacher,
                                                                     std::function<void()> wake) {
  const absl::MutexLock lock(store.mu_);
  ABSL_ASSIGN_OR_RETURN(TeacherStore::Entry * entry,
                        store.Register(std::make_shared<const Teacher>(std::move(teacher))));
  std::unique_ptr<TeacherSession> session(new TeacherSession(store, entry->teacher));
  session->worker_ = {.wake = std::move(wake), .active_at = absl::Now()};
  entry->queue.Join(session->worker_);
  ++store.sessions_;
  return session;
}

TeacherSession::~TeacherSession() {
  const absl::MutexLock lock(store_.mu_);
  --store_.sessions_;
  TeacherStore::Entry* entry = store_.EntryOf(*teacher_);
  if (entry == nullptr) return;
  entry->queue.Leave(worker_);
  entry->used_at = absl::Now();
  if (worker_.has_pulled) entry->deserted_at = absl::Now();
  for (const SequencePtr& sequence : worker_.held) {
    if (!sequence->waiters.empty() && ++sequence->attempts < kMaxAttempts) {
      entry->queue.Return(*sequence);
      continue;
    }
    store_.Settle(sequence,
                  absl::InternalError(absl::StrFormat(
                      "%d workers of the teacher %s broke off over a sequence of %d tokens",
                      kMaxAttempts, Quote(teacher_->name), sequence->length())));
  }
  entry->queue.Dispatch(store_.cache_);
}

absl::Status TeacherSession::Pull(int64_t max_tokens) {
  if (max_tokens < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("max_tokens is %d, but must be at least 1", max_tokens));
  }
  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  if (worker_.pulls.size() + worker_.outbox.size() >= kMaxPulls) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a worker may have at most %d pulls outstanding", kMaxPulls));
  }
  worker_.has_pulled = true;
  worker_.pulls.push_back(max_tokens);
  store_.EntryOf(*teacher_)->queue.Dispatch(store_.cache_);
  return absl::OkStatus();
}

std::optional<std::vector<TeacherQuery>> TeacherSession::TakeWork() {
  const absl::MutexLock lock(store_.mu_);
  if (worker_.outbox.empty()) return std::nullopt;
  std::vector<TeacherQuery> work = std::move(worker_.outbox.front());
  worker_.outbox.pop_front();
  return work;
}

SequencePtr TeacherSession::FindHeld(const TeacherQuery& query) const {
  const auto found = worker_.held.lower_bound(query);
  if (found == worker_.held.end() || (*found)->query.tokens != query.tokens) return nullptr;
  const bool answers =
      query.scored.is_whole() || query.scored.bounds() == (*found)->query.scored.bounds();
  return answers ? *found : nullptr;
}

absl::Status TeacherSession::Begin(Tokens tokens, ScoredTokens scored) {
  ABSL_RETURN_IF_ERROR(CheckBetweenSequences());
  ABSL_RETURN_IF_ERROR(teacher_->CheckSequence(tokens));
  TeacherQuery query = {teacher_, std::move(tokens), std::move(scored)};
  const int64_t bytes = query.state_bytes();
  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  SequencePtr sequence = FindHeld(query);
  if (sequence == nullptr) {
    ABSL_RETURN_IF_ERROR(store_.budget_.CheckLimit(StateCache::Bytes(query), "the sequence"));
    sequence = store_.FindOrAdd(std::move(query), teacher_->owner, 0);
  }
  if (sequence == nullptr) return BusyError("the states that calls are using fill --teacher_cache");
  if (sequence->stage < Sequence::Stage::kRunning) {
    store_.EntryOf(*teacher_)->queue.Assign(sequence, worker_);
  }
  all_bytes_ = missing_bytes_ = bytes;
  if (!worker_.held.contains(sequence)) return absl::OkStatus();
  receiving_ = sequence;
  receiving_->states = std::make_unique_for_overwrite<char[]>(sequence->state_bytes());
  return absl::OkStatus();
}

void TeacherSession::Keep(const absl::Cord& bytes) const {
  const int64_t offset = all_bytes_ - missing_bytes_;
  char* const states = receiving_->states.get();
  if (all_bytes_ == receiving_->state_bytes()) {
    std::ignore = absl::CopyCordToSpan(bytes, {states + offset, bytes.size()});
    return;
  }
  const int64_t row_bytes = teacher_->row_bytes();
  const int64_t end = offset + static_cast<int64_t>(bytes.size());
  for (int64_t at = offset; at < end;) {
    const auto count = static_cast<size_t>(std::min(end - at, row_bytes - at % row_bytes));
    if (const std::optional<int64_t> row = receiving_->query.scored.RowOf(at / row_bytes)) {
      char* const to = states + *row * row_bytes + at % row_bytes;
      std::ignore = absl::CopyCordToSpan(bytes.Subcord(at - offset, count), {to, count});
    }
    at += static_cast<int64_t>(count);
  }
}

absl::Status TeacherSession::Append(const absl::Cord& bytes) {
  const auto size = static_cast<int64_t>(bytes.size());
  ABSL_RETURN_IF_ERROR(teacher_->CheckPiece(size, missing_bytes_));
  if (receiving_) Keep(bytes);
  missing_bytes_ -= size;

  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  worker_.active_at = absl::Now();
  if (missing_bytes_ > 0 || !receiving_) return absl::OkStatus();
  worker_.held.erase(receiving_);
  store_.Settle(std::exchange(receiving_, nullptr), absl::OkStatus());
  return absl::OkStatus();
}

absl::Status TeacherSession::Fail(Tokens tokens, ScoredTokens scored, std::string_view reason) {
  ABSL_RETURN_IF_ERROR(CheckBetweenSequences());
  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  const SequencePtr sequence = FindHeld({teacher_, std::move(tokens), std::move(scored)});
  if (sequence == nullptr) {
    return absl::InvalidArgumentError("the sequence that failed is not one of this worker's");
  }
  worker_.held.erase(sequence);
  worker_.active_at = absl::Now();
  store_.Settle(sequence, absl::InternalError(absl::StrFormat(
                              "the teacher %s could not run a sequence of %d tokens: %s",
                              Quote(teacher_->name), sequence->length(),
                              Quote(reason.substr(0, kMaxReasonBytes)))));
  return absl::OkStatus();
}

absl::Status TeacherSession::CheckBetweenSequences() const {
  return teacher_->CheckNoneMissing(missing_bytes_);
}

absl::Status TeacherSession::status() const {
  const absl::MutexLock lock(store_.mu_);
  return worker_.status;
}

absl::Time TeacherSession::deadline(const Options& options) const {
  const absl::MutexLock lock(store_.mu_);
  if (!worker_.held.empty()) return worker_.active_at + options.teacher_timeout;
  return worker_.pulls.empty() ? worker_.active_at + options.idle_timeout : absl::InfiniteFuture();
}

}  // namespace lossd::server
