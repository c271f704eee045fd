#ifndef LOSSD_SERVER_SCHEDULING_WORKSPACE_H_
#define LOSSD_SERVER_SCHEDULING_WORKSPACE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/engine/shapes.h"
#include "lossd/kernels/engine/workspace.h"

namespace lossd::server {

// The memory for logits and their gradients that all calls share, allocated once. It has the areas
// of one step, and the store in which G waits for its weights.
class Workspace {
 public:
  // What the engine would take, for a vocabulary of up to 152K: logits for 1024 rows, and G for
  // 8192.
  static constexpr int64_t kDefaultBytes = int64_t{4} << 30;

  static absl::StatusOr<Workspace> Allocate(kernels::Backend& backend, int64_t bytes);

  const kernels::Workspace& steps() const { return steps_; }
  std::span<std::byte> store() const { return store_; }

  // Depends on its arguments and the workspace's size alone, so that a call's bits do too.
  // RESOURCE_EXHAUSTED if not even one row fits.
  absl::StatusOr<kernels::Tiling> Tile(const kernels::Shapes& shapes, int64_t max_chunk_rows) const;

  // The most rows whose operands for grad_weight fit a step. At least a chunk's.
  int64_t MaxPassRows(const kernels::Shapes& shapes) const;

 private:
  kernels::Buffer memory_;
  kernels::Workspace steps_;
  std::span<std::byte> store_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_SCHEDULING_WORKSPACE_H_
