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
class Ledger;
class Operation;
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

  // Downloads the sums, frees them, and begins the next step.
  //
  // DATA_LOSS if the server does not hold exactly the expected contributions. The step is then
  // lost, and the next has begun. After any other error the read can be repeated.
  absl::Status Read(const ReadOptions& options) const;

  // Frees the sums unread, as for a step that is skipped. The next step begins even on failure.
  absl::Status Discard() const;

  // Begins the next step, and leaves this one's sums to the process that reads them.
  absl::Status NextStep() const;

 private:
  friend class Client;
  friend class internal::Operation;

  explicit Accumulator(std::shared_ptr<internal::Ledger> ledger) : ledger_(std::move(ledger)) {}

  std::shared_ptr<internal::Ledger> ledger_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_ACCUMULATOR_H_
