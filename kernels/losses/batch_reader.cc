#include "lossd/kernels/losses/batch_reader.h"

#include <cmath>

#include "absl/strings/str_join.h"

namespace lossd::kernels {

absl::StatusOr<OptionalSpan<int64_t>> BatchReader::TakeLabels(std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(const OptionalSpan<int64_t> labels, TakePerRow<int64_t>(name));
  if (labels) ABSL_RETURN_IF_ERROR(CheckLabels(name, *labels, vocab_, batch_.ignore_index));
  return labels;
}

absl::StatusOr<std::span<const int64_t>> BatchReader::TakeSequenceOffsets() {
  ABSL_ASSIGN_OR_RETURN(
      const std::span<const int64_t> offsets,
      Required("sequences: hidden states of shape [sequences, length, hidden], or sequence_offsets",
               TakeAnySize<int64_t>("sequence_offsets")));
  ABSL_RETURN_IF_ERROR(CheckOffsets(offsets, rows_));
  return offsets;
}

absl::StatusOr<double> BatchReader::TakeDenominator(std::string_view name, double count) {
  denominators_taken_.emplace(name);
  auto given = batch_.denominators.find(name);
  if (given == batch_.denominators.end()) given = batch_.denominators.find("sole");
  if (given == batch_.denominators.end()) return count == 0 ? 1 : count;

  const double value = given->second;
  if (value == 0 && count == 0) return 1;
  if (std::isfinite(value) && value > 0) return value;
  return absl::InvalidArgumentError(
      absl::StrFormat("the denominator for %s is %g, but must be finite and above 0", name, value));
}

absl::Status BatchReader::CheckAllTaken() const {
  if (teacher_vocab_ > 0 && !teacher_taken_) {
    return absl::InvalidArgumentError("this loss has no use for a teacher or reference head");
  }
  for (const auto& [name, values] : batch_.inputs) {
    if (inputs_taken_.contains(name)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("this loss, with these options, has no use for %s", name));
  }
  const std::string used =
      denominators_taken_.empty() ? "nothing" : absl::StrJoin(denominators_taken_, " and by ");
  for (const auto& [name, value] : batch_.denominators) {
    if (denominators_taken_.contains(name)) continue;
    if (name != "sole" || denominators_taken_.empty()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the denominator \"%s\" does not apply: this loss, with these options, divides by %s",
          name, used));
    }
    if (denominators_taken_.size() > 1 || batch_.denominators.size() > 1) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "a denominator without a name is ambiguous: this loss divides by %s, so name each",
          used));
    }
  }
  return absl::OkStatus();
}

}  // namespace lossd::kernels
