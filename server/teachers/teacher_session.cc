#include "lossd/server/teachers/teacher_session.h"

#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {
namespace {

// A sequence that this many workers have died of is given up, before it takes down the rest.
constexpr int kMostAttempts = 4;
constexpr size_t kMostReasonBytes = 1024;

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
    if (!sequence->waiters.empty() && ++sequence->attempts < kMostAttempts) {
      entry->queue.Return(*sequence);
      continue;
    }
    store_.Settle(sequence,
                  absl::InternalError(absl::StrFormat(
                      "%d workers of the teacher %s broke off over a sequence of %d tokens",
                      kMostAttempts, Quote(teacher_->name), sequence->length())));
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

std::optional<std::vector<Tokens>> TeacherSession::TakeWork() {
  const absl::MutexLock lock(store_.mu_);
  if (worker_.outbox.empty()) return std::nullopt;
  std::vector<Tokens> work = std::move(worker_.outbox.front());
  worker_.outbox.pop_front();
  return work;
}

absl::Status TeacherSession::Begin(Tokens tokens) {
  ABSL_RETURN_IF_ERROR(CheckBetweenSequences());
  ABSL_RETURN_IF_ERROR(teacher_->CheckSequence(tokens));
  Lesson lesson = {teacher_, std::move(tokens)};
  ABSL_RETURN_IF_ERROR(store_.budget_.CheckLimit(StateCache::Bytes(lesson), "the sequence"));
  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  const SequencePtr sequence = store_.FindOrAdd(std::move(lesson), teacher_->owner, 0);
  if (sequence == nullptr) return BusyError("the states that calls are using fill --teacher_cache");
  if (sequence->stage < Sequence::Stage::kRunning) {
    store_.EntryOf(*teacher_)->queue.Assign(sequence, worker_);
  }
  missing_bytes_ = sequence->state_bytes();
  if (!worker_.held.contains(sequence)) return absl::OkStatus();
  receiving_ = sequence;
  receiving_->states = std::make_unique_for_overwrite<char[]>(missing_bytes_);
  return absl::OkStatus();
}

absl::Status TeacherSession::Append(const absl::Cord& bytes) {
  const auto size = static_cast<int64_t>(bytes.size());
  ABSL_RETURN_IF_ERROR(teacher_->CheckPiece(size, missing_bytes_));
  if (receiving_) {
    char* const to = receiving_->states.get() + (receiving_->state_bytes() - missing_bytes_);
    std::ignore = absl::CopyCordToSpan(bytes, {to, bytes.size()});
  }
  missing_bytes_ -= size;

  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  worker_.active_at = absl::Now();
  if (missing_bytes_ > 0 || !receiving_) return absl::OkStatus();
  worker_.held.erase(receiving_);
  store_.Settle(std::exchange(receiving_, nullptr), absl::OkStatus());
  return absl::OkStatus();
}

absl::Status TeacherSession::Fail(Tokens tokens, std::string_view reason) {
  ABSL_RETURN_IF_ERROR(CheckBetweenSequences());
  const absl::MutexLock lock(store_.mu_);
  ABSL_RETURN_IF_ERROR(worker_.status);
  const SequencePtr sequence = store_.cache_.Find({teacher_, std::move(tokens)});
  if (worker_.held.erase(sequence) == 0) {
    return absl::InvalidArgumentError("the sequence that failed is not one of this worker's");
  }
  worker_.active_at = absl::Now();
  store_.Settle(sequence, absl::InternalError(absl::StrFormat(
                              "the teacher %s could not run a sequence of %d tokens: %s",
                              Quote(teacher_->name), sequence->length(),
                              Quote(reason.substr(0, kMostReasonBytes)))));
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
