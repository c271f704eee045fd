#ifndef LOSSD_TESTS_FUZZ_MUTATE_H_
#define LOSSD_TESTS_FUZZ_MUTATE_H_

#include "google/protobuf/message.h"
#include "lossd/tests/fuzz/choices.h"

namespace lossd::fuzz {

// Sets, clears, adds or removes one field, at any depth, with a value from the edge of its range.
void MutateField(google::protobuf::Message& message, Choices& choices);

// The same, or changes one byte of the message's encoding, if it then still parses.
void Mutate(google::protobuf::Message& message, Choices& choices);

}  // namespace lossd::fuzz

#endif  // LOSSD_TESTS_FUZZ_MUTATE_H_
