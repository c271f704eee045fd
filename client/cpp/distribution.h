// What a loss on full distributions takes. docs/operators.md has the formulas, and the reason to
// prefer a Request wherever the logits come from a linear head.

#ifndef LOSSD_CLIENT_DISTRIBUTION_H_
#define LOSSD_CLIENT_DISTRIBUTION_H_

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/distribution.pb.h"

namespace lossd::client {

struct DistributionRequest {
  v1::DistributionObjective objective;

  // [rows, vocab] or [sequences, length, vocab], each in any floating-point type, and sent without
  // a copy. The objective says whether they are logits, log-probabilities or probabilities.
  TensorView student;
  std::optional<TensorView> teacher;

  // One int32 or int64 for each row. Cross-entropy needs them; in other losses they only mask.
  std::optional<TensorView> labels;
  std::optional<TensorView> class_weights;  // [vocab]

  v1::Denominators denominators;         // In place of the call's own counts.
  int64_t ignore_index = -100;           // The label of a row that is not sent.
  std::optional<double> upstream_scale;  // Multiplies the gradient, but not the loss.

  // Where to write results of the student's shape, each in any floating-point type, and zero in
  // ignored rows. They must not overlap an input, and hold nothing of use after a failure.
  std::optional<MutableTensorView> grad;
  std::optional<MutableTensorView> elements;  // A divergence's terms, before any reduction.

  std::optional<absl::Duration> timeout;  // Default: the client's.
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_DISTRIBUTION_H_
