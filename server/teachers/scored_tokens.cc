#include "lossd/server/teachers/scored_tokens.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_format.h"

namespace lossd::server {

absl::StatusOr<ScoredTokens> ScoredTokens::Create(std::span<const int32_t> bounds, int64_t length) {
  ScoredTokens scored;
  if (bounds.empty()) return scored;
  if (bounds.size() % 2 != 0 || bounds.front() < 0 || bounds.back() > length ||
      std::ranges::adjacent_find(bounds, std::greater_equal()) != bounds.end()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "scored must hold pairs of a begin and an end, each greater than the one before, within "
        "the sequence's %d tokens",
        length));
  }
  if (bounds[1] - bounds[0] == length) return scored;
  scored.bounds_.assign(bounds.begin(), bounds.end());
  scored.rows_through_.reserve(bounds.size() / 2);
  int32_t rows = 0;
  for (size_t i = 0; i < bounds.size(); i += 2) {
    rows += bounds[i + 1] - bounds[i];
    scored.rows_through_.push_back(rows);
  }
  return scored;
}

std::pair<int64_t, int64_t> ScoredTokens::NextRun(int64_t token, int64_t length) const {
  if (is_whole()) return {token, length};
  const size_t run = (std::ranges::upper_bound(bounds_, token) - bounds_.begin()) / 2;
  if (2 * run == bounds_.size()) return {length, length};
  return {std::max<int64_t>(token, bounds_[2 * run]), bounds_[2 * run + 1]};
}

std::optional<int64_t> ScoredTokens::RowOf(int64_t token) const {
  if (is_whole()) return token;
  const auto next = std::ranges::upper_bound(bounds_, token);
  const size_t passed = next - bounds_.begin();
  if (passed % 2 == 0) return std::nullopt;
  return rows_through_[passed / 2] - (*next - token);
}

}  // namespace lossd::server
