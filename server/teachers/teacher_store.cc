#include "lossd/server/teachers/teacher_store.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"

namespace lossd::server {
namespace {

absl::Status Dropped(const std::string& name) {
  return absl::NotFoundError(absl::StrFormat("the teacher %s was dropped", Quote(name)));
}

// What the queries take of the cache, where equal ones share an entry. Stored ones take nothing
// more.
int64_t CacheBytes(const std::vector<TeacherQuery>& queries) {
  absl::flat_hash_set<StateCache::Key> seen;
  int64_t bytes = 0;
  for (const TeacherQuery& query : queries) {
    if (query.teacher->stored) continue;
    if (seen.insert(StateCache::KeyOf(query)).second) bytes += StateCache::Bytes(query);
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
    listings.push_back({entry->teacher, entry->queue.CountPulling(), entry->queue.queued_tokens(),
                        entry->incarnation});
  }
  return listings;
}

std::vector<DroppedTeachers::Version> TeacherStore::ListDropped() const {
  const absl::MutexLock lock(mu_);
  return dropped_.all();
}

absl::StatusOr<TeacherPtr> TeacherStore::Find(const std::string& owner, const std::string& name,
                                              const std::optional<std::string>& version) {
  const absl::MutexLock lock(mu_);
  Entry* best = nullptr;
  bool named = false;
  for (Entry& entry : std::views::values(entries_)) {
    if (entry.teacher->owner != owner || entry.teacher->name != name) continue;
    named = true;
    if (version && entry.teacher->version != *version) continue;
    if (best == nullptr || entry.rank() < best->rank()) best = &entry;
  }
  if (best != nullptr) {
    best->left = false;
    return best->teacher;
  }
  for (const DroppedTeachers::Version& each : dropped_.all()) {
    if (each.owner != owner || each.name != name) continue;
    if (version.value_or(each.version) == each.version) return Dropped(name);
  }
  if (named) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the server has other versions of the teacher %s, but not this one", Quote(name)));
  }
  return absl::NotFoundError(absl::StrFormat(
      "there is no teacher %s; start a worker for it with `lossd teacher`", Quote(name)));
}

TeacherStore::Entry* TeacherStore::FindVersion(const Teacher& teacher) {
  for (Entry& entry : std::views::values(entries_)) {
    if (entry.teacher->IsSameVersion(teacher)) return &entry;
  }
  return nullptr;
}

absl::StatusOr<TeacherStore::Entry*> TeacherStore::CheckRegister(const Teacher& teacher) {
  if (Entry* const known = FindVersion(teacher)) {
    ABSL_RETURN_IF_ERROR(known->teacher->CheckMatches(teacher));
    return known;
  }
  const auto owner = [](const auto& item) { return std::string_view(item.first->owner); };
  if (std::ranges::count(entries_, teacher.owner, owner) < kMaxTeachers) return nullptr;
  return absl::ResourceExhaustedError(
      absl::StrFormat("there are %d teachers, which is the limit; drop some", kMaxTeachers));
}

absl::StatusOr<TeacherStore::Entry*> TeacherStore::Register(const TeacherPtr& teacher) {
  ABSL_ASSIGN_OR_RETURN(Entry* const known, CheckRegister(*teacher));
  if (known != nullptr) return known;
  dropped_.Remove({teacher->owner, teacher->name, teacher->version});
  const absl::Time now = absl::Now();
  Entry& entry = entries_[teacher.get()];
  entry.teacher = teacher;
  entry.incarnation = absl::BitGen()();
  entry.added_at = entry.used_at = now;
  return &entry;
}

TeacherStore::Entry* TeacherStore::EntryOf(const Teacher& teacher) {
  const auto found = entries_.find(&teacher);
  return found == entries_.end() ? nullptr : &found->second;
}

SequencePtr TeacherStore::Allocate(TeacherQuery query, const std::string& tenant,
                                   int64_t call_bytes) {
  const int64_t bytes = StateCache::Bytes(query);
  if (bytes > budget_.limit_bytes()) return nullptr;
  while (bytes > budget_.free_bytes()) {
    const SequencePtr victim = cache_.Victim(tenant, bytes, call_bytes);
    if (victim == nullptr) return nullptr;
    Settle(victim, BusyError("the teacher cache is full"));
  }
  return cache_.Allocate(std::move(query), tenant);
}

SequencePtr TeacherStore::Use(const TeacherQuery& query, const std::string& tenant) {
  if (SequencePtr cached = cache_.Find(query)) {
    cache_.Use(*cached, tenant);
    return cached;
  }
  const Entry* const entry = EntryOf(*query.teacher);
  if (entry == nullptr) return nullptr;
  const auto stored = entry->stored.find(absl::MakeConstSpan(query.tokens));
  return stored == entry->stored.end() ? nullptr : stored->second;
}

SequencePtr TeacherStore::FindOrAdd(TeacherQuery query, const std::string& tenant,
                                    int64_t call_bytes) {
  if (SequencePtr found = cache_.Find(query)) return found;
  SequencePtr added = Allocate(std::move(query), tenant, call_bytes);
  if (added != nullptr) cache_.Add(added);
  return added;
}

void TeacherStore::PreferWhole(std::vector<TeacherQuery>& queries) const {
  for (TeacherQuery& query : queries) {
    if (cache_.HasOnlyWhole(query)) query.scored = {};
  }
}

std::vector<SequencePtr> TeacherStore::Ask(const std::string& tenant,
                                           std::vector<TeacherQuery> queries, Sequence::Stage stage,
                                           int64_t call_bytes) {
  // Those that are there are held first, so that room for the others is not made of them.
  std::vector<SequencePtr> sequences(queries.size());
  std::ranges::transform(queries, sequences.begin(),
                         [&](const TeacherQuery& query) { return Use(query, tenant); });
  for (size_t i = 0; i < queries.size(); ++i) {
    Entry* entry = EntryOf(*queries[i].teacher);
    if (entry != nullptr && sequences[i] == nullptr) {
      if (entry->teacher->stored) continue;  // Only a prefetch gets here, and may pass it over.
      sequences[i] = FindOrAdd(std::move(queries[i]), tenant, call_bytes);
    }
    if (entry == nullptr || sequences[i] == nullptr) {
      sequences.resize(i);
      break;
    }
    entry->used_at = absl::Now();
    Sequence& sequence = *sequences[i];
    ++(sequence.stage == Sequence::Stage::kNew ? counts_.misses : counts_.hits);
    entry->queue.Ask(sequence, stage, tenant);
  }
  for (Entry& entry : std::views::values(entries_)) entry.queue.Dispatch(cache_);
  return sequences;
}

int64_t TeacherStore::StoredBytes() const {
  int64_t bytes = 0;
  for (const Entry& entry : std::views::values(entries_)) bytes += entry.stored_bytes;
  return bytes;
}

absl::Status TeacherStore::CheckAnswerable(const std::vector<TeacherQuery>& queries,
                                           int64_t bytes) {
  for (const TeacherQuery& query : queries) {
    const Teacher& teacher = *query.teacher;
    const Entry* const entry = EntryOf(teacher);
    if (entry == nullptr) return Dropped(teacher.name);
    if (!teacher.stored || entry->stored.contains(absl::MakeConstSpan(query.tokens))) continue;
    return absl::DeadlineExceededError(absl::StrFormat(
        "the teacher %s has no worker, and a sequence of %d tokens is not among its stored states",
        Quote(teacher.name), query.tokens.size()));
  }
  ABSL_RETURN_IF_ERROR(budget_.CheckLimit(bytes, "the call's teacher states"));
  const int64_t stored = StoredBytes();
  if (bytes <= budget_.limit_bytes() - stored) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the call's teacher states need %d bytes, but stored states take %d of the %d that "
      "--teacher_cache allows",
      bytes, stored, budget_.limit_bytes()));
}

