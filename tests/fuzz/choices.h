#ifndef LOSSD_TESTS_FUZZ_CHOICES_H_
#define LOSSD_TESTS_FUZZ_CHOICES_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace lossd::fuzz {

// The fuzzer's input, read as one decision for each byte. After its end each is 0, or false.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool done() const { return next_ == bytes_.size(); }

  int Below(size_t count) { return done() ? 0 : static_cast<int>(bytes_[next_++] % count); }
  bool OneIn(int count) { return Below(count) == count - 1; }

  template <typename T>
  T Of(std::initializer_list<T> values) {
    return values.begin()[Below(values.size())];
  }

 private:
  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

}  // namespace lossd::fuzz

#endif  // LOSSD_TESTS_FUZZ_CHOICES_H_
