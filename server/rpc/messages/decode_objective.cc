// The part of decode.h that concerns options, which it finds by reflection so as to miss none.

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {
namespace {

using google::protobuf::FieldDescriptor;

const FieldDescriptor* LossField(const v1::Objective& objective) {
  return v1::Objective::descriptor()->FindFieldByNumber(objective.kind_case());
}

absl::Status CannotPass(std::string_view message, std::string_view field) {
  return absl::UnimplementedError(absl::StrFormat(
      "%s.%s has a type that this server cannot pass to its engine", message, field));
}

}  // namespace

absl::StatusOr<kernels::NamedOptions> DecodeOptions(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> given;
  reflection.ListFields(message, &given);
  kernels::NamedOptions options;
  for (const FieldDescriptor* field : given) {
    if (field->is_repeated()) return CannotPass(message.GetTypeName(), field->name());
    auto& value = options[std::string(field->name())];
    if (field->type() == FieldDescriptor::TYPE_STRING) {
      value = reflection.GetString(message, field);
    } else if (field->type() == FieldDescriptor::TYPE_BOOL) {
      value = int64_t{reflection.GetBool(message, field)};
    } else if (field->type() == FieldDescriptor::TYPE_INT64) {
      value = reflection.GetInt64(message, field);
    } else if (field->type() == FieldDescriptor::TYPE_DOUBLE) {
      value = reflection.GetDouble(message, field);
    } else {
      return CannotPass(message.GetTypeName(), field->name());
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
  ABSL_ASSIGN_OR_RETURN(
      kernels::NamedOptions options,
      DecodeOptions(v1::Objective::GetReflection()->GetMessage(objective, field)));
  return kernels::MakeObjective(field->name(), std::move(options));
}

absl::StatusOr<std::map<std::string, double, std::less<>>> DecodeDenominators(
    const v1::Denominators& denominators) {
  ABSL_ASSIGN_OR_RETURN(const kernels::NamedOptions given, DecodeOptions(denominators));
  std::map<std::string, double, std::less<>> values;
  for (const auto& [name, value] : given) {
    if (!std::holds_alternative<double>(value)) return CannotPass(denominators.GetTypeName(), name);
    values.emplace(name, std::get<double>(value));
  }
  return values;
}

}  // namespace lossd::server
