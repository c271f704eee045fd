#include "lossd/server/teachers/state_cache.h"

namespace lossd::server {
namespace {

constexpr int64_t kBytesPerEntry = 512;

}  // namespace

int64_t StateCache::Bytes(const Lesson& lesson) {
  return kBytesPerEntry + std::ssize(lesson.tokens) * (lesson.teacher->row_bytes() + 4);
}

SequencePtr StateCache::Find(const Lesson& lesson) {
  const auto found = entries_.find(KeyOf(lesson));
  if (found == entries_.end()) return nullptr;
  by_use_.splice(by_use_.end(), by_use_, found->second->in_cache);
  return found->second;
}

bool StateCache::HasRoom(const Lesson& lesson) const {
  return Bytes(lesson) <= budget_.limit_bytes() - budget_.reserved_bytes();
}

SequencePtr StateCache::Add(Lesson lesson) {
  absl::StatusOr<Reservation> reservation = budget_.Reserve(Bytes(lesson), "a sequence");
  if (!reservation.ok()) return nullptr;
  auto sequence = std::make_shared<Sequence>(*std::move(reservation), std::move(lesson));
  sequence->in_cache = by_use_.insert(by_use_.end(), sequence.get());
  entries_.emplace(KeyOf(sequence->lesson), sequence);
  return sequence;
}

SequencePtr StateCache::Victim() {
  for (size_t tries = by_use_.size(); tries > 0; --tries) {
    const SequencePtr& oldest = entries_.at(KeyOf(by_use_.front()->lesson));
    if (oldest.use_count() == 1) return oldest;
    by_use_.splice(by_use_.end(), by_use_, by_use_.begin());  // It is in use right now.
  }
  return nullptr;
}

void StateCache::Remove(const SequencePtr& sequence) {
  const auto found = entries_.find(KeyOf(sequence->lesson));
  if (found == entries_.end() || found->second != sequence) return;
  by_use_.erase(sequence->in_cache);
  entries_.erase(found);
}

std::vector<SequencePtr> StateCache::AllOf(const Teacher& teacher) const {
  std::vector<SequencePtr> all;
  for (const auto& [key, sequence] : entries_) {
    if (key.first == &teacher) all.push_back(sequence);
  }
  return all;
}

}  // namespace lossd::server
