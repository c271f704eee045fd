// Where a schedule puts things. schedule.cc chooses the schedule.

#include <algorithm>

#include "lossd/kernels/engine/schedule.h"

namespace lossd::kernels {
namespace {

// A projection's result is so wide that cuBLAS has no reason to split its depth.
constexpr int64_t kProjectionGemmBytes = int64_t{1} << 20;

}  // namespace

bool Schedule::WritesInputEarly(const Shapes& shapes) const {
  // In fp16 it would underflow before its loss scale comes.
  return shapes.wanted.upstream == Arrival::kKnown ||
         (borrows && shapes.wanted.grad_input != DType::kFloat16);
}

bool Schedule::AddsDirectly(const Shapes& shapes) const {
  return route == HeadRoute::kEarly && shapes.wanted.upstream == Arrival::kKnown &&
         shapes.wanted.grad_weight.value_or(DType::kFloat32) == DType::kFloat32;
}

bool Schedule::ProjectsRowsAgain(const Shapes& shapes) const {
  if (route == HeadRoute::kKeep) return false;
  return (shapes.wanted.grad_input && !early_input) ||
         (shapes.wanted.head() && route == HeadRoute::kAgainByRows);
}

int64_t Schedule::PassRows(const Shapes& shapes) const {
  if (route == HeadRoute::kAgainByColumns) return tile_rows;
  // An fp8 pass takes a transposed copy of its G.
  return route == HeadRoute::kKeep && !shapes.is_fast() ? shapes.rows : tiling.chunk_rows;
}

Schedule::Saved Schedule::LayOutSaved(const Shapes& shapes, Scratch& memory) const {
  const Wanted& wanted = shapes.wanted;
  const int64_t hidden = shapes.head.hidden;
  Saved saved = {};
  if (route == HeadRoute::kKeep) {
    saved.grad = memory.TakeBytes(shapes.rows * shapes.gradient_row_bytes()).data();
  }
  if (early_input && !shapes.knows_weights()) {
    saved.product = memory.TakeArray<float>(shapes.rows * hidden);
  } else if (early_input && !WritesInputEarly(shapes)) {
    const bool narrow_range = wanted.grad_input == DType::kFloat16;
    saved.grad_input =
        memory.Take(narrow_range ? DType::kFloat32 : *wanted.grad_input, shapes.input_rows, hidden);
  }
  if (route == HeadRoute::kEarly && !AddsDirectly(shapes)) {
    if (wanted.grad_weight) {
      saved.sum.weight =
          memory.Take(DType::kFloat32, shapes.head.vocab, shapes.head.trained_columns());
    }
    if (wanted.grad_bias) saved.sum.bias = memory.Take(DType::kFloat32, shapes.head.vocab, 1);
  }
  if (route == HeadRoute::kAgainByColumns) saved.tapes = memory.TakeArray<RowTape>(shapes.rows);
  if (borrows) {
    saved.kept = {nullptr, shapes.head.dtype, shapes.rows, saved_columns};
    saved.tiles = memory.TakeBytes(std::max(saved.kept.bytes(), TileBytes(shapes)));
    saved.kept.data = saved.tiles.data();
  }
  return saved;
}

Schedule::Borrowed Schedule::LayOutBorrowed(const Shapes& shapes, const Matrix& grad_weight) const {
  if (!borrows) return {};
  auto* const start = static_cast<std::byte*>(grad_weight.data);
  const auto before = [&](const std::byte* end, int64_t bytes) {
    return start + (end - start - bytes) / kAlignment * kAlignment;
  };
  const int64_t bytes = shapes.PassBytes(shapes.rows);
  Borrowed parts = {{nullptr, shapes.head.dtype, shapes.rows, borrowed_columns},
                    {before(start + grad_weight.bytes(), bytes), static_cast<size_t>(bytes)}};
  parts.kept.data = before(parts.weighted.data(), parts.kept.bytes());
  return parts;
}

Schedule::Working Schedule::LayOutForward(const Shapes& shapes, Scratch& memory,
                                          std::span<std::byte> spare) const {
  const auto [chunk, slice] = tiling;
  const bool only_projects = !early_input && route != HeadRoute::kEarly;
  const int64_t for_gemm = only_projects ? std::min(gemm_bytes, kProjectionGemmBytes) : gemm_bytes;
  Working working = {.steps = {.gemm = memory.TakeBytes(for_gemm)}};
  if (route != HeadRoute::kKeep && (early_input || route != HeadRoute::kAgainByRows)) {
    working.grad = memory.TakeBytes(chunk * shapes.gradient_row_bytes()).data();
  }
  if (early_input) working.fp8_head = {memory.TakeBytes(shapes.Fp8HeadBytes()).data()};
  if (rough) working.rough = memory.TakeBytes(shapes.rough_bytes).data();
  const bool spared = std::ssize(spare) >= shapes.LogitBytes(slice) && !AddsDirectly(shapes);
  if (spared) working.steps.logits = spare;
  working.steps.scratch = memory.TakeBytes(
      std::max({shapes.ProjectBytes(slice) + (spared ? 0 : shapes.LogitBytes(slice)),
                early_input && shapes.knows_weights() ? shapes.ProductBytes(chunk) : 0,
                route == HeadRoute::kEarly ? shapes.PassBytes(chunk) : 0}));
  return working;
}

Schedule::Working Schedule::LayOutBackward(const Shapes& shapes, Scratch& memory,
                                           Scratch& tiles) const {
  const Wanted& wanted = shapes.wanted;
  const auto [chunk, slice] = tiling;
  const bool multiplies = wanted.grad_input && !early_input;
  const bool passes = wanted.head() && route != HeadRoute::kEarly;
  const bool by_rows = ProjectsRowsAgain(shapes);
  const bool by_columns = route == HeadRoute::kAgainByColumns;
  if (!multiplies && !passes) return {};

  Working working = {.steps = {.gemm = memory.TakeBytes(gemm_bytes)}};
  Scratch& large = borrows ? tiles : memory;
  const int64_t of_rows = by_rows ? chunk * shapes.gradient_row_bytes() : 0;
  const int64_t of_columns = tile_rows * tile_columns * SizeOf(shapes.head.dtype);
  working.grad = large.TakeBytes(std::max(of_rows, of_columns)).data();
  if (multiplies) working.fp8_head = {memory.TakeBytes(shapes.Fp8HeadBytes()).data()};
  if (by_rows || by_columns) working.stats = memory.TakeArray<RowStats>(shapes.rows);
  if (by_columns) working.weighted = large.TakeBytes(shapes.PassBytes(tile_rows));
  if (passes && wanted.grad_weight.value_or(DType::kFloat32) != DType::kFloat32 &&
      !(shapes.OnePassCanWrite() && PassRows(shapes) >= shapes.rows)) {
    working.sum = large.Take(DType::kFloat32, by_columns ? tile_columns : shapes.head.vocab,
                             shapes.head.trained_columns());
  }
  working.steps.scratch =
      large.TakeBytes(std::max({by_rows ? shapes.ProjectBytes(slice) + shapes.LogitBytes(slice) : 0,
                                by_columns ? shapes.ReplayBytes(tile_rows, tile_columns) : 0,
                                multiplies ? shapes.ProductBytes(chunk) : 0,
                                passes && !by_columns ? shapes.PassBytes(PassRows(shapes)) : 0}));
  return working;
}

int64_t Schedule::SavedBytes(const Shapes& shapes) const {
  Scratch counting;
  LayOutSaved(shapes, counting);
  return counting.taken();
}

int64_t Schedule::ForwardBytes(const Shapes& shapes, std::span<std::byte> spare) const {
  if (borrows) return 0;
  Scratch counting;
  LayOutForward(shapes, counting, spare);
  return counting.taken();
}

int64_t Schedule::BackwardBytes(const Shapes& shapes) const {
  Scratch counting;
  Scratch tiles;
  LayOutBackward(shapes, counting, tiles);
  return counting.taken();
}

int64_t Schedule::TileBytes(const Shapes& shapes) const {
  Scratch others;
  Scratch counting;
  LayOutBackward(shapes, others, counting);
  return counting.taken();
}

}  // namespace lossd::kernels
