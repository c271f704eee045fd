// Runs a Handler under the rules of gRPC's callback API: one read and one write at a time, nothing
// that blocks in a reaction, and Finish once, with no write pending.

#ifndef LOSSD_SERVER_RPC_STREAM_H_
#define LOSSD_SERVER_RPC_STREAM_H_

#include <functional>
#include <memory>
#include <set>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/raw_service.h"

namespace lossd::server {

using RawHandler = Handler<grpc::ByteBuffer, grpc::ByteBuffer>;

// Owns the streams until gRPC is done with them. Thread-safe.
class OpenStreams {
 public:
  struct Rpc {
    bool streams_requests;  // If not, only the first is read.
    std::function<std::unique_ptr<RawHandler>(std::function<void()> wake)> make_handler;
    // Asked at each tick, so that a token that is withdrawn ends its streams.
    std::function<absl::Status()> still_allowed;
  };

  explicit OpenStreams(State& state) : state_(state) {}

  // Past --max_streams the stream tells its client to retry.
  RawReactor* Start(grpc::CallbackServerContext& context, Rpc rpc) ABSL_LOCKS_EXCLUDED(mu_);

  // Ends the streams whose clients have stalled.
  void Tick() ABSL_LOCKS_EXCLUDED(mu_);

  int64_t size() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Stream;

  void Remove(const std::shared_ptr<Stream>& stream) ABSL_LOCKS_EXCLUDED(mu_);

  State& state_;
  mutable absl::Mutex mu_;
  std::set<std::shared_ptr<Stream>> streams_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STREAM_H_
