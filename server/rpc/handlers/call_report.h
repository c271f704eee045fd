// How a loss's call is reported, to its client and to the operator, whichever RPC it came by.

#ifndef LOSSD_SERVER_RPC_HANDLERS_CALL_REPORT_H_
#define LOSSD_SERVER_RPC_HANDLERS_CALL_REPORT_H_

#include <string_view>

#include "absl/status/status.h"
#include "lossd/server/base/outcome.h"
#include "lossd/server/state/state.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::server {

void EncodeSummary(const Outcome& outcome, v1::Summary& summary);

// Logs a call that failed and, under --log_calls, any other. `call` names it.
void LogCall(std::string_view call, std::string_view loss, const Tenant& tenant,
             const absl::Status& status);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_HANDLERS_CALL_REPORT_H_
