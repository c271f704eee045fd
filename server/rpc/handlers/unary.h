// The RPCs that have one request and one response. They may wait for a store's lock.

#ifndef LOSSD_SERVER_RPC_HANDLERS_UNARY_H_
#define LOSSD_SERVER_RPC_HANDLERS_UNARY_H_

#include "absl/status/status.h"
#include "lossd/server/state/state.h"
#include "lossd/v1/service.pb.h"

namespace lossd::server {

absl::Status Answer(State& state, Tenant& tenant, const v1::ClaimHeadRequest& request,
                    v1::ClaimHeadResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::ListHeadsRequest& request,
                    v1::ListHeadsResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::DropHeadRequest& request,
                    v1::DropHeadResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::DropAccumulatorRequest& request,
                    v1::DropAccumulatorResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::PrefetchRequest& request,
                    v1::PrefetchResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::ListTeachersRequest& request,
                    v1::ListTeachersResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::DropTeacherRequest& request,
                    v1::DropTeacherResponse& response);
absl::Status Answer(State& state, Tenant& tenant, const v1::GetServerInfoRequest& request,
                    v1::GetServerInfoResponse& response);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_HANDLERS_UNARY_H_
