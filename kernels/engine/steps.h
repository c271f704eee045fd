#ifndef LOSSD_KERNELS_ENGINE_STEPS_H_
#define LOSSD_KERNELS_ENGINE_STEPS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/engine/job.h"
#include "lossd/kernels/engine/workspace.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

// What every loss is made of. Hidden states are projected to logits and scored, which leaves
// G = d value / d logits. The loss gives each row a weight w. Then dx = w G W, and dW = G^T (w x).
//
// Each step only queues work. Ranges are of work rows, and are not empty unless that is allowed.
// Shapes says how much of the workspace each takes.
class Steps {
 public:
  // Where scoring puts its results. The arrays have a place for each of the job's work rows.
  struct ScoreOutputs {
    std::byte* grad = nullptr;  // G of the rows in hand, or null.
    RowStats* stats = nullptr;
    RowStats* reference_stats = nullptr;  // If null, a reference is not scored.
    RowTape* tapes = nullptr;             // Or null.
    // Or null. It has Shapes::rough_bytes, and is kept while the job's rows are scored in order.
    std::byte* rough = nullptr;
  };

  // Rows whose G is to go into a head's gradient.
  struct Part {
    const Job* job = nullptr;
    Range rows;
    RowWeights weights;  // Of all the job's rows.
  };

  // Rows times their weights, over the largest weight.
  struct Weighted {
    float* peak = nullptr;
    Matrix hidden;
    Matrix ones;  // A bias is the weight of a hidden state that is always 1.
    std::optional<SplitOperands> split;
  };

  // Room for the head in fp8, with Precision::kFast. The first use fills it.
  struct Fp8Head {
    Fp8Operand memory;
    bool filled = false;
  };

  Steps(Queue& queue, const Workspace& workspace) : queue_(queue), workspace_(workspace) {}

  // Before any other step of a job, once its arrays are in place.
  absl::Status Begin(const Job& job);

  // Projects and scores, `slice_rows` at a time. `rows` may be empty.
  absl::Status Project(const Job& job, Range rows, int64_t slice_rows, const ScoreOutputs& out);

  // Makes `columns` of G again from out.tapes, and returns them. out.grad has their padded width.
  absl::StatusOr<Matrix> Replay(const Job& job, Range rows, Range columns, const ScoreOutputs& out);

  // product = G W, in float32. `rows` may be empty.
  absl::Status Multiply(const Job& job, Range rows, std::byte* grad, Fp8Head& head, float* product);

  // Writes the rows of grad_input that those work rows complete, from their G W. `rows` is empty
  // only if the job has none.
  absl::Status Weigh(const Job& job, Range rows, const float* product, const RowWeights& weights,
                     const Matrix& grad_input);

  // Both, through the workspace.
  absl::Status AddInput(const Job& job, Range rows, std::byte* grad, Fp8Head& head,
                        const RowWeights& weights, const Matrix& grad_input);

  // w x of the parts' rows, for what `sum` holds. It takes Shapes::PassBytes of `memory`. The parts
  // share a head's shape, a dtype and a precision.
  absl::StatusOr<Weighted> WeighRows(std::span<const Part> parts, const HeadSum& sum,
                                     Scratch& memory);

  // sum += G^T (w x), where `grad` has a column for each of the sum's first rows.
  absl::Status AddProduct(const Matrix& grad, const Weighted& weighted, HeadSum& sum);

  // Both, through the workspace. `grad` has the parts' whole rows in turn.
  absl::Status AddPass(std::span<const Part> parts, std::byte* grad, HeadSum& sum);

  // Zeroes a sum that no pass has reached.
  absl::Status Complete(HeadSum& sum);

  // Has `add` fill `out`, or else `room` unless its data is null: a float32 sum, which is then
  // rounded.
  absl::Status ThroughSum(const Matrix& room, HeadSum& out,
                          absl::FunctionRef<absl::Status(HeadSum&)> add);

 private:
  // Cuts `rows` where the teacher changes, and into at most `most` rows as Job::CutBefore allows.
  absl::Status ForEachSlice(const Job& job, Range rows, int64_t most,
                            absl::FunctionRef<absl::Status(Range, const Job::Teacher*)> step);
  absl::Status ProjectSlice(const Job& job, Range slice, const Job::Teacher* teacher,
                            const ScoreOutputs& out);

  // Those rows, side by side and normed, against those columns. `hidden` begins at `first_row`.
  absl::StatusOr<Projection> ProjectionOf(const Job& job, const Matrix& hidden, int64_t first_row,
                                          const Head& head, Range rows, Range columns,
                                          Scratch& scratch);
  absl::Status ZeroFrom(int64_t row, const HeadSum& sum);

  Queue& queue_;
  Workspace workspace_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ENGINE_STEPS_H_
