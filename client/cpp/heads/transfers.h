// Tensors of a head's size, moved by row range over the pool. Each blocks, and retries until the
// deadline.

#ifndef LOSSD_CLIENT_HEADS_TRANSFERS_H_
#define LOSSD_CLIENT_HEADS_TRANSFERS_H_

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "lossd/client/tensor.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/accumulator.pb.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client::internal {

// Uploads a whole head, unless the server has it or another client is sending it. `bias` is
// float32, or empty.
absl::Status PutHead(Connections& connections, const v1::PutHeadHeader& header,
                     const PackedRows& weight, const PackedRows& bias, const Deadline& deadline,
                     const std::function<void(int64_t)>& progress = nullptr);

// Downloads a whole sum into `target`, [vocab, hidden] or [vocab], which gives the request its
// dtype and rows.
absl::Status ReadAccumulator(Connections& connections, v1::ReadAccumulatorRequest request,
                             const MutableTensorView& target, const Deadline& deadline);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_HEADS_TRANSFERS_H_
