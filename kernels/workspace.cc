#include "lossd/kernels/workspace.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kMostScratchParts = 6;  // An Fp8Operand counts as two.
constexpr int64_t kSmallestBytes = int64_t{64} << 10;
constexpr int64_t kGemmBytes = int64_t{32} << 20;  // What cuBLAS asks for on Hopper.
// Two rows of logits for 2048 tokens of a 152K vocabulary. Larger GEMMs are no faster.
constexpr int64_t kScratchBytes = int64_t{2560} << 20;
// More rows of hidden states would not stay in the L2 cache while a projection goes over the head.
constexpr int64_t kMostSliceRows = 2048;
constexpr int64_t kTileRows = 256;  // A GEMM pays for whole tiles.

int64_t RoundDown(int64_t a, int64_t multiple) { return a / multiple * multiple; }

// The size of the fewest equal parts of `rows` that are at most `most`, in whole tiles if possible.
int64_t EvenPart(int64_t rows, int64_t most) {
  if (rows <= most) return std::max<int64_t>(rows, 1);
  const int64_t unit = most >= kTileRows ? kTileRows : 1;
  return RoundUp(CeilDiv(rows, CeilDiv(rows, RoundDown(most, unit))), unit);
}

}  // namespace

std::byte* Scratch::TakeBytes(int64_t bytes) {
  bytes = RoundUp(bytes, kAlignment);
  CHECK_LE(bytes, std::ssize(free_));
  return std::exchange(free_, free_.subspan(bytes)).data();
}

Matrix Scratch::Take(DType dtype, int64_t rows, int64_t cols) {
  return {TakeBytes(rows * cols * SizeOf(dtype)), dtype, rows, cols};
}

Fp8Operand Scratch::TakeFp8(int64_t width, int64_t depth) {
  return {TakeBytes(Fp8Operand::Bytes(width, depth))};
}

absl::StatusOr<Workspace> Workspace::Allocate(Backend& backend, int64_t bytes) {
  if (bytes < kSmallestBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the workspace is %d bytes, but must be at least %d", bytes, kSmallestBytes));
  }
  Workspace workspace;
  ABSL_ASSIGN_OR_RETURN(workspace.memory_, backend.Allocate(bytes));
  const std::span<std::byte> all(workspace.memory_.get(), bytes);
  workspace.gemm_ = all.first(RoundDown(std::min(bytes / 32, kGemmBytes), kAlignment));
  workspace.scratch_ = all.subspan(workspace.gemm_.size(),
                                   RoundDown(std::min(bytes / 2, kScratchBytes), kAlignment));
  workspace.store_ = all.subspan(workspace.gemm_.size() + workspace.scratch_.size());
  return workspace;
}

int64_t Workspace::RowsInScratch(int64_t row_bytes) const {
  return (std::ssize(scratch_) - kMostScratchParts * kAlignment) / row_bytes;
}

int64_t Workspace::MaxPassRows(const HeadSpec& student, Precision precision) const {
  const int64_t weighted = (student.hidden + 1) * SizeOf(student.dtype);
  if (precision == Precision::kExact) return RowsInScratch(weighted);
  return RoundDown(RowsInScratch(weighted + student.hidden + PaddedVocab(student.vocab)),
                   kFp8Multiple);
}

absl::StatusOr<Tiling> Workspace::Tile(int64_t rows, int64_t max_chunk_rows, int64_t vocab,
                                       const HeadSpec& student, const HeadSpec* teacher,
                                       Precision precision) const {
  const int64_t stride = PaddedVocab(vocab);
  const auto projection_bytes = [&](const HeadSpec& head) {
    return head.hidden * SizeOf(head.dtype) + stride * 4;
  };
  const int64_t most_in_slice = RowsInScratch(
      projection_bytes(student) + (teacher != nullptr ? projection_bytes(*teacher) : 0));
  const int64_t most_in_chunk = std::min(
      {max_chunk_rows, std::ssize(store_) / GradientRowBytes(precision, stride, student.dtype),
       MaxPassRows(student, precision), RowsInScratch((student.hidden + 1) * 4)});
  if (most_in_slice < 1 || most_in_chunk < 1) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "one row of a head of shape [%d, %d] does not fit the workspace of %d bytes", vocab,
        student.hidden, gemm_.size() + scratch_.size() + store_.size()));
  }
  const int64_t chunk_rows = EvenPart(rows, most_in_chunk);
  return Tiling{.chunk_rows = chunk_rows,
                .slice_rows = EvenPart(chunk_rows, std::min(most_in_slice, kMostSliceRows))};
}

}  // namespace lossd::kernels
