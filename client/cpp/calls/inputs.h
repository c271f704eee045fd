#ifndef LOSSD_CLIENT_CALLS_INPUTS_H_
#define LOSSD_CLIENT_CALLS_INPUTS_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "lossd/client/request.h"

namespace lossd::client::internal {

// One of a request's inputs besides hidden states. The protocol calls it INPUT_ and its name.
struct SmallInput {
  enum Extent : uint8_t { kPerRow, kSeveralPerRow, kOther };

  std::string_view name;
  std::optional<TensorView> Request::* view;
  Extent extent = kOther;
};

inline constexpr SmallInput kSmallInputs[] = {
    {"labels", &Request::labels, SmallInput::kPerRow},
    {"nll_labels", &Request::nll_labels, SmallInput::kPerRow},
    {"row_weights", &Request::row_weights, SmallInput::kPerRow},
    {"entropy_weights", &Request::entropy_weights, SmallInput::kPerRow},
    {"reference_log_probs", &Request::reference_log_probs, SmallInput::kPerRow},
    {"old_log_probs", &Request::old_log_probs, SmallInput::kPerRow},
    {"sampling_ratios", &Request::sampling_ratios, SmallInput::kPerRow},
    {"span_positions", &Request::span_positions, SmallInput::kPerRow},
    {"span_weights", &Request::span_weights, SmallInput::kPerRow},
    {"span_log_probs", &Request::span_log_probs, SmallInput::kPerRow},
    {"teacher_top_ids", &Request::teacher_top_ids, SmallInput::kSeveralPerRow},
    {"teacher_top_log_probs", &Request::teacher_top_log_probs, SmallInput::kSeveralPerRow},
    {"sequence_offsets", &Request::sequence_offsets},
    {"reference_sequence_log_probs", &Request::reference_sequence_log_probs},
    {"desirable", &Request::desirable},
    {"kl_baseline", &Request::kl_baseline},
    {"advantages", &Request::advantages},
    {"sequence_sampling_ratios", &Request::sequence_sampling_ratios},
    {"class_weights", &Request::class_weights},
    {"classes", &Request::classes},
    {"teacher_classes", &Request::teacher_classes},
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_INPUTS_H_
