#include "lossd/kernels/engine/workspace.h"

#include <utility>

#include "absl/log/check.h"

namespace lossd::kernels {

std::span<std::byte> Scratch::TakeBytes(int64_t bytes) {
  bytes = RoundUp(bytes, kAlignment);
  CHECK_LE(bytes, size_ - taken_);
  const int64_t offset = std::exchange(taken_, taken_ + bytes);
  if (base_ == nullptr || bytes == 0) return {};
  return {base_ + offset, static_cast<size_t>(bytes)};
}

}  // namespace lossd::kernels
