#ifndef LOSSD_CLIENT_ACCUMULATOR_H_
#define LOSSD_CLIENT_ACCUMULATOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "lossd/client/tensor.h"

namespace lossd::client {

namespace internal {
class Operation;
class StepSum;
}  // namespace internal

struct ReadOptions {
  // Where to write the sums, each in any floating-point type. At least one is required.
  std::optional<MutableTensorView> grad_weight;  // [vocab, hidden]
  std::optional<MutableTensorView> grad_bias;    // [vocab]
  // The number of contributions from all processes. Default: this one's.
  std::optional<int64_t> expected;
};

// Adds up grad_weight and grad_bias in float32 on the server, one optimizer step at a time. From
// Client::NewAccumulator. Copies refer to the same sum. Thread-safe.
//
// Name it in each request of a step, and then end the step with Read, Discard or NextStep. Each of
// those first waits for the calls that are running. Processes that share a sum must keep their
// steps in line, and the one that reads must have contributed, in this step or an earlier one.
class Accumulator {
 public:
  // The calls that this process has sent in this step, less those that were surely refused.
  int64_t contributions() const;

  // Downloads the sums, frees them, and begins the next step. If the server has lost some of this
  // process's calls, it sends them again; see Options::replay_bytes.
  //
  // DATA_LOSS if the server then still does not hold exactly the expected contributions. The step
  // is lost, and the next has begun. After any other error the read can be repeated.
  absl::Status Read(const ReadOptions& options) const;

  // The next two do not end the step. They are for a trainer that reads while it still
  // computes, or whose processes recover a shared sum together.

  // Downloads the sums as they are; DATA_LOSS unless they have exactly the expected contributions.
  absl::Status Peek(const ReadOptions& options) const;

  // Frees the sums, sends this process's calls again to sums of their own, and downloads those.
  // DATA_LOSS if they cannot be sent again.
  absl::Status Replay(const ReadOptions& options) const;

  // Frees the sums unread, as for a step that is skipped. The next step begins even on failure.
  absl::Status Discard() const;

  // Begins the next step, and leaves this one's sums to the process that reads them.
  absl::Status NextStep() const;

 private:
  friend class Client;
  friend class internal::Operation;

  explicit Accumulator(std::shared_ptr<internal::StepSum> sum) : sum_(std::move(sum)) {}

  std::shared_ptr<internal::StepSum> sum_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_ACCUMULATOR_H_
