// Messages to and from gRPC's buffers. The server parses requests itself, on a worker and once the
// caller is known, because a parsed message can be many times the size of its bytes.

#ifndef LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_
#define LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"

namespace lossd::server {

// INVALID_ARGUMENT if the bytes are malformed, or hold a field that this server does not know.
// RESOURCE_EXHAUSTED, before anything is allocated, if they hold too many fields. A Cord field
// shares the buffer's memory.
absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::Message& message);

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_MESSAGES_MESSAGE_BYTES_H_
