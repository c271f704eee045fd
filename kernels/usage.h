#ifndef LOSSD_KERNELS_USAGE_H_
#define LOSSD_KERNELS_USAGE_H_

#include <atomic>
#include <cstdint>

namespace lossd::kernels {

// Counts a back end's allocated bytes, and their peak. Thread-safe.
class Usage {
 public:
  void Add(int64_t bytes) {
    const int64_t now = now_ += bytes;
    int64_t peak = peak_;
    while (now > peak && !peak_.compare_exchange_weak(peak, now)) {
    }
  }

  int64_t peak() const { return peak_; }

 private:
  std::atomic<int64_t> now_ = 0;
  std::atomic<int64_t> peak_ = 0;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_USAGE_H_
