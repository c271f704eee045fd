#include "lossd/server/rpc/messages/message_bytes.h"

#include <climits>
#include <cstdint>
#include <memory>
#include <tuple>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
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

// For a field's own object, the pointer to it, and the allocator's header.
constexpr int64_t kBytesPerField = 128;

// A message that takes less, such as a tensor's piece, does not queue behind a large one. There is
// at most one for each worker thread.
constexpr int64_t kUncountedBytes = 16 << 10;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

struct Size {
  int64_t fields = 0;
  int64_t content_bytes = 0;  // Of strings and packed lists.
};

bool MeasureFields(const Descriptor& type, CodedInputStream& input, Size& size);

// Likewise for the contents of one length-delimited field, which is null if it is unknown.
bool MeasureContents(const FieldDescriptor* field, CodedInputStream& input, Size& size) {
  if (field != nullptr && field->message_type() != nullptr) {
    return MeasureFields(*field->message_type(), input, size);
  }
  if (field != nullptr && field->is_packable()) {  // The protocol's lists are of varints.
    int64_t count = 0;
    for (uint64_t value = 0; input.BytesUntilLimit() > 0; ++count) {
      if (!input.ReadVarint64(&value)) return false;
    }
    // A list grows by doubling, and its handler copies it.
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
      size.content_bytes += 3 * count * int64_t{sizeof(int32_t)};
    } else {
      size.fields += count;
    }
    return true;
  }
  const bool shared = field != nullptr && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING &&
                      field->cpp_string_type() == FieldDescriptor::CppStringType::kCord;
  // A string's handler copies it too.
  if (!shared) size.content_bytes += 2 * int64_t{input.BytesUntilLimit()};
  return input.Skip(input.BytesUntilLimit());
}

// Adds the fields up to the input's limit to `size`, nested ones too, and stops past kMaxFields.
// False if they are malformed. No message of the protocol contains itself, so this ends.
bool MeasureFields(const Descriptor& type, CodedInputStream& input, Size& size) {
  while (input.BytesUntilLimit() > 0 && ++size.fields <= kMaxFields) {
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
    const CodedInputStream::Limit outer = input.PushLimit(static_cast<int>(value));
    if (!MeasureContents(type.FindFieldByNumber(static_cast<int>(tag >> 3)), input, size)) {
      return false;
    }
    input.PopLimit(outer);
  }
  return true;
}

bool Measure(grpc::ByteBuffer& bytes, const Descriptor& type, Size& size) {
  if (!bytes.Valid()) return false;
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream input(&reader);
  std::ignore = input.PushLimit(static_cast<int>(bytes.Length()));
  return MeasureFields(type, input, size);
}

absl::Status Malformed(const google::protobuf::Message& message) {
  return absl::InvalidArgumentError(
      absl::StrFormat("a message is malformed: it is no %s", message.GetTypeName()));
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

Parser::Parser(int64_t budget_bytes)
    : budget_("an eighth of --host_memory", budget_bytes, /*max_waiting=*/INT_MAX) {}

absl::StatusOr<Reservation> Parser::Parse(grpc::ByteBuffer& bytes,
                                          google::protobuf::Message& message) {
  Size size;
  const bool well_formed = Measure(bytes, *message.GetDescriptor(), size);
  if (size.fields > kMaxFields) {
    return absl::ResourceExhaustedError(absl::StrFormat("a %s has more fields than the limit of %d",
                                                        message.GetTypeName(), kMaxFields));
  }
  if (!well_formed) return Malformed(message);
  Reservation memory;
  if (const int64_t needed = size.fields * kBytesPerField + size.content_bytes;
      needed > kUncountedBytes) {
    const auto granted = std::make_shared<absl::Notification>();
    ABSL_ASSIGN_OR_RETURN(
        memory, budget_.Enqueue(needed, absl::StrFormat("parsing a %s", message.GetTypeName()),
                                [granted] { granted->Notify(); }));
    granted->WaitForNotification();
  }
  if (!Traits::Deserialize(&bytes, &message).ok()) return Malformed(message);
  ABSL_RETURN_IF_ERROR(RefuseUnknownFields(message));
  return memory;
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  CHECK(Traits::Serialize(message, &bytes, &owned).ok());
  return bytes;
}

}  // namespace lossd::server
