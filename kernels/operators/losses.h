// Losses on [rows, vocab] tensors. One call gives the loss and, if asked, its gradient.
// tensor.h has the rules for all operators, and docs/operators.md the formulas.

#ifndef LOSSD_KERNELS_OPERATORS_LOSSES_H_
#define LOSSD_KERNELS_OPERATORS_LOSSES_H_

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "absl/status/status.h"
#include "lossd/kernels/operators/tensor.h"

namespace lossd::operators {

inline constexpr int64_t kMaxVocab = 1 << 24;

enum class Reduction : uint8_t {
  kNone,       // As kSum, but `upstream` may have an entry for each row or element.
  kSum,        // Over the live rows.
  kBatchMean,  // The sum over the number of live rows. Not for cross-entropy.
  kMean,       // The sum over live rows times vocab; for cross-entropy, over the labels' weights.
};

// One row's results, before any reduction. An ignored row has these defaults.
struct RowLoss {
  float loss = 0;
  float z_loss = 0;         // The part of `loss` that is z-loss.
  int32_t prediction = -1;  // For cross-entropy, the argmax; the lowest index wins a tie.
};

struct LossTotals {
  double loss = 0;    // Reduced; 0 if no row is live.
  double z_loss = 0;  // The part of `loss` that is z-loss.
  int64_t live_rows = 0;
  // The rest are for cross-entropy.
  int64_t correct_rows = 0;     // Those whose prediction is their label.
  double label_weight = 0;      // The sum of the live labels' class weights.
  double class_weight_sum = 0;  // The sum of all class weights, under label smoothing.
};

// Student and teacher are log-probabilities. beta weights the teacher; 0 and 1 give the forward
// and the reverse KL divergence.
struct Jsd {
  double beta = 0.5;
};

// The student is log-probabilities. The teacher is probabilities, raised to at least eps inside the
// logarithm, or with log_target log-probabilities.
struct Kl {
  bool log_target = false;
  double eps = 1e-10;
  bool logits = false;  // The student is logits. Not with log_target.
};

// Student and teacher are probabilities.
struct Tvd {
  bool logits = false;  // Both are logits.
};

using Measure = std::variant<Jsd, Kl, Tvd>;

// Such a measure has no `elements`, and takes no `upstream` for each.
bool IsOfLogits(const Measure& measure);

struct DivergenceArgs {
  Measure measure;
  Reduction reduction = Reduction::kBatchMean;
  Input student;  // [rows, vocab]
  Input teacher;  // [rows, vocab]
  // [rows]. They only mask: a row whose label is ignore_index is not read.
  std::optional<std::span<const int64_t>> labels;
  int64_t ignore_index = -100;
  // Stands for the number of live rows in a mean, so that the parts of a batch add up.
  std::optional<double> denominator;
  // float32; multiplies the gradient. [], or under kNone also [rows] or [rows, vocab].
  std::optional<Input> upstream;

  std::optional<Output> grad;      // [rows, vocab], by the student.
  std::optional<Output> elements;  // [rows, vocab], the terms of the loss before any reduction.
  std::span<RowLoss> per_row;      // [rows]
  LossTotals* totals = nullptr;
};

absl::Status Divergence(const DivergenceArgs& args, Device device);

struct CrossEntropyArgs {
  double label_smoothing = 0;
  double z_loss = 0;  // Adds this times the squared log-sum-exp.
  std::optional<double> softcap;
  Reduction reduction = Reduction::kMean;
  Input logits;                     // [rows, vocab]
  std::span<const int64_t> labels;  // [rows]
  int64_t ignore_index = -100;
  // Naming a label that is out of range takes a copy to the host, and so waits for the stream.
  // Without the check nothing waits, and such a row's loss and gradient are NaN.
  bool check_labels = true;
  std::optional<std::span<const float>> class_weights;  // [vocab]
  // These stand for LossTotals' live_rows and label_weight in a mean. With class weights give both
  // or neither; without, only the first.
  std::optional<double> denominator;
  std::optional<double> label_weight;
  // float32; multiplies the gradient. [], or under kNone also [rows].
  std::optional<Input> upstream;

  std::optional<Output> grad;  // [rows, vocab]
  std::span<RowLoss> per_row;  // [rows]
  LossTotals* totals = nullptr;
};

absl::Status CrossEntropy(const CrossEntropyArgs& args, Device device);

// What check_labels does, for labels on the host.
absl::Status CheckLabels(std::span<const int64_t> labels, int64_t vocab, int64_t ignore_index);

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_LOSSES_H_
