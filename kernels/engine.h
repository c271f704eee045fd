#ifndef LOSSD_KERNELS_ENGINE_H_
#define LOSSD_KERNELS_ENGINE_H_

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/batch.h"
#include "lossd/kernels/gradient_store.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/job.h"
#include "lossd/kernels/workspace.h"

namespace lossd::kernels {

struct EngineOptions {
  int64_t workspace_bytes = int64_t{5} << 30;
  int64_t chunk_rows = 8192;  // The most rows in one step.
};

// Computes any loss in a fixed workspace. Chunk by chunk it projects hidden states to logits,
// scores them, which leaves G = d value / d logits, and forms G W. The loss's reducer gives each
// row a weight w. Then dx = w G W, and dW += G^T (w x) over as many chunks at once as are held.
//
// Run does all that for one request. The other methods are its steps, for a scheduler to
// interleave. Except for Prepare, use an engine from one thread at a time.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Backend& backend,
                                                        const EngineOptions& options);

  // Blocks until the result, grad_input and `target` are complete. `target` may be null.
  absl::StatusOr<LossResult> Run(Request request, const std::shared_ptr<HeadGradient>& target);

  // Makes `target` start again from zero. No unfinished job may be committed to it.
  static void Clear(HeadGradient& target);

  // Checks and plans a request. Thread-safe.
  absl::StatusOr<std::shared_ptr<Job>> Prepare(Request request) const;

  // Queues the job's next chunk.
  absl::Status ScoreChunk(const std::shared_ptr<Job>& job);

  // Once all its chunks have run, forms the job's loss, and queues what grad_input still lacks.
  absl::StatusOr<LossResult> Reduce(const std::shared_ptr<Job>& job);

  // Says where the job's dW and db go, times `scale` and, if given, a factor for each input row.
  // Call once, and only after Reduce unless the job's weights are known early. From then on the
  // engine may add its chunks to `target` at any step.
  absl::Status Commit(Job& job, std::shared_ptr<HeadGradient> target, double scale = 1,
                      std::optional<std::span<const float>> row_scales = std::nullopt);

  // Queues one chunk whose G was evicted before the job was committed.
  absl::Status RecomputeChunk(const std::shared_ptr<Job>& job);

  // The chunks that are held and committed, but not yet added to their target.
  struct Backlog {
    std::shared_ptr<HeadGradient> target;
    int64_t rows = 0;
    int64_t age = 0;  // Of the oldest, in steps.
  };
  std::vector<Backlog> Backlogs() const;

  // Queues one GEMM that adds some of its backlog to `target`. False if there is none.
  bool AddBacklog(const std::shared_ptr<HeadGradient>& target);

  // Queues all that `target` lacks, given that its jobs have no chunks to score or recompute.
  // Fails if any of them did.
  absl::Status Settle(const std::shared_ptr<HeadGradient>& target);

  // Forgets an unfinished job. If it was committed, its target fails with `reason`.
  void Abandon(Job& job, const absl::Status& reason);

  // As Backend::WhenDone. Until a call of this, the engine keeps the memory of queued work alive.
  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done);

 private:
  using Slots = GradientStore::Slots;

  Engine(Backend& backend, const EngineOptions& options, Workspace workspace);

  absl::Status RunSteps(const std::shared_ptr<Job>& job,
                        const std::shared_ptr<HeadGradient>& target, LossResult& result);
  std::future<absl::Status> Fence();

  // Calls `scored` between queueing the chunk's scores and its G W.
  absl::Status ScoreChunk(const std::shared_ptr<Job>& job, absl::FunctionRef<void()> scored);

  // A slot for that chunk's G, made by adding backlogs or else by evicting.
  Slots::iterator Claim(const std::shared_ptr<Job>& job, int64_t chunk);

  // Projects and scores a chunk, and writes G to `grad` unless that is null.
  absl::Status Project(const Job& job, Chunk chunk, std::byte* grad, bool with_reference);
  absl::Status ProjectSlice(const Job& job, Chunk slice, const Job::Teacher* teacher,
                            std::byte* grad);
  // The slice's rows, side by side and normed. `hidden` holds the input rows from `first_row` on.
  absl::StatusOr<Projection> ProjectionOf(const Job& job, const Matrix& hidden, int64_t first_row,
                                          const Head& head, Chunk slice, Scratch& scratch);
  absl::Status ScoreAgainstTopTokens(const Job& job, int64_t first_work_row,
                                     const ProjectArgs& args);
  absl::Status BackProject(Job& job, int64_t index, std::byte* grad);
  absl::Status WeighGradInput(Job& job, const float* unweighted, int64_t first_work_row,
                              int64_t input_rows);
  absl::Status AddPass(HeadGradient& target, Slots::iterator begin, Slots::iterator end,
                       int64_t rows);
  absl::Status ZeroIfUnwritten(HeadGradient& target);

  Backend& backend_;
  EngineOptions options_;
  Workspace workspace_;
  GradientStore store_;
  int64_t step_ = 0;
  std::vector<std::shared_ptr<const void>> in_use_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_H_
