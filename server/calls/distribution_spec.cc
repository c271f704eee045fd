#include "lossd/server/calls/distribution_spec.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::server {

absl::Status DistributionSpec::Check() {
  if (std::max(student.rows, student.cols) > kMaxDistributionLength) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("student has shape [%d, %d], past the limit of %d for either axis",
                        student.rows, student.cols, kMaxDistributionLength));
  }
  ABSL_RETURN_IF_ERROR(Resolve());
  if (first_row < 0 || first_row > end_row || end_row > student.rows) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rows is [%d, %d), but must be a part of [0, %d)", first_row, end_row, student.rows));
  }
  const int64_t most = std::min(kMaxBlockRows, kMaxBlockBytes / input_row_bytes());
  if (block_rows < 1 || block_rows > most) {
    return absl::InvalidArgumentError(
        absl::StrFormat("block_rows is %d, but must be in [1, %d]", block_rows, most));
  }
  block_rows = std::min(block_rows, end_row - first_row);
  return absl::OkStatus();
}

}  // namespace lossd::server
