// A Compute call in the terms of the protocol: ignored rows are gone, and everything is bytes.

#ifndef LOSSD_CLIENT_INTERNAL_CALL_H_
#define LOSSD_CLIENT_INTERNAL_CALL_H_

#include <map>
#include <vector>

#include "lossd/client/internal/packed_rows.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::client::internal {

// Owns none of the tensors' memory.
struct Call {
  v1::ComputeHeader header;  // All but its lanes, which are the exchange's choice.
  std::map<v1::Input, PackedRows> inputs;
  std::map<v1::Output, PackedRows> outputs;
};

// What comes back besides gradients.
struct Reply {
  v1::Summary summary;
  std::vector<v1::Series> series;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_CALL_H_
