#ifndef LOSSD_SERVER_SCHEDULING_JOB_H_
#define LOSSD_SERVER_SCHEDULING_JOB_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/steps.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/server/scheduling/workspace.h"

namespace lossd::server {

// The engine's job, with its memory and its progress. It belongs to the scheduler's thread from its
// first step on.
class Job {
 public:
  // A bound on what Create allocates for that many work rows, top tokens and classes aside.
  static int64_t DeviceBytes(const kernels::Request& request, int64_t work_rows, bool grad_input,
                             bool on_sequences);

  // Blocks briefly, and may run on any thread. The hidden states need not be there yet.
  // `head_gradient` says whether the job will be committed to one.
  static absl::StatusOr<std::shared_ptr<Job>> Create(kernels::Backend& backend,
                                                     const Workspace& workspace,
                                                     int64_t max_chunk_rows,
                                                     kernels::Request request, bool head_gradient,
                                                     std::string tenant);

  const std::string& tenant() const { return tenant_; }

  const kernels::Batch& batch() const { return planned_->request().batch; }
  const kernels::Shapes& shapes() const { return planned_->shapes(); }

  // Whether the loss is a sum over rows, whose weights are known from the start.
  bool weights_known_early() const { return !shapes().on_sequences; }

  bool has_chunks_to_score() const { return next_chunk_ < chunks(); }

  // The input rows that must be on the device for the next chunk.
  int64_t rows_needed() const {
    const int64_t end = chunk(next_chunk_).end;
    if (end == shapes().rows) return shapes().input_rows;
    const std::vector<int32_t>& source = planned_->plan().rows.source;
    return std::max(source[end], source[end - 1] + 1);  // The chunk may end between two labels.
  }

  // The rows of grad_input that are final once the queued work has run.
  int64_t grad_input_rows() const { return grad_input_rows_; }

  // Null until the job is committed.
  const std::shared_ptr<kernels::HeadGradient>& target() const { return target_; }

  bool has_chunks_to_recompute() const { return target_ != nullptr && !evicted_.empty(); }

  // Of its GEMMs, when nothing is evicted.
  double flops() const { return planned_->flops(); }

  // What a turn counts for against its tenant: one that scores or recomputes the next chunk, and
  // one that adds that many rows to the head's gradient.
  double ChunkCost() const;
  double PassCost(int64_t rows) const;

 private:
  friend class Turns;

  // At least one, which is empty if no row is live.
  int64_t chunks() const { return std::ssize(cuts_) - 1; }
  kernels::Range chunk(int64_t index) const { return {cuts_[index], cuts_[index + 1]}; }

  int64_t GradientBytes(int64_t index) const {
    return chunk(index).size() * shapes().gradient_row_bytes();
  }

  void LayOut(kernels::Scratch& memory);

  std::string tenant_;
  std::unique_ptr<kernels::Job> planned_;
  kernels::Tiling tiling_;
  std::vector<int32_t> cuts_ = {0};  // Each chunk's first work row, and then the end.
  kernels::Buffer memory_;
  float* row_scales_ = nullptr;  // Room for an upstream gradient for each input row.
  float* product_ = nullptr;     // G W, if the weights come late.
  kernels::Steps::Fp8Head fp8_head_;
  std::byte* rough_ = nullptr;
  std::vector<kernels::Buffer> overflow_;  // For G that the store had no room for.

  int64_t next_chunk_ = 0;
  int64_t grad_input_rows_ = 0;
  std::set<int64_t> evicted_;  // Scored chunks whose G was dropped before it reached the target.
  std::shared_ptr<kernels::HeadGradient> target_;
  kernels::RowWeights target_weights_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_SCHEDULING_JOB_H_
