// Messages to and from gRPC's buffers. The server parses requests itself, on a worker and once the
// caller is known, because a parsed message can be many times the size of its bytes.

#ifndef LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_
#define LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "lossd/server/base/memory_budget.h"

namespace lossd::server {

// Keeps the requests that are parsed at any time within a budget. Thread-safe.
class Parser {
 public:
  explicit Parser(int64_t budget_bytes);

  // Works out from the bytes what the message will take, and waits until other threads have left
  // that much. Hold the result for as long as the message, and wait for no client or task
  // meanwhile. A Cord field shares the buffer's memory.
  //
  // INVALID_ARGUMENT if the bytes are malformed, or hold a field that this server does not know.
  // RESOURCE_EXHAUSTED, before anything is allocated, if they hold too many fields or cannot fit.
  absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

 private:
  MemoryBudget budget_;
};

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_
