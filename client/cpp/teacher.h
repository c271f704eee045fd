// Teachers by name: a call carries token ids, and the server gets the states from a worker.

#ifndef LOSSD_CLIENT_TEACHER_H_
#define LOSSD_CLIENT_TEACHER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::client {

// The 16 bytes that teacher.proto defines, from every token and its id, added tokens included.
std::string TokenizerFingerprint(std::vector<std::pair<std::string, int64_t>> vocab);

struct TeacherOptions {
  std::optional<std::string> version;  // Default: the current one.
  absl::Duration wait;                 // For it to appear.
};

// One version of a teacher, from Client::GetTeacher.
class Teacher {
 public:
  // One that no server has given, such as a folder's, whose tokens are only to be checked.
  explicit Teacher(v1::TeacherInfo info) : info_(std::move(info)) {}

  // As the server described it then.
  const v1::TeacherInfo& info() const { return info_; }

 private:
  friend class Client;

  Teacher(v1::TeacherInfo info, std::shared_ptr<const void> hold)
      : info_(std::move(info)), hold_(std::move(hold)) {}

  v1::TeacherInfo info_;
  std::shared_ptr<const void> hold_;  // Keeps the server from giving its room to others.
};

// A batch for teachers to read. The views are int32 or int64, and are copied by whatever takes it.
struct TeacherTokens {
  std::vector<Teacher> teachers;  // One for all the sequences, or one for each.
  TensorView input_ids;           // [sequences, length] or [length].
  // Shaped like input_ids. Tokens with a 0 are removed before the teacher reads a sequence.
  std::optional<TensorView> attention_mask;
  // [sequences + 1], for packed tokens: cuts input_ids, taken end to end, into sequences.
  std::optional<TensorView> sequence_offsets;
  // Shaped like input_ids. Tokens with a 0 are read, but their states are neither sent nor cached.
  std::optional<TensorView> scored;
};

// Where to write a teacher's head. A bias and a norm are required if it has them.
struct TeacherHead {
  MutableTensorView weight;               // [vocab, hidden], in its own dtype.
  std::optional<MutableTensorView> bias;  // [vocab], in float32.
  std::optional<MutableTensorView> norm;  // [2, hidden], in float32: its weight and its bias.
};

// A sequence whose states were computed earlier.
struct StoredSequence {
  TensorView token_ids;  // [tokens]
  TensorView states;     // [tokens, hidden], in the head's dtype.
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_TEACHER_H_
