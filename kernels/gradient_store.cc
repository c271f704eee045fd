#include "lossd/kernels/gradient_store.h"

#include <algorithm>

namespace lossd::kernels {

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
  for (const auto& [data, slot] : slots_) {
    consider(data);
    begin = data + slot.bytes;
  }
  consider(memory_.data() + memory_.size());
  return largest;
}

GradientStore::Slots::iterator GradientStore::Victim() {
  auto victim = slots_.begin();
  for (auto entry = slots_.begin(); entry != slots_.end(); ++entry) {
    if (entry->second.filled_at <= victim->second.filled_at) victim = entry;
  }
  return victim;
}

}  // namespace lossd::kernels
