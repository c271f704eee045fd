#include "lossd/kernels/engine/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

// The least memory for about full speed; docs/performance.md has the curve. Logits get less room
// where no gradient of the head would take it later in any case.
constexpr int64_t kDefaultLogitBytes = 1152 * kMiB;
constexpr int64_t kDefaultFrozenLogitBytes = 512 * kMiB;
constexpr int64_t kDefaultMinSliceRows = 512;
constexpr int64_t kDefaultPassRows = 4096;

// The sizes that are tried: whole tiles of a GEMM, or fractions of one.
constexpr std::array<int64_t, 18> kRows = {1,   2,   4,    8,    16,   32,   64,   128,  256,
                                           512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192};
constexpr std::array<int64_t, 9> kColumns = {64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384};

// A tiny call has no use for all of it.
int64_t GemmBytes(const Shapes& shapes, int64_t most) {
  if (!shapes.is_cuda) return 0;
  return std::min({kGemmBytes, most, shapes.rows * shapes.stride() * 4}) / kAlignment * kAlignment;
}

// See Job::ChunkFrom.
Tiling TilingOf(const Shapes& shapes, int64_t chunk, int64_t slice) {
  Tiling tiling =
      Tiling::Of(shapes.rows, std::max<int64_t>(chunk, shapes.on_sequences ? 2 : 1), slice);
  // Equal slices can be fewer, or smaller, than those of whole tiles, and take no more tiles.
  const int64_t slices = CeilDiv(tiling.chunk_rows, std::min(slice, Tiling::kMaxSliceRows));
  const int64_t equal = CeilDiv(tiling.chunk_rows, slices);
  if (slices * CeilDiv(equal, Tiling::kTileRows) == CeilDiv(tiling.chunk_rows, Tiling::kTileRows)) {
    tiling.slice_rows = equal;
  }
  return tiling.WithRoomFor(shapes.span_rows);
}

// While the host reduces a loss on sequences, G W keeps a GPU busy.
bool GainsByEarlyInput(const Shapes& shapes) {
  return shapes.wanted.grad_input && shapes.on_sequences && shapes.is_cuda;
}

Schedule DefaultSchedule(const Shapes& shapes, int64_t most_rows) {
  const Wanted& wanted = shapes.wanted;
  const int64_t logit_bytes = wanted.head() ? kDefaultLogitBytes : kDefaultFrozenLogitBytes;
  const int64_t row_bytes = shapes.LogitBytes(Tiling::kTileRows) / Tiling::kTileRows;
  const int64_t slice = std::clamp(logit_bytes / std::max<int64_t>(row_bytes, 1),
                                   kDefaultMinSliceRows, Tiling::kMaxSliceRows);
  const auto with = [&](HeadRoute route, bool early_input, int64_t chunk) {
    return Schedule{.route = route,
                    .early_input = early_input && wanted.grad_input,
                    .tiling = TilingOf(shapes, std::min(chunk, most_rows), slice),
                    .gemm_bytes = GemmBytes(shapes, kGemmBytes),
                    .rough = shapes.rough_bytes > 0};
  };
  if (!wanted.head()) return with(HeadRoute::kAgainByRows, true, slice);

  // G is kept while it takes no more than a sum and one pass's rows would; or two passes', where
  // the other way is to project again.
  const bool early = shapes.knows_weights();
  const int64_t sum_bytes = shapes.head.vocab * shapes.head.trained_columns() * 4;
  if (shapes.rows <= (early ? 1 : 2) * kDefaultPassRows + sum_bytes / shapes.gradient_row_bytes()) {
    return with(HeadRoute::kKeep, GainsByEarlyInput(shapes), most_rows);
  }
  return with(early ? HeadRoute::kEarly : HeadRoute::kAgainByRows, early, kDefaultPassRows);
}

