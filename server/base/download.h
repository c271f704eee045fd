#ifndef LOSSD_SERVER_BASE_DOWNLOAD_H_
#define LOSSD_SERVER_BASE_DOWNLOAD_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/matrix.h"

namespace lossd::server {

// Device memory on its way to a client, handed out in pieces as it becomes ready.
class Download {
 public:
  struct Piece {
    kernels::Matrix source;  // One row.
    kernels::DType wire_dtype;
    int64_t wire_offset;

    // Blocks for the copy. Rounding is done on the host, where it waits for no kernel.
    absl::StatusOr<absl::Cord> Read(kernels::Backend& backend) const;
  };

  Download() = default;

  // `source` is float32 unless it has the wire's dtype.
  Download(const kernels::Matrix& source, kernels::DType wire_dtype)
      : source_{source.data, source.dtype, source.rows * source.cols, 1},
        row_size_(source.cols),
        wire_dtype_(wire_dtype) {}

  void SetRowsReady(int64_t rows) { ready_ = rows * row_size_; }
  void SetAllReady() { ready_ = source_.rows; }

  bool has_piece() const { return taken_ < ready_; }
  bool all_taken() const { return taken_ == source_.rows; }

  // At most `wire_bytes`. Requires has_piece().
  Piece Take(int64_t wire_bytes);

 private:
  kernels::Matrix source_;  // As one column.
  int64_t row_size_ = 0;
  kernels::DType wire_dtype_ = kernels::DType::kFloat32;
  int64_t ready_ = 0;
  int64_t taken_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_DOWNLOAD_H_
