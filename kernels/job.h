#ifndef LOSSD_KERNELS_JOB_H_
#define LOSSD_KERNELS_JOB_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/batch.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/losses/plan.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/request.h"
#include "lossd/kernels/workspace.h"

namespace lossd::kernels {

// Work rows [begin, end).
struct Chunk {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t rows() const { return end - begin; }
};

// A request that has been checked and planned, with its progress. It belongs to the engine's
// thread from its first step on.
class Job {
 public:
  // A bound on what Create allocates, for that many work rows, top tokens aside. `late` is for
  // losses on sequences.
  static int64_t DeviceBytes(int64_t work_rows, const HeadSpec& head, bool late_grad_input);

  // What Create allocates besides, for grad_input with Precision::kFast.
  static int64_t Fp8HeadBytes(const HeadSpec& head) {
    return Fp8Operand::Bytes(head.hidden, PaddedVocab(head.vocab));
  }

  // Blocks briefly, and may run on any thread. The hidden states need not be there yet.
  static absl::StatusOr<std::shared_ptr<Job>> Create(Backend& backend, const Workspace& workspace,
                                                     int64_t max_chunk_rows, Request request);

  const Request& request() const { return request_; }

  // Whether the loss is a sum over rows, whose weights are known from the start.
  bool weights_known_early() const { return plan_.weights.has_value(); }

  bool has_chunks_to_score() const { return next_chunk_ < chunks_; }

  // The input rows that must be on the device for the next chunk.
  int64_t rows_needed() const { return InputRowsThrough(next_chunk_); }

  // The rows of grad_input that are final once the queued work has run.
  int64_t grad_input_rows() const { return grad_input_rows_; }

  // Null until the job is committed.
  const std::shared_ptr<HeadGradient>& target() const { return target_; }

  bool has_chunks_to_recompute() const { return target_ != nullptr && !evicted_.empty(); }

  // The FLOPs of the GEMMs that are computed for this job when nothing is evicted.
  double flops() const;

 private:
  friend class Engine;

  // Device arrays, by work row unless noted. Null where the plan has none.
  struct Arrays {
    int32_t* source = nullptr;
    int32_t* starts = nullptr;  // [input rows + 1]: each input row's first work row.
    int32_t* labels = nullptr;
    float* value_weights = nullptr;
    float* entropy_weights = nullptr;
    float* class_weights = nullptr;  // [vocab]
    int32_t* top_ids = nullptr;      // See TopTokens.
    float* top_logits = nullptr;
    float* top_log_tail = nullptr;
    float* weights = nullptr;
    float* scaled_weights = nullptr;  // Room for the weights times an upstream gradient per row.
    RowStats* stats = nullptr;
    RowStats* reference_stats = nullptr;
    float* unweighted_grad_input = nullptr;  // [work rows, hidden], if the weights come late.
  };

  // A teacher's span, and where it lies.
  struct Teacher : TeacherSpan {
    int64_t first_input_row = 0;
    Chunk work_rows;
  };

  explicit Job(Request request) : request_(std::move(request)) {}

  void PlaceTeachers(const std::vector<TeacherSpan>& spans);
  absl::Status PlaceArrays(Backend& backend);

  Chunk chunk(int64_t index) const {
    return {index * tiling_.chunk_rows,
            std::min((index + 1) * tiling_.chunk_rows, plan_.rows.size())};
  }

  // Null if there are no teacher heads.
  const Teacher* TeacherOf(int64_t work_row) const;

  // The input rows that chunks [0, index] cover, with the ignored ones among and after them.
  int64_t InputRowsThrough(int64_t index) const {
    return index + 1 >= chunks_ ? request_.hidden.rows : plan_.rows.source[chunk(index).end];
  }

  int64_t stride() const { return PaddedVocab(vocab_); }
  bool splits() const { return request_.precision == Precision::kFast; }
  int64_t gradient_row_bytes() const {
    return GradientRowBytes(request_.precision, stride(), request_.hidden.dtype);
  }
  int64_t GradientBytes(int64_t index) const { return chunk(index).rows() * gradient_row_bytes(); }

  Request request_;
  Plan plan_;
  std::vector<Teacher> teachers_;
  int64_t vocab_ = 0;
  Tiling tiling_;
  int64_t chunks_ = 0;  // At least one, which is empty if no row is live.
  Buffer memory_;
  Buffer fp8_head_;
  Arrays device_;

  int64_t next_chunk_ = 0;
  int64_t grad_input_rows_ = 0;
  std::vector<float> weights_;
  std::set<int64_t> evicted_;  // Scored chunks whose G was dropped before it reached the target.
  std::shared_ptr<HeadGradient> target_;
  RowWeights target_weights_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_JOB_H_
