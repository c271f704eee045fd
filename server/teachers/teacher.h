// What is known of a teacher.

#ifndef LOSSD_SERVER_TEACHERS_TEACHER_H_
#define LOSSD_SERVER_TEACHERS_TEACHER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "lossd/kernels/head.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/stores/head_store.h"
#include "lossd/server/teachers/scored_tokens.h"

namespace lossd::server {

using Tokens = std::vector<int32_t>;

// One version of a teacher. Immutable.
struct Teacher {
  std::string owner;  // A tenant's name.
  std::string name;
  std::string version;
  std::string tokenizer;
  int64_t input_vocab = 0;
  int64_t max_length = kMaxTokens;
  bool stored = false;  // Its states are put, and no worker can make them again.
  HeadKey head_key;
  std::shared_ptr<const kernels::Head> head;

  int64_t row_bytes() const { return head->spec().hidden * kernels::SizeOf(head->spec().dtype); }

  bool IsSameVersion(const Teacher& other) const {
    return owner == other.owner && name == other.name && version == other.version;
  }

  // INVALID_ARGUMENT unless two descriptions of one version agree.
  absl::Status CheckMatches(const Teacher& other) const;

  // INVALID_ARGUMENT unless it can read the sequence.
  absl::Status CheckSequence(std::span<const int32_t> tokens) const;

  // INVALID_ARGUMENT if a piece overruns what a sequence's states lack, or if they end short.
  absl::Status CheckPiece(int64_t bytes, int64_t missing_bytes) const;
  absl::Status CheckNoneMissing(int64_t missing_bytes) const;

  // INVALID_ARGUMENT unless its tokenizer has that fingerprint.
  absl::Status CheckTokenizer(std::string_view fingerprint) const;
};

using TeacherPtr = std::shared_ptr<const Teacher>;

// A sequence for a teacher to read.
struct TeacherQuery {
  TeacherPtr teacher;
  Tokens tokens;
  ScoredTokens scored;

  int64_t length() const { return std::ssize(tokens); }
  int64_t rows() const { return scored.CountRows(length()); }
  int64_t state_bytes() const { return rows() * teacher->row_bytes(); }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_TEACHER_H_
