#ifndef LOSSD_SERVER_CALLS_DISTRIBUTION_CALL_H_
#define LOSSD_SERVER_CALLS_DISTRIBUTION_CALL_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/operators/losses.h"
#include "lossd/server/base/download.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/base/outcome.h"
#include "lossd/server/calls/distribution_spec.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// A loss on full distributions. The device holds one block of rows, which is scored and handed out
// before the next takes its place, so memory does not grow with the batch. Its work is too brief to
// need the scheduler. Not thread-safe.
class DistributionCall {
 public:
  // Checks the spec and queues the call for its memory. `wake` is called once that is granted, in
  // any thread, and must not block.
  static absl::StatusOr<std::unique_ptr<DistributionCall>> Open(State& state, const Tenant& tenant,
                                                                DistributionSpec spec,
                                                                std::function<void()> wake);

  const DistributionSpec& spec() const { return spec_; }

  // Takes up the memory, if it has been granted and that has not been done.
  absl::Status Admit();

  // A stream reads one message ahead, so up to two blocks wait.
  bool wants_input() const { return admitted_at_ && waiting_.empty(); }

  // Checks the next block, and has it wait.
  absl::Status Receive(absl::Cord student, absl::Cord teacher);

  // INVALID_ARGUMENT if rows are missing.
  absl::Status EndInput();

  // Whether a block waits, and the previous one's results have been taken.
  bool can_score() const { return !waiting_.empty() && !grad_.has_piece() && !terms_.has_piece(); }

  // Blocks for the copy and the kernel. The larger results then wait in the two downloads.
  absl::StatusOr<std::vector<operators::RowLoss>> Score();

  Download& grad() { return grad_; }
  Download& terms() { return terms_; }

  // Null until the input has ended and every block has been scored. It has no series.
  const Outcome* outcome() const {
    return input_ended_ && waiting_.empty() && admitted_at_ ? &outcome_ : nullptr;
  }

  bool admitted() const { return admitted_at_.has_value(); }

 private:
  struct Block {
    int64_t first_row;
    absl::Cord student, teacher;
  };

  // Where things are in the device's buffer. The totals are at 0, and the rows' results follow
  // them.
  struct Layout {
    explicit Layout(const DistributionSpec& spec);

    int64_t upstream, labels, class_weights, student, teacher, grad, terms, bytes;
  };

  DistributionCall(State& state, DistributionSpec spec);

  int64_t HostBytes() const;
  absl::Status Launch(int64_t first_row, int64_t rows, operators::Device device) const;

  template <typename T = std::byte>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(buffer_.get() + offset);
  }

  State& state_;
  const DistributionSpec spec_;
  const Layout layout_;
  const std::shared_ptr<std::atomic<bool>> granted_ = std::make_shared<std::atomic<bool>>(false);
  Reservation on_host_;
  Reservation on_device_;
  kernels::Buffer buffer_;  // After its reservation, so that it is freed first.
  const absl::Time opened_at_;
  std::optional<absl::Time> admitted_at_;
  int64_t next_row_;
  bool input_ended_ = false;
  std::deque<Block> waiting_;
  Download grad_;
  Download terms_;
  Outcome outcome_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_DISTRIBUTION_CALL_H_
