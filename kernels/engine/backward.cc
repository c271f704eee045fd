#include <algorithm>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/engine/by_columns.h"
#include "lossd/kernels/engine/passes.h"
#include "lossd/kernels/engine/steps.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::kernels {
namespace {

class BackwardPass {
 public:
  BackwardPass(const Job& job, const Schedule& schedule, Queue& queue, const Schedule::Saved& saved,
               const Schedule::Working& working, const float* upstream)
      : job_(job),
        shapes_(job.shapes()),
        schedule_(schedule),
        queue_(queue),
        saved_(saved),
        working_(working),
        steps_(queue, working.steps),
        weights_(job.Weights({upstream, shapes_.wanted.upstream == Arrival::kPerRow})) {}

  absl::Status Run(Gradients& out) {
    if (schedule_.early_input) ABSL_RETURN_IF_ERROR(FinishInput(out.input));
    if (working_.stats != nullptr) weights_.stats = working_.stats;
    const bool whole_rows =
        schedule_.route == HeadRoute::kKeep || schedule_.route == HeadRoute::kAgainByRows;
    if (!shapes_.wanted.head()) return ByRows(out.input, nullptr);
    if (whole_rows) {
      return steps_.ThroughSum(working_.sum, out.head,
                               [&](HeadSum& sum) { return ByRows(out.input, &sum); });
    }
    ABSL_RETURN_IF_ERROR(ByRows(out.input, nullptr));
    if (schedule_.route == HeadRoute::kEarly) return FinishSum(out.head);
    return AddByColumns(job_, schedule_, queue_, saved_, working_, weights_.upstream, out.head);
  }

 private:
  // From what the forward pass has formed.
  absl::Status FinishInput(const Matrix& grad_input) {
    if (!shapes_.knows_weights()) {
      return steps_.Weigh(job_, {0, shapes_.rows}, saved_.product, weights_, grad_input);
    }
    if (shapes_.wanted.upstream == Arrival::kKnown || grad_input.rows == 0) return absl::OkStatus();
    const Matrix& early = schedule_.WritesInputEarly(shapes_) ? grad_input : saved_.grad_input;
    return queue_.Rescale({early, grad_input, weights_.upstream.values});
  }

  absl::Status FinishSum(HeadSum& out) {
    const bool accumulate = std::exchange(out.written, true);
    for (const auto part : {&HeadSum::weight, &HeadSum::bias}) {
      if ((saved_.sum.*part).data == nullptr) continue;
      ABSL_RETURN_IF_ERROR(
          queue_.Rescale({saved_.sum.*part, out.*part, weights_.upstream.values, accumulate}));
    }
    return absl::OkStatus();
  }

  // Whatever needs whole rows of G: grad_input unless it was early, and `sum` unless that is null.
  absl::Status ByRows(const Matrix& grad_input, HeadSum* sum) {
    const bool multiplies = shapes_.wanted.grad_input && !schedule_.early_input;
    if (!multiplies && sum == nullptr) return absl::OkStatus();
    const bool kept = schedule_.route == HeadRoute::kKeep;
    const Tiling& tiling = schedule_.tiling;
    Steps::Fp8Head fp8_head = {working_.fp8_head};
    const auto grad_of = [&](Range rows) {
      return kept ? saved_.grad + rows.begin * shapes_.gradient_row_bytes() : working_.grad;
    };
    const bool one_pass = schedule_.PassRows(shapes_) >= shapes_.rows;
    Range rows;
    do {
      rows = job_.ChunkFrom(rows.end, tiling.chunk_rows);
      if (!kept) {
        ABSL_RETURN_IF_ERROR(
            steps_.Project(job_, rows, tiling.slice_rows, {working_.grad, working_.stats}));
      }
      if (multiplies) {
        ABSL_RETURN_IF_ERROR(
            steps_.AddInput(job_, rows, grad_of(rows), fp8_head, weights_, grad_input));
      }
      const Range pass = {one_pass ? 0 : rows.begin, rows.end};
      if (sum != nullptr && pass.size() > 0 && (!one_pass || pass.end == shapes_.rows)) {
        ABSL_RETURN_IF_ERROR(steps_.AddPass({{{&job_, pass, weights_}}}, grad_of(pass), *sum));
      }
    } while (rows.end < shapes_.rows);
    return absl::OkStatus();
  }

  const Job& job_;
  const Shapes& shapes_;
  const Schedule& schedule_;
  Queue& queue_;
  Schedule::Saved saved_;
  Schedule::Working working_;
  Steps steps_;
  RowWeights weights_;
};

}  // namespace

absl::Status CheckGradients(const Shapes& shapes, const Gradients& gradients) {
  const auto check = [](std::string_view name, const Matrix& given, std::optional<DType> dtype,
                        int64_t rows, int64_t cols) {
    if (!dtype || (given.dtype == dtype && given.rows == rows && given.cols == cols &&
                   given.pitch() == cols)) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has shape [%d, %d] in %s, but must be [%d, %d] in %s, without gaps", name, given.rows,
        given.cols, NameOf(given.dtype), rows, cols, NameOf(*dtype)));
  };
  const auto& [wanted, head] = std::tie(shapes.wanted, shapes.head);
  return FirstError(
      {check("grad_input", gradients.input, wanted.grad_input, shapes.input_rows, head.hidden),
       check("grad_weight", gradients.head.weight, wanted.grad_weight, head.vocab,
             head.trained_columns()),
       check("grad_bias", gradients.head.bias,
             wanted.grad_bias ? std::optional(DType::kFloat32) : std::nullopt, head.vocab, 1)});
}

absl::Status Backward(Job& job, const Schedule& schedule, Queue& queue, const BackwardArgs& args,
                      Gradients& gradients) {
  ABSL_RETURN_IF_ERROR(CheckGradients(job.shapes(), gradients));
  Scratch kept(args.saved);
  job.Place(kept.TakeBytes(job.array_bytes()));
  const Schedule::Saved saved = schedule.LayOutSaved(job.shapes(), kept);
  Scratch memory(args.workspace);
  Scratch tiles(saved.tiles);
  const Schedule::Working working = schedule.LayOutBackward(job.shapes(), memory, tiles);
  return BackwardPass(job, schedule, queue, saved, working, args.upstream).Run(gradients);
}

}  // namespace lossd::kernels
