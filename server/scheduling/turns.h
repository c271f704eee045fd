#ifndef LOSSD_SERVER_SCHEDULING_TURNS_H_
#define LOSSD_SERVER_SCHEDULING_TURNS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/engine/steps.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/scheduling/gradient_store.h"
#include "lossd/server/scheduling/job.h"
#include "lossd/server/scheduling/workspace.h"

namespace lossd::server {

// The engine's steps as turns that many jobs take in one workspace, for the scheduler to
// interleave. A chunk's G waits in the store until its job is committed, and then joins a backlog,
// so that one pass over a head's gradient serves as many chunks as are held.
//
// Except for Prepare, use it from one thread at a time.
class Turns {
 public:
  using Target = std::shared_ptr<kernels::HeadGradient>;

  // G that would otherwise be evicted takes memory from `overflow`, unless that is null.
  Turns(kernels::Backend& backend, Workspace workspace, int64_t chunk_rows, MemoryBudget* overflow);

  // See Job::Create.
  absl::StatusOr<std::shared_ptr<Job>> Prepare(kernels::Request request, bool head_gradient,
                                               std::string tenant = {}) const {
    return Job::Create(backend_, workspace_, chunk_rows_, std::move(request), head_gradient,
                       std::move(tenant));
  }

  // On the CPU a step runs as it is queued, and its thread can do nothing else meanwhile.
  bool steps_block() const { return !backend_.traits().is_cuda; }

  // Queues the job's next chunk.
  absl::Status ScoreChunk(const std::shared_ptr<Job>& job);

  // Once all its chunks have run, forms the job's loss, and queues what grad_input still lacks.
  absl::StatusOr<kernels::LossResult> Reduce(const std::shared_ptr<Job>& job);

  // Says where the job's dW and db go, times `scale` and, if given, a factor for each input row.
  // Call once, and only after Reduce unless the job's weights are known early. From then on its
  // chunks may be added to `target` at any step.
  absl::Status Commit(Job& job, Target target, double scale,
                      const std::optional<std::vector<float>>& row_scales);

  // Queues one chunk whose G was evicted before the job was committed.
  absl::Status RecomputeChunk(const std::shared_ptr<Job>& job);

  // The chunks that are held and committed, but not yet added to their target.
  struct Backlog {
    Target target;
    std::string tenant;
    int64_t rows = 0;
    int64_t age = 0;  // Of the oldest, in steps.
  };
  std::vector<Backlog> Backlogs() const;

  // Queues one GEMM that adds some of its backlog to `target`. Returns its cost: 0 if there is
  // none.
  double AddBacklog(const Target& target);

  // Completes `target`, given that it has no backlog, and its jobs no chunks to score or recompute.
  // Fails if any of them did.
  absl::Status Settle(const Target& target);

  // Forgets an unfinished job. If it was committed, its target fails with `reason`.
  void Abandon(Job& job, const absl::Status& reason);

  // As Backend::WhenDone. Until a call of this, the memory of queued work is kept alive.
  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done);

 private:
  using Slots = GradientStore::Slots;

  // Where that chunk's G goes. A job that wants no head gradient keeps no slot.
  std::byte* Claim(const std::shared_ptr<Job>& job, int64_t chunk);

  // Room for at least that chunk, made by adding backlogs, by overflowing or else by evicting.
  std::span<std::byte> MakeRoom(Job& job, int64_t chunk);
  std::span<std::byte> Overflow(Job& job, int64_t chunk);

  kernels::Backend& backend_;
  Workspace workspace_;
  int64_t chunk_rows_;
  MemoryBudget* overflow_;
  kernels::Steps steps_;
  GradientStore store_;
  int64_t step_ = 0;
  std::vector<std::shared_ptr<const void>> in_use_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_SCHEDULING_TURNS_H_
