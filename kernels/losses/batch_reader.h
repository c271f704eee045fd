#ifndef LOSSD_KERNELS_LOSSES_BATCH_READER_H_
#define LOSSD_KERNELS_LOSSES_BATCH_READER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::kernels {

template <typename T>
using OptionalSpan = std::optional<std::span<const T>>;

// Hands a loss the checked parts of a batch, and remembers which it took, so that anything left
// over can be refused. Every failure is INVALID_ARGUMENT. Spans point into the batch.
class BatchReader {
 public:
  // `teacher_vocab` is 0 if there is no teacher head.
  BatchReader(const Batch& batch, int64_t rows, int64_t vocab, int64_t teacher_vocab)
      : batch_(batch), rows_(rows), vocab_(vocab), teacher_vocab_(teacher_vocab) {}

  int64_t rows() const { return rows_; }
  int64_t vocab() const { return vocab_; }
  int64_t teacher_vocab() const { return teacher_vocab_; }
  bool IsLive(int64_t label) const { return label != batch_.ignore_index; }

  // Whether there is a teacher head, which the loss hereby promises to use.
  bool TakeTeacher() {
    teacher_taken_ = true;
    return teacher_vocab_ > 0;
  }

  // The input, if given.
  template <typename T>
  absl::StatusOr<OptionalSpan<T>> TakeAnySize(std::string_view name) {
    const auto found = batch_.inputs.find(name);
    if (found == batch_.inputs.end()) return std::nullopt;
    inputs_taken_.insert(found->first);
    if (const auto* values = std::get_if<std::vector<T>>(&found->second)) return *values;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be %s", name, std::is_integral_v<T> ? "int64" : "float32"));
  }

  // The same, and it must have `size` entries, one for each `unit`.
  template <typename T>
  absl::StatusOr<OptionalSpan<T>> Take(std::string_view name, int64_t size, std::string_view unit) {
    ABSL_ASSIGN_OR_RETURN(const OptionalSpan<T> values, TakeAnySize<T>(name));
    if (values) ABSL_RETURN_IF_ERROR(CheckEntries(name, std::ssize(*values), size, unit));
    return values;
  }

  template <typename T>
  absl::StatusOr<OptionalSpan<T>> TakePerRow(std::string_view name) {
    return Take<T>(name, rows_, "row");
  }

  // One for each row, each ignored or within the vocabulary.
  absl::StatusOr<OptionalSpan<int64_t>> TakeLabels(std::string_view name = "labels");

  // [sequences + 1], rising from 0 to rows. Required.
  absl::StatusOr<std::span<const int64_t>> TakeSequenceOffsets();

  // The caller's denominator of that name, or else the call's own `count`; 1 in place of 0.
  absl::StatusOr<double> TakeDenominator(std::string_view name, double count);

  absl::Status CheckAllTaken() const;

 private:
  const Batch& batch_;
  int64_t rows_;
  int64_t vocab_;
  int64_t teacher_vocab_;
  bool teacher_taken_ = false;
  std::set<std::string> inputs_taken_;
  std::set<std::string> denominators_taken_;
};

// The span of an input that the loss cannot do without.
template <typename T>
absl::StatusOr<std::span<const T>> Required(std::string_view name,
                                            absl::StatusOr<OptionalSpan<T>> taken) {
  ABSL_ASSIGN_OR_RETURN(const OptionalSpan<T> values, std::move(taken));
  if (values) return *values;
  return absl::InvalidArgumentError(absl::StrFormat("this loss needs %s", name));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_BATCH_READER_H_
