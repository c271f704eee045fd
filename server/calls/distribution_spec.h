#ifndef LOSSD_SERVER_CALLS_DISTRIBUTION_SPEC_H_
#define LOSSD_SERVER_CALLS_DISTRIBUTION_SPEC_H_

#include <cstdint>

#include "absl/status/status.h"
#include "lossd/kernels/operators/request.h"

namespace lossd::server {

// So that the labels and class weights fit one message, and so does a row.
inline constexpr int64_t kMaxDistributionLength = 1 << 20;
inline constexpr int64_t kMaxBlockBytes = 15 << 20;

// What the header of a call on full distributions asks for.
struct DistributionSpec : operators::DistributionRequest {
  int64_t first_row = 0;
  int64_t end_row = 0;
  int64_t block_rows = 0;
  int64_t piece_bytes = 0;

  // The server's own limits, and then Resolve.
  absl::Status Check();

  int64_t input_row_bytes() const {
    return student.row_bytes() + (teacher ? teacher->row_bytes() : 0);
  }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_DISTRIBUTION_SPEC_H_
