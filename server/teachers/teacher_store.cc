#include "lossd/server/teachers/teacher_store.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {
namespace {

absl::Status Dropped(const Teacher& teacher) {
  return absl::NotFoundError(absl::StrFormat("the teacher %s was dropped", Quote(teacher.name)));
}

// What the lessons take of the cache, where equal ones share an entry.
int64_t CacheBytes(const std::vector<Lesson>& lessons) {
  absl::flat_hash_set<StateCache::Key> seen;
  int64_t bytes = 0;
  for (const Lesson& lesson : lessons) {
    if (seen.insert(StateCache::KeyOf(lesson)).second) bytes += StateCache::Bytes(lesson);
  }
  return bytes;
}

}  // namespace

std::vector<TeacherStore::Listing> TeacherStore::List() const {
  const absl::MutexLock lock(mu_);
  std::vector<const Entry*> entries;
  for (const Entry& entry : std::views::values(entries_)) entries.push_back(&entry);
  std::ranges::sort(entries, {}, [](const Entry* entry) {
    return std::pair(std::string_view(entry->teacher->name), entry->rank());
  });
  std::vector<Listing> listings;
  listings.reserve(entries.size());
  for (const Entry* entry : entries) {
    listings.push_back({entry->teacher, entry->queue.CountPulling(), entry->queue.queued_tokens()});
  }
  return listings;
}

absl::StatusOr<TeacherPtr> TeacherStore::Find(const std::string& owner, const std::string& name,
                                              const std::optional<std::string>& version) {
  const absl::MutexLock lock(mu_);
  const Entry* best = nullptr;
  bool named = false;
  for (const Entry& entry : std::views::values(entries_)) {
    if (entry.teacher->owner != owner || entry.teacher->name != name) continue;
    named = true;
    if (version && entry.teacher->version != *version) continue;
    if (best == nullptr || entry.rank() < best->rank()) best = &entry;
  }
  if (best != nullptr) return best->teacher;
  if (named) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the server has other versions of the teacher %s, but not this one", Quote(name)));
  }
  return absl::NotFoundError(absl::StrFormat(
      "there is no teacher %s; start a worker for it with `lossd teacher`", Quote(name)));
}

absl::StatusOr<TeacherStore::Entry*> TeacherStore::Register(Teacher teacher) {
  int owned = 0;
  for (Entry& entry : std::views::values(entries_)) {
    const Teacher& known = *entry.teacher;
    if (known.owner != teacher.owner) continue;
    ++owned;
    if (known.name != teacher.name || known.version != teacher.version) continue;
    if (known.Matches(teacher)) return &entry;
    return absl::InvalidArgumentError(absl::StrFormat(
        "that version of the teacher %s exists with another head, tokenizer or limits",
        Quote(teacher.name)));
  }
  if (owned >= kMaxTeachers) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("there are %d teachers, which is the limit; drop some", kMaxTeachers));
  }
  const auto added = std::make_shared<const Teacher>(std::move(teacher));
  const absl::Time now = absl::Now();
  return &(entries_[added.get()] = {.teacher = added, .added_at = now, .used_at = now});
}

TeacherStore::Entry* TeacherStore::EntryOf(const Teacher& teacher) {
  const auto found = entries_.find(&teacher);
  return found == entries_.end() ? nullptr : &found->second;
}

SequencePtr TeacherStore::FindOrAdd(Lesson lesson) {
  if (SequencePtr found = cache_.Find(lesson)) return found;
  if (StateCache::Bytes(lesson) > budget_.limit_bytes()) return nullptr;
  while (!cache_.HasRoom(lesson)) {
    const SequencePtr victim = cache_.Victim();
    if (victim == nullptr) return nullptr;
    Settle(victim, BusyError("the teacher cache is full"));
  }
  return cache_.Add(std::move(lesson));
}

std::vector<SequencePtr> TeacherStore::Ask(std::vector<Lesson> lessons, Sequence::Stage stage) {
  // Those that are there are held first, so that room for the others is not made of them.
  std::vector<SequencePtr> sequences(lessons.size());
  std::ranges::transform(lessons, sequences.begin(),
                         [&](const Lesson& lesson) { return cache_.Find(lesson); });
  for (size_t i = 0; i < lessons.size(); ++i) {
    Entry* entry = EntryOf(*lessons[i].teacher);
    if (entry != nullptr && sequences[i] == nullptr)
      sequences[i] = FindOrAdd(std::move(lessons[i]));
    if (entry == nullptr || sequences[i] == nullptr) {
      sequences.resize(i);
      break;
    }
    entry->used_at = absl::Now();
    Sequence& sequence = *sequences[i];
    ++(sequence.stage == Sequence::Stage::kNew ? counts_.misses : counts_.hits);
    if (sequence.stage < stage) entry->queue.Add(sequence, stage);
  }
  for (Entry& entry : std::views::values(entries_)) entry.queue.Dispatch(cache_);
  return sequences;
}

