#include <string>
#include <utility>
#include <vector>

#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {
namespace {

using google::protobuf::FieldDescriptor;

const FieldDescriptor* LossField(const v1::Objective& objective) {
  return v1::Objective::descriptor()->FindFieldByNumber(objective.kind_case());
}

}  // namespace

kernels::NamedOptions DecodeOptions(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> given;
  reflection.ListFields(message, &given);
  kernels::NamedOptions options;
  for (const FieldDescriptor* field : given) {
    auto& value = options[std::string(field->name())];
    if (field->type() == FieldDescriptor::TYPE_STRING) {
      value = reflection.GetString(message, field);
    } else if (field->type() == FieldDescriptor::TYPE_BOOL) {
      value = int64_t{reflection.GetBool(message, field)};
    } else if (field->type() == FieldDescriptor::TYPE_INT64) {
      value = reflection.GetInt64(message, field);
    } else {
      value = reflection.GetDouble(message, field);
    }
  }
  return options;
}

std::string LossName(const v1::Objective& objective) {
  const FieldDescriptor* field = LossField(objective);
  return field != nullptr ? std::string(field->name()) : "unknown";
}

absl::StatusOr<kernels::Objective> DecodeObjective(const v1::Objective& objective) {
  const FieldDescriptor* field = LossField(objective);
  if (field == nullptr) return absl::InvalidArgumentError("the header has no objective");
  return kernels::MakeObjective(
      field->name(), DecodeOptions(v1::Objective::GetReflection()->GetMessage(objective, field)));
}

}  // namespace lossd::server
