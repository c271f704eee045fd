#ifndef LOSSD_CLIENT_TRANSPORT_RPC_H_
#define LOSSD_CLIENT_TRANSPORT_RPC_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "grpcpp/client_context.h"
#include "lossd/client/transport/connections.h"
#include "lossd/client/transport/parallel.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::client::internal {

using Stub = v1::LossService::Stub;

// Fewer messages than by default, each within gRPC's default limit.
inline constexpr int kDownloadPieceBytes = 3 << 20;

// What one RPC needs: a connection, the token, and an end at the deadline.
class Rpc {
 public:
  // On the next connection in turn, unless it is given one.
  Rpc(Connections& connections, const Deadline& deadline,
      std::shared_ptr<grpc::Channel> channel = nullptr);

  Stub& stub() { return stub_; }
  grpc::ClientContext* context() { return &context_; }

  // Thread-safe, and works before the RPC has started too.
  void Cancel() { context_.TryCancel(); }

  // The status with which it ended, with the kRetryAfterMs trailer as a payload. A timeout names
  // the server and the limit.
  absl::Status ToStatus(const grpc::Status& status) const;

 private:
  const std::string server_;
  const Deadline deadline_;
  Stub stub_;
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> on_caller_;
  std::stop_callback<std::function<void()>> on_client_;
};

template <typename Request, typename Response>
using Unary = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

// Blocks, and retries until the deadline.
template <typename Request, typename Response>
absl::StatusOr<Response> CallUnary(Connections& connections, Unary<Request, Response> method,
                                   const Request& request, const Deadline& deadline) {
  Response response;
  ABSL_RETURN_IF_ERROR(connections.Retry(deadline, [&] {
    Rpc rpc(connections, deadline);
    return rpc.ToStatus((rpc.stub().*method)(rpc.context(), request, &response));
  }));
  return response;
}

// The same, as an operation of its own.
template <typename Request, typename Response>
absl::StatusOr<Response> CallUnary(Connections& connections, Unary<Request, Response> method,
                                   const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections.Begin());
  return CallUnary(connections, method, request, deadline);
}

// One attempt at a download, which gives each message to `take`.
template <typename Request, typename Response>
absl::Status CallReader(Connections& connections,
                        std::unique_ptr<grpc::ClientReader<Response>> (Stub::*method)(
                            grpc::ClientContext*, const Request&),
                        const Request& request, const Deadline& deadline, auto take) {
  Rpc rpc(connections, deadline);
  const auto reader = (rpc.stub().*method)(rpc.context(), request);
  absl::Status taken;
  for (Response response; taken.ok() && reader->Read(&response);) taken = take(response);
  if (!taken.ok()) rpc.Cancel();
  taken.Update(rpc.ToStatus(reader->Finish()));
  return taken;
}

// Cuts `rows` into a range for each connection that their `bytes` are worth, and moves all at once.
inline absl::Status OverThePool(Connections& connections, int64_t rows, int64_t bytes,
                                absl::FunctionRef<absl::Status(const v1::RowRange&)> move) {
  const auto parts = static_cast<int>(std::clamp<int64_t>(rows, 1, connections.StreamsFor(bytes)));
  return ForEachRange(rows, parts, [&](int64_t begin, int64_t end) {
    v1::RowRange range;
    range.set_begin(begin);
    range.set_end(end);
    return move(range);
  });
}

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_RPC_H_
