#ifndef LOSSD_SERVER_SCHEDULING_GRADIENT_STORE_H_
#define LOSSD_SERVER_SCHEDULING_GRADIENT_STORE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <ranges>
#include <span>

#include "lossd/server/scheduling/job.h"

namespace lossd::server {

// Keeps track of which chunks' G lie where in the workspace. Chunks that lie side by side form one
// matrix, so one GEMM can add them all to a head's gradient. A slot may also lie outside it, in
// memory of its job's own.
class GradientStore {
 public:
  struct Slot {
    std::shared_ptr<Job> job;
    int64_t chunk = 0;
    int64_t bytes = 0;
    int64_t filled_at = 0;  // The step that wrote G here; 0 until then.
  };
  using Slots = std::map<std::byte*, Slot>;

  explicit GradientStore(std::span<std::byte> memory) : memory_(memory) {}

  Slots& slots() { return slots_; }
  const Slots& slots() const { return slots_; }

  // That chunk's slot, or end().
  Slots::iterator Find(const Job& job, int64_t chunk);

  std::span<std::byte> LargestGap() const;

  // Of those inside, the slot that is least missed: the last of the unfilled ones, or else the
  // oldest.
  Slots::iterator Victim();

 private:
  auto Inside(auto& slots) const {
    return std::ranges::subrange(slots.lower_bound(memory_.data()),
                                 slots.lower_bound(memory_.data() + memory_.size()));
  }

  std::span<std::byte> memory_;
  Slots slots_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_SCHEDULING_GRADIENT_STORE_H_
