#ifndef LOSSD_CLIENT_TEACHERS_SEQUENCES_H_
#define LOSSD_CLIENT_TEACHERS_SEQUENCES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/client/teacher.h"
#include "lossd/client/tensors/row_selection.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::client::internal {

// A padded or packed batch of token ids, as the sequences that teachers read. Every failure is
// INVALID_ARGUMENT.
class Sequences {
 public:
  static absl::StatusOr<Sequences> Pack(const TeacherTokens& tokens);

  // The entries of input_ids, padding included.
  int64_t entries() const { return std::ssize(places_); }

  // The entries that have a state, which are in the order of All's scored tokens.
  RowSelection Scored() const;

  // All the sequences that have a scored token.
  v1::TeacherTokens All() const;

  // For a call's live rows, given each row's entry of input_ids. Only the sequences that they use,
  // and those as All has them, so that the cache finds them.
  absl::StatusOr<v1::TeacherStates> Select(std::span<const int64_t> entry_of_row,
                                           const RowSelection& live) const;

 private:
  static constexpr int kNoState = -1;

  struct Place {
    int sequence = kNoState;
    int position = 0;
  };

  // Each teacher's index among the distinct ones.
  std::vector<int> AddTeachers(std::span<const Teacher> teachers);

  v1::TeacherTokens tokens_;   // A sequence without a scored token is empty.
  std::vector<Place> places_;  // For each entry.
};

// The rows of its states.
int64_t CountScored(const v1::TeacherSequence& sequence);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_SEQUENCES_H_
