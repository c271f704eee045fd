#include "lossd/server/scheduling/gradient_store.h"

#include <algorithm>

namespace lossd::server {

GradientStore::Slots::iterator GradientStore::Find(const Job& job, int64_t chunk) {
  return std::ranges::find_if(slots_, [&](const auto& entry) {
    return entry.second.job.get() == &job && entry.second.chunk == chunk;
  });
}

std::span<std::byte> GradientStore::LargestGap() const {
  std::span<std::byte> largest;
  std::byte* begin = memory_.data();
  const auto consider = [&](std::byte* end) {
    if (end - begin > std::ssize(largest)) largest = {begin, end};
  };
  for (const auto& [data, slot] : Inside(slots_)) {
    consider(data);
    begin = data + slot.bytes;
  }
  consider(memory_.data() + memory_.size());
  return largest;
}

GradientStore::Slots::iterator GradientStore::Victim() {
  const auto inside = Inside(slots_);
  auto victim = inside.begin();
  for (auto entry = inside.begin(); entry != inside.end(); ++entry) {
    if (entry->second.filled_at <= victim->second.filled_at) victim = entry;
  }
  return victim;
}

}  // namespace lossd::server
