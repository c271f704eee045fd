// Turns the header of a Compute call into a plain, checked struct.

#ifndef LOSSD_SERVER_RPC_MESSAGES_DECODE_COMPUTE_H_
#define LOSSD_SERVER_RPC_MESSAGES_DECODE_COMPUTE_H_

#include "absl/status/statusor.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/state/state.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::server {

// Finds the heads and teachers among those that the tenant may use.
absl::StatusOr<CallSpec> DecodeHeader(const v1::ComputeHeader& header, State& state,
                                      Tenant& tenant);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_DECODE_COMPUTE_H_
