#include "lossd/tests/fuzz/mutate.h"

#include <cmath>
#include <memory>
#include <string>
#include <vector>

namespace lossd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

int64_t Integer(Choices& choices) {
  if (!choices.OneIn(2)) return choices.Below(24) - 2;
  const int bit = choices.Of({7, 16, 17, 21, 22, 23, 30, 31, 32, 40, 61, 62, 63});
  return static_cast<int64_t>((uint64_t{1} << bit) + choices.Below(3) - 1);
}

double Real(Choices& choices) {
  return choices.Of<double>(
      {0.3, 0, 1, 0.5, 2, 1e-6, 1e6, -1, 1e-300, 3e38, 1e300, INFINITY, -INFINITY, NAN});
}

std::string Text(const FieldDescriptor& field, std::string old, Choices& choices) {
  if (field.type() == FieldDescriptor::TYPE_STRING) {
    if (choices.OneIn(8)) return std::string(choices.Of({0, 256, 257}), 'x');
    return choices.Of(
        {"0",         "1",        "2",        "3",        "\n\"%s",   "sum",          "none",
         "batchmean", "sequence", "hinge",    "robust",   "exo_pair", "nca_pair",     "bco_pair",
         "sppo_hard", "apo_zero", "apo_down", "discopop", "ipo",      "sigmoid_norm", "grpo",
         "bnpo",      "dr_grpo",  "luspo",    "cispo",    "sapo",     "vespo"});
  }
  if (old.empty() || choices.OneIn(3)) {
    old.resize(choices.OneIn(2) ? old.size() + 1 : choices.Below(64));
  } else {
    const int at = choices.Below(old.size());
    old[at] = static_cast<char>(choices.Below(256));
  }
  return old;
}

const FieldDescriptor& ChooseField(const Message& message, Choices& choices) {
  std::vector<const FieldDescriptor*> present;
  message.GetReflection()->ListFields(message, &present);
  if (!present.empty() && !choices.OneIn(4)) return *present[choices.Below(present.size())];
  return *message.GetDescriptor()->field(choices.Below(message.GetDescriptor()->field_count()));
}

void MutateSingular(Message& message, const FieldDescriptor* field, Choices& choices) {
  const Reflection& reflection = *message.GetReflection();
  if (choices.OneIn(8)) return reflection.ClearField(&message, field);
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MutateField(*reflection.MutableMessage(&message, field), choices);
    case FieldDescriptor::CPPTYPE_INT32:
      return reflection.SetInt32(&message, field, static_cast<int32_t>(Integer(choices)));
    case FieldDescriptor::CPPTYPE_INT64:
      return reflection.SetInt64(&message, field, Integer(choices));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return reflection.SetDouble(&message, field, Real(choices));
    case FieldDescriptor::CPPTYPE_BOOL:
      return reflection.SetBool(&message, field, !reflection.GetBool(message, field));
    case FieldDescriptor::CPPTYPE_ENUM:
      return reflection.SetEnumValue(&message, field, static_cast<int>(Integer(choices)));
    case FieldDescriptor::CPPTYPE_STRING:
      return reflection.SetString(&message, field,
                                  Text(*field, reflection.GetString(message, field), choices));
    default:
      return reflection.ClearField(&message, field);
  }
}

void MutateRepeated(Message& message, const FieldDescriptor* field, Choices& choices) {
  const Reflection& reflection = *message.GetReflection();
  const int size = reflection.FieldSize(message, field);
  const int index = choices.Below(size + 1);  // The last stands for a new entry.
  if (index < size && choices.OneIn(4)) {
    reflection.SwapElements(&message, field, index, size - 1);
    return reflection.RemoveLast(&message, field);
  }
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    if (index == size) reflection.AddMessage(&message, field);
    return MutateField(*reflection.MutableRepeatedMessage(&message, field, index), choices);
  }
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    if (index == size) reflection.AddInt32(&message, field, 0);
    reflection.SetRepeatedInt32(&message, field, index, static_cast<int32_t>(Integer(choices)));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    if (index == size) reflection.AddInt64(&message, field, 0);
    reflection.SetRepeatedInt64(&message, field, index, Integer(choices));
  }
}

}  // namespace

void MutateField(Message& message, Choices& choices) {
  if (message.GetDescriptor()->field_count() == 0) return;
  const FieldDescriptor& field = ChooseField(message, choices);
  (field.is_repeated() ? MutateRepeated : MutateSingular)(message, &field, choices);
}

void Mutate(Message& message, Choices& choices) {
  if (!choices.OneIn(8)) return MutateField(message, choices);
  std::string encoded = message.SerializeAsString();
  if (encoded.empty()) return;
  const int at = choices.Below(encoded.size());
  encoded[at] = static_cast<char>(choices.Below(256));
  const std::unique_ptr<Message> parsed(message.New());
  if (parsed->ParseFromString(encoded)) message.CopyFrom(*parsed);
}

}  // namespace lossd::fuzz
