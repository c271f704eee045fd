#include "lossd/server/scheduling/workspace.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace lossd::server {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kSmallestBytes = int64_t{64} << 10;
// Two rows of logits for 1024 tokens of a 152K vocabulary. Past twice that, GEMMs are no faster.
constexpr int64_t kScratchBytes = 1280 * kMiB;

int64_t Aligned(int64_t bytes) { return bytes / kernels::kAlignment * kernels::kAlignment; }

// The most rows for which bytes(rows), which never falls, fits in `memory`.
int64_t MostRows(std::span<std::byte> memory, auto bytes) {
  const auto rows = std::views::iota(int64_t{1}, 2 * kernels::kMaxRows + 1);
  const auto fits = [&](int64_t count) { return bytes(count) <= std::ssize(memory); };
  return std::ranges::partition_point(rows, fits) - rows.begin();
}

}  // namespace

absl::StatusOr<Workspace> Workspace::Allocate(kernels::Backend& backend, int64_t bytes) {
  if (bytes < kSmallestBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the workspace is %d bytes, but must be at least %d", bytes, kSmallestBytes));
  }
  Workspace workspace;
  ABSL_ASSIGN_OR_RETURN(workspace.memory_, backend.Allocate(bytes));
  kernels::Scratch all(std::span(workspace.memory_.get(), bytes));
  const int64_t scratch = std::clamp(bytes / 16 * 5, kScratchBytes, 2 * kScratchBytes);
  workspace.steps_ = {.gemm = all.TakeBytes(Aligned(std::min(bytes / 32, kernels::kGemmBytes))),
                      .scratch = all.TakeBytes(Aligned(std::min(bytes / 2, scratch)))};
  workspace.store_ = all.TakeBytes(Aligned(bytes - all.taken()));
  return workspace;
}

int64_t Workspace::MaxPassRows(const kernels::Shapes& shapes) const {
  return MostRows(steps_.scratch, [&](int64_t rows) { return shapes.PassBytes(rows); });
}

absl::StatusOr<kernels::Tiling> Workspace::Tile(const kernels::Shapes& shapes,
                                                int64_t max_chunk_rows) const {
  const int64_t most_in_slice = MostRows(steps_.scratch, [&](int64_t rows) {
    return shapes.ProjectBytes(rows) + shapes.LogitBytes(rows);
  });
  const int64_t most_in_chunk =
      std::min({std::max(max_chunk_rows, shapes.span_rows),
                std::ssize(store_) / shapes.gradient_row_bytes(), MaxPassRows(shapes),
                MostRows(steps_.scratch, [&](int64_t rows) { return shapes.ProductBytes(rows); })});
  if (std::min(most_in_slice, most_in_chunk) >= shapes.span_rows) {
    return kernels::Tiling::Of(shapes.rows, most_in_chunk, most_in_slice)
        .WithRoomFor(shapes.span_rows);
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("one %s of a head of shape [%d, %d] does not fit the workspace of %d bytes",
                      shapes.span_rows > 1 ? "span" : "row", shapes.vocab, shapes.head.hidden,
                      steps_.gemm.size() + steps_.scratch.size() + store_.size()));
}

}  // namespace lossd::server
