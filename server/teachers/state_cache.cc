#include "lossd/server/teachers/state_cache.h"

#include <algorithm>

namespace lossd::server {
namespace {

constexpr int64_t kBytesPerEntry = 512;

}  // namespace

std::string_view Sequence::StatesOf(int64_t token, int64_t count) const {
  const int64_t row_bytes = query.teacher->row_bytes();
  return {states.get() + query.scored.RowOf(token).value() * row_bytes,
          static_cast<size_t>(count * row_bytes)};
}

int64_t StateCache::Bytes(const TeacherQuery& query) {
  return kBytesPerEntry + query.length() * 4 + query.scored.host_bytes() + query.state_bytes();
}

bool StateCache::HasOnlyWhole(const TeacherQuery& query) const {
  return !query.scored.is_whole() && !entries_.contains(KeyOf(query)) &&
         entries_.contains(Key(query.teacher.get(), query.tokens, {}));
}

SequencePtr StateCache::Find(const TeacherQuery& query) const {
  const auto found = entries_.find(KeyOf(query));
  return found == entries_.end() ? nullptr : found->second;
}

void StateCache::Link(Sequence& sequence) {
  Account& account = accounts_[sequence.payer];
  sequence.in_cache = account.by_use.insert(account.by_use.end(), &sequence);
  account.bytes += Bytes(sequence.query);
}

void StateCache::Unlink(Sequence& sequence) {
  Account& account = accounts_.at(sequence.payer);
  account.by_use.erase(sequence.in_cache);
  account.bytes -= Bytes(sequence.query);
}

void StateCache::Use(Sequence& sequence, const std::string& tenant) {
  Unlink(sequence);
  if (shares_.Held(tenant) < shares_.Held(sequence.payer)) {
    sequence.payer = tenant;
    sequence.part = shares_.Take(tenant, Bytes(sequence.query));
  }
  Link(sequence);
}

SequencePtr StateCache::Allocate(TeacherQuery query, const std::string& tenant) {
  const int64_t bytes = Bytes(query);
  absl::StatusOr<Reservation> reservation = budget_.Reserve(bytes, "a sequence");
  if (!reservation.ok()) return nullptr;
  auto sequence = std::make_shared<Sequence>(*std::move(reservation), std::move(query));
  sequence->payer = tenant;
  sequence->part = shares_.Take(tenant, bytes);
  return sequence;
}

void StateCache::Add(const SequencePtr& sequence) {
  Link(*sequence);
  entries_.emplace(KeyOf(sequence->query), sequence);
}

SequencePtr StateCache::OldestUnused(Sequence::List& by_use) {
  for (size_t tries = by_use.size(); tries > 0; --tries) {
    const SequencePtr& oldest = entries_.at(KeyOf(by_use.front()->query));
    if (oldest.use_count() == 1) return oldest;
    by_use.splice(by_use.end(), by_use, by_use.begin());  // It is in use right now.
  }
  return nullptr;
}

SequencePtr StateCache::Victim(const std::string& tenant, int64_t bytes, int64_t call_bytes) {
  const Account& own = accounts_[tenant];
  std::vector<std::pair<int64_t, Account*>> most_first;
  for (auto& [name, account] : accounts_) {
    most_first.emplace_back(shares_.Held(name) + (name == tenant ? bytes : 0), &account);
  }
  std::ranges::stable_sort(most_first, std::greater(), [](const auto& each) { return each.first; });
  for (const auto& [held, account] : most_first) {
    if (SequencePtr victim = OldestUnused(account->by_use)) return victim;
    if (account == &own && own.bytes + bytes > call_bytes) break;
  }
  return nullptr;
}

void StateCache::Remove(const SequencePtr& sequence) {
  const auto found = entries_.find(KeyOf(sequence->query));
  if (found == entries_.end() || found->second != sequence) return;
  Unlink(*sequence);
  entries_.erase(found);
}

std::vector<SequencePtr> StateCache::AllOf(const Teacher& teacher) const {
  std::vector<SequencePtr> all;
  for (const auto& [key, sequence] : entries_) {
    if (std::get<0>(key) == &teacher) all.push_back(sequence);
  }
  return all;
}

}  // namespace lossd::server
