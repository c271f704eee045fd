// Every RPC but Compute. Each blocks, and retries until the deadline, which comes from
// Connections::Begin.

#ifndef LOSSD_CLIENT_INTERNAL_RPC_H_
#define LOSSD_CLIENT_INTERNAL_RPC_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lossd/client/internal/connections.h"
#include "lossd/client/internal/packed_rows.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/service.pb.h"

namespace lossd::client::internal {

// Uploads a whole head, by row range over the pool. `bias` is float32, or empty.
absl::Status PutHead(Connections& connections, const v1::HeadSpec& spec, const PackedRows& weight,
                     const PackedRows& bias, absl::Time deadline);

// Downloads a whole sum into `target`, [vocab, hidden] or [vocab], by row range over the pool.
// The request's dtype and rows are filled in from `target`.
absl::Status ReadAccumulator(Connections& connections, v1::ReadAccumulatorRequest request,
                             const MutableTensorView& target, absl::Time deadline);

absl::StatusOr<v1::ListHeadsResponse> ListHeads(Connections& connections,
                                                const v1::ListHeadsRequest& request,
                                                absl::Time deadline);

absl::StatusOr<v1::DropHeadResponse> DropHead(Connections& connections,
                                              const v1::DropHeadRequest& request,
                                              absl::Time deadline);

absl::StatusOr<v1::DropAccumulatorResponse> DropAccumulator(
    Connections& connections, const v1::DropAccumulatorRequest& request, absl::Time deadline);

absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(Connections& connections,
                                                        absl::Time deadline);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_RPC_H_
