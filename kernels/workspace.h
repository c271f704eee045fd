#ifndef LOSSD_KERNELS_WORKSPACE_H_
#define LOSSD_KERNELS_WORKSPACE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// How a job's rows are cut so that they fit the workspace.
struct Tiling {
  int64_t chunk_rows = 0;  // Scored between two turns of other jobs; one GEMM gives their dx.
  int64_t slice_rows = 0;  // Of a chunk, those whose logits exist at once.
};

// Hands out consecutive parts of the scratch area.
class Scratch {
 public:
  explicit Scratch(std::span<std::byte> memory) : free_(memory) {}

  Matrix Take(DType dtype, int64_t rows, int64_t cols);
  Fp8Operand TakeFp8(int64_t width, int64_t depth);

 private:
  std::byte* TakeBytes(int64_t bytes);

  std::span<std::byte> free_;
};

// All the memory for logits and their gradients, allocated once. It has three areas: the GEMM
// library's, scratch that lives for one step, and the store in which G waits for its weights.
class Workspace {
 public:
  static absl::StatusOr<Workspace> Allocate(Backend& backend, int64_t bytes);

  std::span<std::byte> gemm() const { return gemm_; }
  Scratch scratch() const { return Scratch(scratch_); }
  std::span<std::byte> store() const { return store_; }

  // Depends on its arguments and the workspace's size alone, so that a call's bits do too.
  // RESOURCE_EXHAUSTED if not even one row fits.
  absl::StatusOr<Tiling> Tile(int64_t rows, int64_t max_chunk_rows, int64_t vocab,
                              const HeadSpec& student, const HeadSpec* teacher,
                              Precision precision = Precision::kExact) const;

  // The most rows whose operands for grad_weight fit the scratch area. At least a chunk's.
  int64_t MaxPassRows(const HeadSpec& student, Precision precision = Precision::kExact) const;

 private:
  int64_t RowsInScratch(int64_t row_bytes) const;

  Buffer memory_;
  std::span<std::byte> gemm_;
  std::span<std::byte> scratch_;
  std::span<std::byte> store_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_WORKSPACE_H_