// Its time, in products of a row with the head at full speed. Only the order of these matters.
double Cost(const Shapes& shapes, const Schedule& schedule) {
  // A GEMM reads the head again for each few rows, and a pass reads and writes the whole sum.
  const auto gemm = [](double rows) { return std::max(1 + 48 / rows, 200 / rows); };
  const auto pass = [&](double rows) {
    return rows >= static_cast<double>(shapes.rows) ? 1 : 1 + 400 / rows;
  };
  const auto [chunk, slice] = schedule.tiling;
  const double student = shapes.head.hidden, trained = shapes.head.trained_columns();
  const double again = student + (shapes.needs_teacher ? shapes.teacher_hidden : 0);
  double cost = (student + shapes.teacher_hidden) * gemm(slice) * (schedule.rough ? 0.7 : 1);
  if (shapes.wanted.grad_input) cost += student * gemm(chunk);
  if (schedule.ProjectsRowsAgain(shapes)) cost += again * gemm(slice);
  if (schedule.route == HeadRoute::kAgainByColumns) {
    const double replayed =
        1 - static_cast<double>(schedule.borrowed_columns + schedule.saved_columns) /
                static_cast<double>(shapes.stride());
    // Only the last columns leave grad_weight too little room for large tiles.
    const double in_tiles = schedule.borrows ? std::min(replayed, 0.1) : 1;
    const double tiled = again * gemm(schedule.tile_rows) * gemm(schedule.tile_columns) +
                         trained * (pass(schedule.tile_rows) + gemm(schedule.tile_columns) - 2);
    cost += trained + again * (replayed - in_tiles) + tiled * in_tiles;
  } else if (shapes.wanted.head()) {
    cost += trained * pass(schedule.PassRows(shapes));
  }
  if (GainsByEarlyInput(shapes) && !schedule.early_input) cost *= 1.01;
  return cost;
}

// The workspace that it needs.
int64_t Need(const Shapes& shapes, const Schedule& schedule) {
  const Wanted& wanted = shapes.wanted;
  int64_t lent = 0;
  if (wanted.upstream != Arrival::kKnown) {
    lent = shapes.WeightGradientBytes();
    if (wanted.grad_input)
      lent += shapes.input_rows * shapes.head.hidden * SizeOf(*wanted.grad_input);
  }
  return schedule.SavedBytes(shapes) +
         std::max(schedule.ForwardBytes(shapes) - lent, schedule.BackwardBytes(shapes));
}

// Keeps the best of the schedules that it is shown: the fastest that fits, or else the leanest.
class Choice {
 public:
  Choice(const Shapes& shapes, int64_t budget) : shapes_(shapes), budget_(budget) {}

  bool Consider(const Schedule& schedule) {
    const int64_t need = Need(shapes_, schedule);
    const bool fits = need <= budget_;
    const std::tuple rank(fits ? Cost(shapes_, schedule) : INFINITY, need);
    if (rank < rank_) std::tie(rank_, best_) = std::tie(rank, schedule);
    return fits;
  }

  const Schedule& best() const { return best_; }
  int64_t need() const { return std::get<1>(rank_); }

 private:
  const Shapes& shapes_;
  int64_t budget_;
  std::tuple<double, int64_t> rank_ = {INFINITY, INT64_MAX};
  Schedule best_;
};

std::vector<HeadRoute> HeadRoutesFor(const Shapes& shapes) {
  std::vector<HeadRoute> routes = {HeadRoute::kAgainByRows};
  if (!shapes.wanted.head()) return routes;
  routes.push_back(HeadRoute::kKeep);
  if (shapes.knows_weights()) routes.push_back(HeadRoute::kEarly);
  if (shapes.can_replay) routes.push_back(HeadRoute::kAgainByColumns);
  return routes;
}

// Gives a schedule that goes by columns its tiles, as if its rows took no room.
Schedule WithTiles(const Shapes& shapes, Schedule schedule, int64_t budget) {
  Choice choice(shapes, budget);
  for (const int64_t rows : kRows) {
    schedule.tile_rows = Tiling::EvenPart(shapes.rows, rows);
    for (const int64_t columns : kColumns) {
      schedule.tile_columns = std::min(columns, shapes.stride());
      if (!choice.Consider(schedule)) break;
    }
  }
  return choice.best();
}

