// Every failure is INVALID_ARGUMENT.

#ifndef LOSSD_CLIENT_CALLS_REQUEST_CHECKS_H_
#define LOSSD_CLIENT_CALLS_REQUEST_CHECKS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "lossd/client/request.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::client::internal {

// The heads, the hidden states and the gradients' views, against each other.
absl::Status CheckLargeTensors(const Request& request);

// The views for the gradients of this head.
absl::Status CheckHeadGradients(const v1::HeadSpec& head,
                                const std::optional<MutableTensorView>& grad_weight,
                                const std::optional<MutableTensorView>& grad_bias);

// The vocabulary that labels must be in. Nothing if the head does not fit the hidden states, which
// is for the server to explain: the labels would only seem to be at fault. The request must have
// passed CheckLargeTensors.
std::optional<int64_t> VocabOf(const Request& request);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_REQUEST_CHECKS_H_
