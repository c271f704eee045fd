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

  // The entries that teachers read, which are in the order of All's tokens.
  RowSelection Unpadded() const;

  // All the sequences that are not empty.
  v1::TeacherTokens All() const;

  // For a call's live rows, given each row's entry of input_ids. Only the sequences that they use,
  // and those whole, so that the cache finds them.
  absl::StatusOr<v1::TeacherStates> Select(std::span<const int64_t> entry_of_row,
                                           const RowSelection& live) const;

 private:
  static constexpr int kPadding = -1;

  struct Place {
    int sequence = kPadding;
    int position = 0;
  };

  // Each teacher's index among the distinct ones.
  std::vector<int> AddTeachers(std::span<const Teacher> teachers);

  v1::TeacherTokens tokens_;   // With the empty sequences too.
  std::vector<Place> places_;  // For each entry.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_SEQUENCES_H_
