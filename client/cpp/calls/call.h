// A Compute call in the terms of the protocol: ignored rows are gone, and everything is bytes.

#ifndef LOSSD_CLIENT_CALLS_CALL_H_
#define LOSSD_CLIENT_CALLS_CALL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "lossd/client/heads/head_source.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::client::internal {

// Owns only the memory of tensors that have a Storage.
struct Call {
  // Those of its teachers by name, if it has any.
  const v1::TeacherTokens& tokens() const {
    return (header.has_states() ? header.states() : header.teacher_states()).tokens();
  }

  int64_t SnapshotBytes() const {
    int64_t bytes = static_cast<int64_t>(header.ByteSizeLong());
    for (const auto& [input, rows] : inputs) bytes += rows.SnapshotBytes();
    return bytes;
  }

  v1::ComputeHeader header;  // All but its lanes, which are the exchange's choice.
  std::map<v1::Input, PackedRows> inputs;
  std::map<v1::Output, PackedRows> outputs;
  std::vector<std::shared_ptr<HeadSource>> heads;  // To upload again if the server has lost them.
};

// What comes back besides gradients.
struct Reply {
  v1::Summary summary;
  std::vector<v1::Series> series;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_CALL_H_
