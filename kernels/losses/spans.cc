#include "lossd/kernels/losses/spans.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/batch_reader.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::kernels {
namespace {

absl::Status Place(std::span<const int64_t> positions, std::span<const int32_t> source,
                   std::span<SpanRow> rows) {
  int64_t before = -1;
  for (size_t at = 0; at < rows.size(); ++at) {
    const int64_t position = positions[source[at]];
    if (position != -1 && position != 0 && position != before + 1) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "span_positions has %d after %d, but must have -1, 0 or the next number; ignored rows do "
          "not count, so align with the labels that the loss gets",
          position, before));
    }
    if (position >= kMaxSpanRows) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a span has more rows than the limit of %d", kMaxSpanRows));
    }
    rows[at].position = static_cast<int32_t>(before = position);
  }
  return absl::OkStatus();
}

absl::Status Match(float weight, float teacher_log_prob, std::span<SpanRow> span) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("an entry of span_weights", weight));
  if (span.front().position != 0) {
    return absl::InvalidArgumentError("span_weights must be 0 in a row that begins no span");
  }
  if (teacher_log_prob > 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "span_log_probs has %g, but a log-probability is at most 0", teacher_log_prob));
  }
  for (SpanRow& row : span) {
    row = {row.position, static_cast<int32_t>(span.size()), weight,
           std::max(teacher_log_prob, kMaskedLogit)};
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<SpanRow>> TakeSpans(BatchReader& batch, std::span<const int32_t> source,
                                               bool labelled) {
  std::vector<SpanRow> rows(source.size());
  ABSL_ASSIGN_OR_RETURN(const auto positions, batch.TakePerRow<int64_t>("span_positions"));
  if (positions) ABSL_RETURN_IF_ERROR(Place(*positions, source, rows));
  ABSL_ASSIGN_OR_RETURN(const auto weights, batch.TakePerRow<float>("span_weights"));
  ABSL_ASSIGN_OR_RETURN(const auto log_probs, batch.TakePerRow<float>("span_log_probs"));
  if (!weights && !log_probs) return rows;
  if (!weights || !log_probs || !labelled) {
    return absl::InvalidArgumentError(
        "span_weights and span_log_probs must be given together, and with labels");
  }
  ABSL_ASSIGN_OR_RETURN(const auto row_weights, batch.TakePerRow<float>("row_weights"));
  for (size_t first = 0; first < rows.size(); ++first) {
    const int32_t row = source[first];
    if ((*weights)[row] == 0) continue;
    size_t end = first + 1;
    for (; end < rows.size() && rows[end].position > 0; ++end) {
      if (!row_weights || (*row_weights)[source[end]] == (*row_weights)[row]) continue;
      return absl::InvalidArgumentError(
          "row_weights differ within a span, whose rows share one term; make them equal, or the "
          "span's weight 0");
    }
    ABSL_RETURN_IF_ERROR(
        Match((*weights)[row], (*log_probs)[row], std::span(rows).subspan(first, end - first)));
  }
  return rows;
}

}  // namespace lossd::kernels
