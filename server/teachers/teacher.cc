#include "lossd/server/teachers/teacher.h"

#include "absl/strings/str_format.h"
#include "lossd/server/base/names.h"

namespace lossd::server {

absl::Status Teacher::CheckMatches(const Teacher& other) const {
  if (stored != other.stored) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "that version of the teacher %s has %s; give another version, or drop it first",
        Quote(name),
        stored ? "stored states, and takes no workers" : "workers, and takes no stored states"));
  }
  if (tokenizer == other.tokenizer && input_vocab == other.input_vocab &&
      max_length == other.max_length && head->spec() == other.head->spec() &&
      head_key.version == other.head_key.version) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "that version of the teacher %s exists with another head, tokenizer or limits", Quote(name)));
}

absl::Status Teacher::CheckSequence(std::span<const int32_t> tokens) const {
  if (tokens.empty() || std::ssize(tokens) > max_length) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a sequence has %d tokens, but the teacher %s takes from 1 to %d",
                        tokens.size(), Quote(name), max_length));
  }
  for (const int32_t token : tokens) {
    if (token >= 0 && token < input_vocab) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "a sequence has the token id %d, but those of the teacher %s are in [0, %d)", token,
        Quote(name), input_vocab));
  }
  return absl::OkStatus();
}

absl::Status Teacher::CheckPiece(int64_t bytes, int64_t missing_bytes) const {
  if (bytes <= missing_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%d bytes of states were sent where %d were due; a token has %d", bytes,
                      missing_bytes, row_bytes()));
}

absl::Status Teacher::CheckNoneMissing(int64_t missing_bytes) const {
  if (missing_bytes == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "a sequence's states lack their last %d bytes; a token has %d", missing_bytes, row_bytes()));
}

absl::Status Teacher::CheckTokenizer(std::string_view fingerprint) const {
  if (fingerprint == tokenizer) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the teacher %s has %s tokenizer, so equal ids may not be equal tokens; use the teacher's, "
      "or name none if you know that the ids agree",
      Quote(name), tokenizer.empty() ? "named no" : "another"));
}

}  // namespace lossd::server
