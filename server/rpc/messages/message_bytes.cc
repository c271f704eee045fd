#include "lossd/server/rpc/messages/message_bytes.h"

#include <cstdint>
#include <tuple>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/support/proto_buffer_reader.h"

namespace lossd::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;
using Traits = grpc::SerializationTraits<google::protobuf::Message>;

// Well above a call with the most sequences, each of which has three.
constexpr int64_t kMaxFields = 1 << 19;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// Adds the fields up to the input's limit to `count`, nested ones too, and stops past kMaxFields.
// False if they are malformed. No message of the protocol contains itself, so this ends.
bool CountFields(const Descriptor& type, CodedInputStream& input, int64_t& count) {
  while (input.BytesUntilLimit() > 0 && ++count <= kMaxFields) {
    const uint32_t tag = input.ReadTag();
    const uint32_t wire_type = tag & 7;
    uint64_t value = 0;
    if (wire_type == kFixed64 || wire_type == kFixed32) {
      if (!input.Skip(wire_type == kFixed64 ? 8 : 4)) return false;
      continue;
    }
    if (tag == 0 || (wire_type != kVarint && wire_type != kDelimited) ||
        !input.ReadVarint64(&value))
      return false;
    if (wire_type == kVarint) continue;
    if (value > static_cast<uint64_t>(input.BytesUntilLimit())) return false;
    const int length = static_cast<int>(value);
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    if (field != nullptr && field->message_type() != nullptr) {
      const CodedInputStream::Limit outer = input.PushLimit(length);
      if (!CountFields(*field->message_type(), input, count)) return false;
      input.PopLimit(outer);
      continue;
    }
    // A packed list of these can grow eightfold. Tokens and positions are int32.
    if (field != nullptr && field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) count += length;
    if (!input.Skip(length)) return false;
  }
  return true;
}

// A newer client's option must not pass as if it had been honoured.
absl::Status RefuseUnknownFields(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("field %d of %s is unknown to this server, which is version %s",
                        unknown.field(0).number(), message.GetTypeName(), LOSSD_VERSION));
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      ABSL_RETURN_IF_ERROR(RefuseUnknownFields(reflection.GetMessage(message, field)));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      ABSL_RETURN_IF_ERROR(RefuseUnknownFields(reflection.GetRepeatedMessage(message, field, i)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::Message& message) {
  int64_t fields = 0;
  bool well_formed = bytes.Valid();
  if (well_formed && bytes.Length() > kMaxFields) {
    grpc::ProtoBufferReader reader(&bytes);
    CodedInputStream input(&reader);
    std::ignore = input.PushLimit(static_cast<int>(bytes.Length()));
    well_formed = CountFields(*message.GetDescriptor(), input, fields);
  }
  if (fields > kMaxFields) {
    return absl::ResourceExhaustedError(absl::StrFormat("a %s has more fields than the limit of %d",
                                                        message.GetTypeName(), kMaxFields));
  }
  if (well_formed && Traits::Deserialize(&bytes, &message).ok())
    return RefuseUnknownFields(message);
  return absl::InvalidArgumentError(
      absl::StrFormat("a message is malformed: it is no %s", message.GetTypeName()));
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  CHECK(Traits::Serialize(message, &bytes, &owned).ok());
  return bytes;
}

}  // namespace lossd::server