absl::StatusOr<TeacherStore::Ticket> TeacherStore::Await(std::vector<Lesson> lessons,
                                                         std::function<void(absl::Status)> done) {
  ABSL_RETURN_IF_ERROR(budget_.CheckLimit(CacheBytes(lessons), "the call's teacher states"));
  const absl::MutexLock lock(mu_);
  for (const Lesson& lesson : lessons) {
    if (EntryOf(*lesson.teacher) == nullptr) return Dropped(*lesson.teacher);
  }
  const size_t wanted = lessons.size();
  Ticket ticket = {Ask(std::move(lessons), Sequence::Stage::kAwaited), std::make_shared<Waiter>()};
  if (ticket.sequences.size() < wanted) {
    return BusyError("the states that other calls are using fill --teacher_cache");
  }
  for (const SequencePtr& sequence : ticket.sequences) {
    std::vector<std::weak_ptr<Waiter>>& waiters = sequence->waiters;
    const bool counted = !waiters.empty() && waiters.back().lock() == ticket.waiter;
    if (sequence->stage == Sequence::Stage::kReady || counted) continue;
    std::erase_if(waiters, [](const auto& waiter) { return waiter.expired(); });
    waiters.push_back(ticket.waiter);
    ++ticket.waiter->missing;
  }
  if (ticket.waiter->missing == 0) {
    done(absl::OkStatus());
  } else {
    ticket.waiter->done = std::move(done);
  }
  return ticket;
}

void TeacherStore::Prefetch(std::vector<Lesson> lessons) {
  const absl::MutexLock lock(mu_);
  Ask(std::move(lessons), Sequence::Stage::kPrefetched);
}

void TeacherStore::Settle(const SequencePtr& sequence, const absl::Status& status) {
  if (status.ok()) {
    sequence->stage = Sequence::Stage::kReady;
    counts_.tokens += sequence->length();
  } else {
    if (Entry* entry = EntryOf(*sequence->lesson.teacher)) entry->queue.Remove(*sequence);
    cache_.Remove(sequence);
  }
  for (const std::weak_ptr<Waiter>& weak : std::exchange(sequence->waiters, {})) {
    const std::shared_ptr<Waiter> waiter = weak.lock();
    if (waiter && waiter->done && (--waiter->missing == 0 || !status.ok())) {
      std::exchange(waiter->done, nullptr)(status);
    }
  }
}

void TeacherStore::Erase(const Teacher& teacher) {
  const absl::Status dropped = Dropped(teacher);
  for (const SequencePtr& sequence : cache_.AllOf(teacher)) Settle(sequence, dropped);
  for (WorkQueue::Worker* worker : EntryOf(teacher)->queue.workers()) {
    worker->status = dropped;
    worker->wake();
  }
  entries_.erase(&teacher);
}

int TeacherStore::Drop(const std::string& owner, const std::string& name) {
  const absl::MutexLock lock(mu_);
  int dropped = 0;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const TeacherPtr teacher = next++->second.teacher;
    if (teacher->owner != owner || teacher->name != name) continue;
    Erase(*teacher);
    ++dropped;
  }
  return dropped;
}

void TeacherStore::Expire(absl::Time unused, absl::Time deserted) {
  const absl::MutexLock lock(mu_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = next++->second;
    if (!entry.queue.workers().empty()) continue;
    const TeacherPtr teacher = entry.teacher;
    while (entry.deserted_at < deserted && entry.queue.front() != nullptr) {
      Settle(cache_.Find(entry.queue.front()->lesson),
             absl::DeadlineExceededError(absl::StrFormat(
                 "the teacher %s has no worker, and a sequence is not in its cache; start one with "
                 "`lossd teacher`",
                 Quote(teacher->name))));
    }
    if (entry.used_at < unused && entry.queue.front() == nullptr) Erase(*teacher);
  }
}

TeacherStore::Counts TeacherStore::counts() const {
  const absl::MutexLock lock(mu_);
  return counts_;
}

int64_t TeacherStore::CountSessions() const {
  const absl::MutexLock lock(mu_);
  return sessions_;
}

}  // namespace lossd::server
