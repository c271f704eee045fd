#ifndef LOSSD_KERNELS_ENGINE_WORKSPACE_H_
#define LOSSD_KERNELS_ENGINE_WORKSPACE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "lossd/kernels/matrix.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {

// What borrowed memory, and each part that is taken from it, is aligned to.
inline constexpr int64_t kAlignment = 256;

// What cuBLAS asks for on Hopper.
inline constexpr int64_t kGemmBytes = 32 << 20;

// Hands out consecutive parts of device memory.
class Scratch {
 public:
  explicit Scratch(std::span<std::byte> memory) : base_(memory.data()), size_(std::ssize(memory)) {}

  // Hands out null pointers without end, to find how much a layout takes.
  Scratch() = default;

  // Empty, with null data, for no bytes.
  std::span<std::byte> TakeBytes(int64_t bytes);

  template <typename T>
  T* TakeArray(int64_t count) {
    return reinterpret_cast<T*>(TakeBytes(count * static_cast<int64_t>(sizeof(T))).data());
  }

  Matrix Take(DType dtype, int64_t rows, int64_t cols) {
    return {TakeBytes(rows * cols * SizeOf(dtype)).data(), dtype, rows, cols};
  }

  Fp8Operand TakeFp8(int64_t width, int64_t depth) {
    return {TakeBytes(Fp8Operand::Bytes(width, depth)).data()};
  }

  int64_t taken() const { return taken_; }

 private:
  std::byte* base_ = nullptr;
  int64_t size_ = INT64_MAX;
  int64_t taken_ = 0;
};

// Memory that lives for one step.
struct Workspace {
  std::span<std::byte> gemm;  // The GEMM library's.
  std::span<std::byte> scratch;
  std::span<std::byte> logits;  // If it is empty, they go in `scratch`.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_WORKSPACE_H_
