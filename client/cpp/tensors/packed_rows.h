// Moves bytes between the caller's memory, which may have gaps and ignored rows, and the dense
// tensors of the wire. Sending copies nothing, and receiving copies once.

#ifndef LOSSD_CLIENT_TENSORS_PACKED_ROWS_H_
#define LOSSD_CLIENT_TENSORS_PACKED_ROWS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/tensor.h"
#include "lossd/client/tensors/row_selection.h"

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

// The selected rows of a checked view, addressed as if they lay end to end. Threads
// may use different ranges at once.
class PackedRows {
 public:
  PackedRows() = default;
  explicit PackedRows(const TensorView& view);
  PackedRows(const TensorView& view, RowSelection rows);

  int64_t bytes() const { return rows_.size() * row_bytes_; }

  // Blocks until the storage, if there is one, has the first row, or all.
  absl::Status AwaitFirst() const;
  absl::Status AwaitAll() const;

  // Visits the stretches of memory that make up a range, in order. It awaits nothing.
  void ForEachSpan(int64_t offset, int64_t size,
                   absl::FunctionRef<void(std::span<char>)> visit) const;

  // Memory that has no storage is lent through `lender`.
  absl::StatusOr<absl::Cord> Read(int64_t offset, int64_t size, Lender& lender) const;

  // Needs a view that was mutable. Also zeroes the rows that are not selected and lie next to what
  // it writes, so a selection of none needs one empty write. INTERNAL if `data` overruns the
  // tensor.
  absl::Status Write(int64_t offset, const absl::Cord& data) const;

  // The same rows in memory that they own and that does not change: these, or else a copy.
  absl::StatusOr<PackedRows> Snapshot() const;

  bool has_storage() const { return storage_ != nullptr; }
  bool IsSnapshot() const { return storage_ != nullptr && storage_->IsSnapshot(); }

  // The memory that such a snapshot holds.
  int64_t SnapshotBytes() const {
    return IsSnapshot() ? rows_.all_rows() * stride_bytes_ : bytes();
  }

 private:
  // From the range's first byte to its last, with any gaps.
  std::span<const char> Cover(int64_t offset, int64_t size) const;
  absl::Status Await(int64_t offset, int64_t size) const;

  char* data_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  RowSelection rows_;
  std::shared_ptr<Storage> storage_;
};

// Takes bytes [begin, end) of a tensor as a stream brings them, in order.
class Filling {
 public:
  Filling(const PackedRows& target, int64_t begin, int64_t end)
      : target_(target), next_(begin), end_(end) {}

  // Each is INVALID_ARGUMENT if the stream and the view differ in size.
  absl::Status Add(const absl::Cord& data);
  absl::Status CheckComplete() const;

 private:
  const PackedRows& target_;
  int64_t next_;
  int64_t end_;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TENSORS_PACKED_ROWS_H_