absl::StatusOr<TeacherStore::Ticket> TeacherStore::Await(const std::string& tenant,
                                                         std::vector<TeacherQuery> queries,
                                                         std::function<void(absl::Status)> done) {
  const absl::MutexLock lock(mu_);
  PreferWhole(queries);
  const int64_t bytes = CacheBytes(queries);
  ABSL_RETURN_IF_ERROR(CheckAnswerable(queries, bytes));
  if (bytes > 0 && !in_use_.Allows(tenant, bytes, budget_.limit_bytes() - StoredBytes())) {
    return BusyError("the tenant's other calls are using its share of --teacher_cache");
  }
  const size_t wanted = queries.size();
  Ticket ticket = {Ask(tenant, std::move(queries), Sequence::Stage::kAwaited, bytes),
                   std::make_shared<Waiter>()};
  if (ticket.sequences.size() < wanted) {
    return BusyError("the states that other calls are using fill --teacher_cache");
  }
  if (bytes > 0) ticket.in_use = in_use_.Take(tenant, bytes);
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

void TeacherStore::Prefetch(const std::string& tenant, std::vector<TeacherQuery> queries) {
  const absl::MutexLock lock(mu_);
  PreferWhole(queries);
  Ask(tenant, std::move(queries), Sequence::Stage::kPrefetched, 0);
}

void TeacherStore::Settle(const SequencePtr& sequence, const absl::Status& status) {
  if (status.ok()) {
    sequence->stage = Sequence::Stage::kReady;
    counts_.tokens += sequence->query.rows();
  } else {
    if (Entry* entry = EntryOf(*sequence->query.teacher)) entry->queue.Remove(*sequence);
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
  const absl::Status dropped = Dropped(teacher.name);
  for (const SequencePtr& sequence : cache_.AllOf(teacher)) Settle(sequence, dropped);
  for (WorkQueue::Worker* worker : EntryOf(teacher)->queue.workers()) {
    worker->status = dropped;
    worker->wake();
  }
  entries_.erase(&teacher);
}

int TeacherStore::Drop(const std::string& owner, const std::string& name,
                       const std::optional<std::string>& version) {
  const absl::MutexLock lock(mu_);
  int dropped = 0;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const TeacherPtr teacher = next++->second.teacher;
    if (teacher->owner != owner || teacher->name != name) continue;
    if (version && teacher->version != *version) continue;
    Erase(*teacher);
    dropped_.Add({owner, name, teacher->version});
    ++dropped;
  }
  return dropped;
}

void TeacherStore::MarkReleased(const std::string& owner, const std::string& name,
                                const std::string& version) {
  const absl::MutexLock lock(mu_);
  if (Entry* const entry = FindVersion({owner, name, version})) entry->left = true;
}

bool TeacherStore::DropAbandoned(const std::string& owner,
                                 absl::FunctionRef<bool(const Teacher&)> is_held) {
  const absl::MutexLock lock(mu_);
  const Entry* oldest = nullptr;
  for (const Entry& entry : std::views::values(entries_)) {
    const Teacher& teacher = *entry.teacher;
    if (teacher.owner != owner || teacher.stored || !entry.left || is_held(teacher)) continue;
    if (!entry.queue.workers().empty() || entry.queue.front() != nullptr) continue;
    if (oldest == nullptr || entry.used_at < oldest->used_at) oldest = &entry;
  }
  if (oldest != nullptr) Erase(*oldest->teacher);
  return oldest != nullptr;
}

void TeacherStore::Expire(absl::Time unused, absl::Time deserted) {
  const absl::MutexLock lock(mu_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = next++->second;
    if (entry.teacher->stored || !entry.queue.workers().empty()) continue;
    const TeacherPtr teacher = entry.teacher;
    while (entry.deserted_at < deserted && entry.queue.front() != nullptr) {
      Settle(cache_.Find(entry.queue.front()->query),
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
