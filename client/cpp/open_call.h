#ifndef LOSSD_CLIENT_OPEN_CALL_H_
#define LOSSD_CLIENT_OPEN_CALL_H_

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "lossd/client/request.h"
#include "lossd/client/tensor.h"

namespace lossd::client {

// A call whose loss and grad_input are known, and whose head gradient waits for the upstream
// gradient. From Client::Forward. One thread at a time may use it.
//
// Meanwhile the server keeps what it needs, if it has room and until the call expires; otherwise
// Backward sends the rows again. So the hidden states must stay as they are, and the views of
// grad_weight and grad_bias valid, until the call has had its Backward or been closed.
class OpenCall {
 public:
  OpenCall(OpenCall&&) = default;
  OpenCall& operator=(OpenCall&&) = default;

  // The request's grad_input has been written, for an upstream gradient of 1. Scaling it is left
  // to the caller.
  const Result& result() const { return result_; }

  // Writes the request's grad_weight and grad_bias times `scale`, or adds them to the current step
  // of its accumulator. `row_scales`, one for each row, multiply the terms of a loss that is a sum
  // over rows. Blocks, and closes the call unless `row_scales` is invalid.
  absl::Status Backward(double scale = 1,
                        const std::optional<TensorView>& row_scales = std::nullopt);

  // Frees the server's part without a head gradient, as destruction does.
  void Close() { operation_.reset(); }

 private:
  friend class Client;

  OpenCall(std::shared_ptr<internal::Operation> operation, Result result)
      : operation_(std::move(operation)), result_(std::move(result)) {}

  std::shared_ptr<internal::Operation> operation_;  // Null once closed.
  Result result_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_OPEN_CALL_H_
