// Every failure is INVALID_ARGUMENT.

#ifndef LOSSD_CLIENT_INTERNAL_REQUEST_CHECKS_H_
#define LOSSD_CLIENT_INTERNAL_REQUEST_CHECKS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "lossd/client/request.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::client::internal {

// The heads, the hidden states and the gradients' views, against each other.
absl::Status CheckLargeTensors(const Request& request);

// The views for the gradients of a head with this weight.
absl::Status CheckHeadGradients(const v1::TensorSpec& weight,
                                const std::optional<MutableTensorView>& grad_weight,
                                const std::optional<MutableTensorView>& grad_bias);

absl::Status CheckOnePerRow(std::string_view name, int64_t entries, int64_t rows);

// They cut `count` rows or tokens, as `unit` says, into sequences.
absl::Status CheckOffsets(std::span<const int64_t> offsets, std::string_view unit, int64_t count);

// Each label is ignored or within the vocabulary. The request must have passed CheckLargeTensors.
absl::Status CheckLabels(std::string_view name, std::span<const int64_t> labels,
                         const Request& request);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_REQUEST_CHECKS_H_
