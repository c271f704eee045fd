// The protocol's messages pass as bytes, since Python has a protobuf library of its own.

#ifndef LOSSD_BINDING_MESSAGES_H_
#define LOSSD_BINDING_MESSAGES_H_

#include <optional>
#include <string>
#include <vector>

#include "google/protobuf/message_lite.h"
#include "lossd/binding/python.h"

namespace lossd::binding {

inline std::string StringOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline std::optional<std::string> StringOf(const std::optional<nb::bytes>& bytes) {
  return bytes ? std::optional(StringOf(*bytes)) : std::nullopt;
}

template <typename Message>
Message Parse(const nb::bytes& bytes) {
  Message message;
  if (!message.ParseFromString(StringOf(bytes))) {
    Check(absl::InvalidArgumentError("a message cannot be parsed"));
  }
  return message;
}

inline nb::bytes Serialize(const google::protobuf::MessageLite& message) {
  const std::string bytes = message.SerializeAsString();
  return nb::bytes(bytes.data(), bytes.size());
}

template <typename Message>
nb::list SerializeAll(const std::vector<Message>& messages) {
  nb::list all;
  for (const Message& message : messages) all.append(Serialize(message));
  return all;
}

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_MESSAGES_H_
