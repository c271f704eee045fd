#ifndef LOSSD_SERVER_RPC_RAW_SERVICE_H_
#define LOSSD_SERVER_RPC_RAW_SERVICE_H_

#include <deque>
#include <functional>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"

namespace lossd::server {

using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// A service whose methods are all streams of bytes both ways, as they are on the wire. gRPC would
// receive the request of any other kind of method before the server could see who sends it.
class RawService : public grpc::Service {
 protected:
  // `path` is /SERVICE/METHOD. `start` runs on a thread of gRPC's, and must not block.
  void Add(std::string path, std::function<RawReactor*(grpc::CallbackServerContext*)> start);

 private:
  std::deque<std::string> paths_;  // gRPC points into them.
};

// Ends an RPC without reading from it.
RawReactor* FinishWithoutReading(const grpc::Status& status, const grpc::ByteBuffer& response = {});

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_RAW_SERVICE_H_
