#ifndef LOSSD_SERVER_RPC_MESSAGES_DECODE_DISTRIBUTION_H_
#define LOSSD_SERVER_RPC_MESSAGES_DECODE_DISTRIBUTION_H_

#include <string>

#include "absl/status/statusor.h"
#include "lossd/server/calls/distribution_spec.h"
#include "lossd/v1/distribution.pb.h"

namespace lossd::server {

// "distribution_jsd" and so on; "unknown" if none is set.
std::string LossName(const v1::DistributionObjective& objective);

// The result has yet to be resolved.
absl::StatusOr<DistributionSpec> DecodeHeader(const v1::DistributionHeader& header);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_DECODE_DISTRIBUTION_H_
