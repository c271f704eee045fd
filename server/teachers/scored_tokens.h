#ifndef LOSSD_SERVER_TEACHERS_SCORED_TOKENS_H_
#define LOSSD_SERVER_TEACHERS_SCORED_TOKENS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace lossd::server {

// The tokens of a sequence whose states are wanted: by default all. Each has a row, in their order.
class ScoredTokens {
 public:
  // From bounds as teacher.proto has them. INVALID_ARGUMENT unless they rise within `length`.
  static absl::StatusOr<ScoredTokens> Create(std::span<const int32_t> bounds, int64_t length);

  bool is_whole() const { return bounds_.empty(); }

  // Empty if it is whole. Equal sets of tokens have equal bounds.
  const std::vector<int32_t>& bounds() const { return bounds_; }

  // These take the sequence's length.
  int64_t CountRows(int64_t length) const { return is_whole() ? length : rows_through_.back(); }
  // The first run of scored tokens from `token` on, as [begin, end). Empty if there is none.
  std::pair<int64_t, int64_t> NextRun(int64_t token, int64_t length) const;

  std::optional<int64_t> RowOf(int64_t token) const;

  int64_t host_bytes() const { return 6 * std::ssize(bounds_); }

 private:
  std::vector<int32_t> bounds_;
  std::vector<int32_t> rows_through_;  // For each run, its rows and those of the runs before it.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_SCORED_TOKENS_H_
