// The checks that name a caller's rows. The engine makes them, and so must a client, which leaves
// ignored rows out before a server sees them. Every failure is INVALID_ARGUMENT.

#ifndef LOSSD_KERNELS_API_CHECKS_H_
#define LOSSD_KERNELS_API_CHECKS_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/batch.h"

namespace lossd::kernels {

// An input needs one entry for each of `count` rows or sequences, as `unit` says.
inline absl::Status CheckEntries(std::string_view name, int64_t entries, int64_t count,
                                 std::string_view unit = "row") {
  if (entries == count) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s has %d entries, but needs %d: one for each %s", name, entries, count, unit));
}

inline absl::Status CheckTeacherRows(int64_t teacher_rows, int64_t rows) {
  if (teacher_rows == rows) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("teacher_hidden has %d rows, but hidden has %d", teacher_rows, rows));
}

// Each is ignored or within the vocabulary.
inline absl::Status CheckLabels(std::string_view name, std::span<const int64_t> labels,
                                int64_t vocab, int64_t ignore_index) {
  for (size_t row = 0; row < labels.size(); ++row) {
    if (labels[row] == ignore_index || (labels[row] >= 0 && labels[row] < vocab)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d in row %d, but a label must be in [0, %d) or ignore_index, %d",
                        name, labels[row], row, vocab, ignore_index));
  }
  return absl::OkStatus();
}

// They cut `count` rows or tokens, as `unit` says, into sequences.
inline absl::Status CheckOffsets(std::span<const int64_t> offsets, int64_t count,
                                 std::string_view unit = "rows") {
  if (!offsets.empty() && offsets.front() == 0 && offsets.back() == count &&
      std::ranges::is_sorted(offsets)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "sequence_offsets must start at 0, never fall, and end at the number of %s, %d", unit,
      count));
}

// Row scales need each row's term to have a gradient of its own.
inline absl::Status CheckTakesRowScales(const Batch& batch) {
  if (batch.inputs.contains("sequence_offsets")) {
    return absl::InvalidArgumentError("row_scales has no meaning for a loss on sequences");
  }
  if (!batch.inputs.contains("span_weights")) return absl::OkStatus();
  return absl::InvalidArgumentError("row_scales has no meaning where a span's rows share a term");
}

// For a row that is not ignored, and whose teacher by name did not read its token.
inline absl::Status PaddedRowError(int64_t row) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "row %d is at a padded position or one that is not scored, where the teacher has no state; "
      "give it the label ignore_index, or select rows with the attention mask",
      row));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_API_CHECKS_H_
