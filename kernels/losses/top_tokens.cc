#include "lossd/kernels/losses/top_tokens.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {
namespace {

// Float32 log-probabilities cannot tell a smaller tail from none.
constexpr double kMinTail = 0x1p-24;
// Above 1 by more than log-probabilities that were rounded to bfloat16 can be.
constexpr double kMaxMass = 1.05;

// Appends one row.
absl::Status AddRow(int64_t row, std::span<const int64_t> ids, std::span<const float> log_probs,
                    int64_t vocab, TopTokens& top) {
  double mass = 0;
  float highest = -INFINITY;
  int32_t best = -1;
  std::vector<int32_t> given;
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool filler = ids[i] == -1 || log_probs[i] == -INFINITY;
    if (!filler && (ids[i] < 0 || ids[i] >= vocab)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "teacher_top_ids has %d in row %d, but an id must be in [0, %d), or -1 for none", ids[i],
          row, vocab));
    }
    const int32_t id = top.ids.emplace_back(filler ? -1 : ids[i]);
    top.logits.push_back(log_probs[i] * top.temperature);
    if (filler) continue;
    given.push_back(id);
    mass += std::exp(double{log_probs[i]});
    if (log_probs[i] > highest || (log_probs[i] == highest && id < best)) best = id;
    highest = std::max(highest, log_probs[i]);
  }
  std::ranges::sort(given);
  if (const auto twice = std::ranges::adjacent_find(given); twice != given.end()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "teacher_top_ids has %d twice in row %d; fill a short row with -1", *twice, row));
  }
  if (mass > kMaxMass) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the probabilities of teacher_top_log_probs add up to %g in row %d; they "
                        "must be log-probabilities, not logits",
                        mass, row));
  }
  top.log_tail.push_back(static_cast<float>(std::log(std::max(1 - mass, kMinTail))));
  top.best.push_back(best);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<TopTokens>> TakeTopTokens(BatchReader& batch,
                                                       std::span<const int32_t> source,
                                                       double temperature) {
  ABSL_ASSIGN_OR_RETURN(const auto ids, batch.TakeAnySize<int64_t>("teacher_top_ids"));
  ABSL_ASSIGN_OR_RETURN(const auto log_probs, batch.TakeAnySize<float>("teacher_top_log_probs"));
  if (!ids && !log_probs) return std::nullopt;
  if (!ids || !log_probs) {
    return absl::InvalidArgumentError(
        "teacher_top_ids and teacher_top_log_probs must be given together");
  }
  const int64_t k = batch.rows() == 0 ? 1 : std::ssize(*ids) / batch.rows();
  if (k < 1 || std::ssize(*ids) != k * batch.rows() || log_probs->size() != ids->size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("teacher_top_ids has %d entries and teacher_top_log_probs %d, but both "
                        "must be [%d, k], with k at least 1",
                        ids->size(), log_probs->size(), batch.rows()));
  }
  TopTokens top = {.k = static_cast<int>(k), .temperature = static_cast<float>(temperature)};
  top.ids.reserve(source.size() * k);
  top.logits.reserve(source.size() * k);
  for (const int64_t row : source) {
    ABSL_RETURN_IF_ERROR(
        AddRow(row, ids->subspan(row * k, k), log_probs->subspan(row * k, k), batch.vocab(), top));
  }
  return top;
}

}  // namespace lossd::kernels
