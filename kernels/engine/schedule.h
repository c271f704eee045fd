#ifndef LOSSD_KERNELS_ENGINE_SCHEDULE_H_
#define LOSSD_KERNELS_ENGINE_SCHEDULE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "lossd/kernels/engine/shapes.h"
#include "lossd/kernels/engine/workspace.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/losses/tape.h"

namespace lossd::kernels {

struct EngineOptions {
  // The most device memory that a call may hold at once, besides its inputs, its results and about
  // 100 bytes a row. By default, the least with which it runs at about full speed.
  std::optional<int64_t> workspace_bytes;
  int64_t chunk_rows = 8192;  // The most rows in one step.
  // Whether the caller can give the forward pass the gradients' memory; see Schedule::borrows.
  bool lends_gradients = false;
};

// How G reaches the head's gradient, from the fastest way to the leanest.
enum class HeadRoute : uint8_t {
  kKeep,            // All of it is saved, for one pass that writes the gradient's own dtype.
  kEarly,           // Each chunk's is added to a float32 sum in the forward pass.
  kAgainByRows,     // Likewise in the backward pass, which projects again.
  kAgainByColumns,  // That projects again a few columns at a time, and so needs no sum.
};

// A call's steps, and where their memory lies.
struct Schedule {
  // What the forward pass leaves for the backward pass. A part that is not needed has null data.
  struct Saved {
    std::byte* grad;    // All of G.
    Matrix grad_input;  // For an upstream gradient of 1,
    float* product;     // or G W of each work row, if their weights come late.
    HeadSum sum;
    RowTape* tapes;
    Matrix kept;                 // The columns of G after those in grad_weight's memory.
    std::span<std::byte> tiles;  // Over `kept`, for once that has been used.
  };

  // What one pass uses meanwhile.
  struct Working {
    Workspace steps;
    std::byte* grad;  // G of a chunk or of a tile.
    Fp8Operand fp8_head;
    std::byte* rough;
    RowStats* stats;                // Of the rows that are projected again.
    std::span<std::byte> weighted;  // w x of a tile's rows.
    Matrix sum;                     // In float32, where the GEMM cannot write grad_weight itself.
  };

  HeadRoute route = HeadRoute::kKeep;
  bool early_input = false;  // The forward pass forms G W.
  Tiling tiling;
  int64_t tile_rows = 0;  // With kAgainByColumns, these two cut G.
  int64_t tile_columns = 0;
  int64_t gemm_bytes = 0;
  bool rough = false;  // The forward pass projects in int8.

  // With kAgainByColumns, both passes may work in the part of grad_weight that is not yet written,
  // and keep the first columns of G there and in what is saved. The backward pass uses that up, so
  // it cannot be repeated.
  bool borrows = false;
  int64_t borrowed_columns = 0;
  int64_t saved_columns = 0;

  // How grad_weight's memory is shared out. The forward pass works before `kept`.
  struct Borrowed {
    Matrix kept;
    std::span<std::byte> weighted;  // w x of all the rows, at the very end.
  };
  Borrowed LayOutBorrowed(const Shapes& shapes, const Matrix& grad_weight) const;

  // Each takes its parts from `memory`. With a `spare` of LogitBytes, the logits go there.
  Saved LayOutSaved(const Shapes& shapes, Scratch& memory) const;
  Working LayOutForward(const Shapes& shapes, Scratch& memory, std::span<std::byte> spare) const;
  // One that borrows takes its tiles' parts from `tiles`.
  Working LayOutBackward(const Shapes& shapes, Scratch& memory, Scratch& tiles) const;

  int64_t SavedBytes(const Shapes& shapes) const;
  int64_t ForwardBytes(const Shapes& shapes, std::span<std::byte> spare = {}) const;
  int64_t BackwardBytes(const Shapes& shapes) const;
  int64_t TileBytes(const Shapes& shapes) const;

  // Whether the forward pass forms grad_input in its own memory.
  bool WritesInputEarly(const Shapes& shapes) const;

  // Whether the forward pass adds straight to the head's gradient.
  bool AddsDirectly(const Shapes& shapes) const;

  // Whether the backward pass makes whole rows of G again.
  bool ProjectsRowsAgain(const Shapes& shapes) const;

  // The rows of G in one pass over the head's gradient.
  int64_t PassRows(const Shapes& shapes) const;
};

// The fastest that fits. It depends on its arguments alone, so that a call's bits do too. The
// forward pass may also use the room of the gradients that do not exist yet. RESOURCE_EXHAUSTED,
// with the least that would do, if nothing fits.
absl::StatusOr<Schedule> MakeSchedule(const Shapes& shapes, const EngineOptions& options);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_SCHEDULE_H_
