// Moves bytes between the caller's memory, which may have gaps and ignored rows, and the dense
// tensors of the wire. Sending copies nothing, and receiving copies once.

#ifndef LOSSD_CLIENT_INTERNAL_PACKED_ROWS_H_
#define LOSSD_CLIENT_INTERNAL_PACKED_ROWS_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/internal/row_selection.h"
#include "lossd/client/tensor.h"

namespace lossd::client::internal {

inline constexpr int64_t kPieceBytes = 1 << 20;

// Lends memory to gRPC, which can outlive a call with it. Thread-safe.
class Lender {
 public:
  // Blocks until every Cord that was lent, and every copy of one, is gone.
  ~Lender() ABSL_LOCKS_EXCLUDED(mu_);

  absl::Cord Lend(std::string_view bytes) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Mutex mu_;
  int64_t loans_ ABSL_GUARDED_BY(mu_) = 0;
};

// The selected rows of a checked view, addressed as if they lay end to end. Does not own the
// memory. Threads may use different ranges at once.
class PackedRows {
 public:
  PackedRows() = default;
  explicit PackedRows(const TensorView& view);
  PackedRows(const TensorView& view, RowSelection rows);

  int64_t bytes() const { return rows_.size() * row_bytes_; }

  // Visits the stretches of memory that make up a range, in order.
  void ForEachSpan(int64_t offset, int64_t size,
                   absl::FunctionRef<void(std::span<char>)> visit) const;

  absl::Cord Read(int64_t offset, int64_t size, Lender& lender) const;

  // These two need a view that was mutable. INTERNAL if `data` overruns the tensor.
  absl::Status Write(int64_t offset, const absl::Cord& data) const;
  void ZeroOtherRows() const;

 private:
  char* data_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  RowSelection rows_;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_PACKED_ROWS_H_
