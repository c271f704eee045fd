// Every RPC but Compute and ComputeDistribution. Each blocks, and retries until the deadline, which
// comes from Connections::Begin.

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

// Uploads a whole head, by row range over the pool, unless the server has it or another client
// is sending it. `bias` is float32, or empty.
absl::Status PutHead(Connections& connections, const v1::PutHeadHeader& header,
                     const PackedRows& weight, const PackedRows& bias, absl::Time deadline);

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

// One attempt only.
absl::Status Prefetch(Connections& connections, const v1::PrefetchRequest& request,
                      absl::Time deadline);

absl::StatusOr<v1::ListTeachersResponse> ListTeachers(Connections& connections,
                                                      const v1::ListTeachersRequest& request,
                                                      absl::Time deadline);

// Asks for a name, and perhaps a version, until it is there. After `until`: NOT_FOUND, or
// FAILED_PRECONDITION if the name has only other versions.
absl::StatusOr<v1::TeacherInfo> FindTeacher(Connections& connections, const v1::TeacherRef& ref,
                                            absl::Time until, absl::Time deadline);

absl::StatusOr<v1::DropTeacherResponse> DropTeacher(Connections& connections,
                                                    const v1::DropTeacherRequest& request,
                                                    absl::Time deadline);

absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(Connections& connections,
                                                        absl::Time deadline);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_RPC_H_
