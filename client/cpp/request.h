// What a loss takes and what it returns. docs/losses.md says which loss uses which.

#ifndef LOSSD_CLIENT_REQUEST_H_
#define LOSSD_CLIENT_REQUEST_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "lossd/client/accumulator.h"
#include "lossd/client/head.h"
#include "lossd/client/teacher.h"
#include "lossd/client/tensor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/v1/compute.pb.h"
#include "lossd/v1/objective.pb.h"

namespace lossd::client {

// Only objective, hidden and head are required. What the objective has no use for is refused.
struct Request {
  v1::Objective objective;

  // [rows, hidden] or [sequences, length, hidden], in the head's dtype. Sent without a copy.
  TensorView hidden;
  std::optional<Head> head;
  std::optional<TensorView> teacher_hidden;  // The same for a teacher or reference model.
  std::optional<Head> teacher_head;

  // One for each row, in any shape. Integers are int32 or int64, the rest any floating-point type.
  std::optional<TensorView> labels;  // Row i is scored against label i, with no shift.
  std::optional<TensorView> nll_labels;
  std::optional<TensorView> row_weights;
  std::optional<TensorView> entropy_weights;
  std::optional<TensorView> reference_log_probs;
  std::optional<TensorView> old_log_probs;
  std::optional<TensorView> sampling_ratios;

  // [sequences + 1], rising from 0 to rows. Default: the first axis of a hidden with three.
  std::optional<TensorView> sequence_offsets;

  // One for each sequence.
  std::optional<TensorView> reference_sequence_log_probs;
  std::optional<TensorView> desirable;
  std::optional<TensorView> kl_baseline;
  std::optional<TensorView> advantages;
  std::optional<TensorView> sequence_sampling_ratios;

  std::optional<TensorView> class_weights;  // [vocab]

  v1::Denominators denominators;         // In place of the call's own counts.
  int64_t ignore_index = -100;           // The label of a row that is not sent.
  bool cut_vocab = false;                // Cuts vocabularies that differ to their shared prefix.
  std::optional<double> upstream_scale;  // Multiplies every gradient, but not the loss.

  // Where to write the gradients, each in any floating-point type. Those left out are not
  // computed. They must not overlap an input, and hold nothing of use after a failure.
  std::optional<MutableTensorView> grad_input;   // Shaped like hidden; zero in ignored rows.
  std::optional<MutableTensorView> grad_weight;  // [vocab, hidden]
  std::optional<MutableTensorView> grad_bias;    // [vocab]

  // In place of grad_weight and grad_bias: adds both to a sum on the server.
  std::optional<Accumulator> accumulator;

  std::optional<absl::Duration> timeout;  // Default: the client's.

  // Teachers by name, in place of teacher_hidden and teacher_head.
  std::optional<TeacherTokens> teacher_tokens;
  // For each row, the entry of input_ids, taken end to end, whose state it takes. Default: row i
  // takes entry i. A row at a padded entry must be ignored.
  std::optional<TensorView> teacher_positions;

  // Or a teacher's top k, [rows, k] or [sequences, length, k]: its tokens, with -1 to fill a row,
  // and their log-probabilities at the loss's temperature. All other tokens count as one class.
  std::optional<TensorView> teacher_top_ids;
  std::optional<TensorView> teacher_top_log_probs;

  // "exact" (default), or "fast" for gradients partly in fp8; see docs/losses.md.
  std::optional<std::string> precision;

  // Which of the head's gradients go to the accumulator.
  bool accumulate_weight = true;
  bool accumulate_bias = true;  // If it has a bias.

  // Scores the one teacher of teacher_tokens itself, with no hidden, no head and no gradients.
  bool teacher_alone = false;

  // For a teacher with another tokenizer; see docs/losses.md. The first two have an entry for each
  // of the student's and the teacher's tokens, and the others one for each row.
  std::optional<TensorView> classes;
  std::optional<TensorView> teacher_classes;
  std::optional<TensorView> span_positions;
  std::optional<TensorView> span_weights;
  std::optional<TensorView> span_log_probs;
};

using kernels::Metric;
using kernels::Values;

// The engine's result: loss, live_rows, metrics, per_row and per_sequence.
struct Result : kernels::LossResult {
  v1::Timings timings;  // The server's, for the attempt that succeeded.
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_REQUEST_H_
