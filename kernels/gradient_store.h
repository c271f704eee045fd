#ifndef LOSSD_KERNELS_GRADIENT_STORE_H_
#define LOSSD_KERNELS_GRADIENT_STORE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "lossd/kernels/job.h"

namespace lossd::kernels {

// Keeps track of which chunks' G lie where in the workspace. Chunks that lie side by side form one
// matrix, so one GEMM can add them all to a head's gradient.
class GradientStore {
 public:
  struct Slot {
    std::shared_ptr<Job> job;
    int64_t chunk = 0;
    int64_t bytes = 0;
    int64_t filled_at = 0;  // The engine's step that wrote G here; 0 until then.
  };
  using Slots = std::map<std::byte*, Slot>;

  explicit GradientStore(std::span<std::byte> memory) : memory_(memory) {}

  Slots& slots() { return slots_; }
  const Slots& slots() const { return slots_; }

  // That chunk's slot, or end().
  Slots::iterator Find(const Job& job, int64_t chunk);

  std::span<std::byte> LargestGap() const;

  // The slot that is least missed: the last of the unfilled ones, or else the oldest.
  Slots::iterator Victim();

 private:
  std::span<std::byte> memory_;
  Slots slots_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_GRADIENT_STORE_H_