// Has a schedule that borrows keep all the columns that it can. False if its forward pass does not
// fit in grad_weight.
bool KeepColumns(const Shapes& shapes, int64_t budget, Schedule& schedule) {
  schedule.borrowed_columns = schedule.saved_columns = 0;
  Scratch forward;
  schedule.LayOutForward(shapes, forward, {});
  const int64_t room =
      shapes.WeightGradientBytes() - shapes.PassBytes(shapes.rows) - 2 * kAlignment;
  if (forward.taken() > room) return false;
  const int64_t column_bytes = shapes.rows * SizeOf(shapes.head.dtype);
  const auto whole = [](int64_t columns) { return std::max<int64_t>(columns, 0) / 64 * 64; };
  // Their own part of grad_weight is written while they are read.
  schedule.borrowed_columns =
      whole(std::min({(room - forward.taken()) / column_bytes,
                      room / (column_bytes + shapes.WeightGradientRowBytes()), shapes.vocab}));
  const int64_t spare = budget - Need(shapes, schedule) + schedule.TileBytes(shapes) - kAlignment;
  const int64_t most = std::min(shapes.vocab, room / shapes.WeightGradientRowBytes());
  schedule.saved_columns = whole(std::min(spare / column_bytes, most - schedule.borrowed_columns));
  return true;
}

// Shows `choice` the schedule with each way to cut its rows.
void TryTilings(const Shapes& shapes, const EngineOptions& options, Schedule schedule,
                Choice& choice) {
  for (const int64_t chunk : kRows) {
    for (const int64_t slice : kRows) {
      schedule.tiling = TilingOf(shapes, std::min(chunk, options.chunk_rows), slice);
      if (schedule.borrows && !KeepColumns(shapes, *options.workspace_bytes, schedule)) break;
      if (!choice.Consider(schedule) || slice >= chunk) break;
    }
    if (chunk >= shapes.rows) break;
  }
}

// The ways of a route that are worth trying, but for their tilings.
std::vector<Schedule> VariantsOf(const Shapes& shapes, const EngineOptions& options,
                                 Schedule schedule) {
  const int64_t budget = *options.workspace_bytes;
  if (schedule.route != HeadRoute::kAgainByColumns) {
    std::vector<Schedule> variants = {schedule};
    if (shapes.rough_bytes > 0) variants.emplace_back(schedule).rough = true;
    return variants;
  }
  std::vector<Schedule> variants = {WithTiles(shapes, schedule, budget)};
  const bool by_rows_too = shapes.wanted.grad_input && !schedule.early_input;
  if (options.lends_gradients && shapes.rows > 0 && shapes.OnePassCanWrite() && !by_rows_too) {
    schedule.borrows = true;
    variants.push_back(WithTiles(shapes, schedule, budget));
  }
  return variants;
}

}  // namespace

absl::StatusOr<Schedule> MakeSchedule(const Shapes& shapes, const EngineOptions& options) {
  if (options.chunk_rows < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("chunk_rows is %d, but must be at least 1", options.chunk_rows));
  }
  if (!options.workspace_bytes) return DefaultSchedule(shapes, options.chunk_rows);

  const int64_t budget = *options.workspace_bytes;
  Choice choice(shapes, budget);
  for (const HeadRoute route : HeadRoutesFor(shapes)) {
    for (const bool early_input : {false, true}) {
      if (early_input && !shapes.wanted.grad_input) continue;
      // Where G is kept, an early grad_input would only be rounded twice.
      if (early_input && route == HeadRoute::kKeep && !GainsByEarlyInput(shapes)) continue;
      const Schedule schedule = {
          .route = route,
          .early_input = early_input,
          .tiling = TilingOf(shapes, 1, 1),
          .gemm_bytes = GemmBytes(shapes, std::max<int64_t>(budget, 0) / 16)};
      for (const Schedule& variant : VariantsOf(shapes, options, schedule)) {
        TryTilings(shapes, options, variant, choice);
      }
    }
  }
  if (choice.need() <= budget) return choice.best();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "a call on a head of shape [%d, %d] does not fit the workspace of %d bytes; it needs about "
      "%d",
      shapes.head.vocab, shapes.head.hidden, budget, choice.need() * 16 / 15 + kAlignment));
}

}  // namespace lossd::kernels
