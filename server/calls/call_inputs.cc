#include "lossd/server/calls/call_inputs.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {

void CallInputs::AddHidden(const std::string& name, const kernels::Matrix& matrix) {
  inputs_[name] = {static_cast<std::byte*>(matrix.data), matrix.bytes(), matrix.row_bytes()};
}

void CallInputs::AddSmall(const std::string& name, void* data, int64_t bytes) {
  inputs_[name] = {static_cast<std::byte*>(data), bytes};
}

absl::StatusOr<CallInputs::Destination> CallInputs::Claim(std::string_view name, int64_t offset,
                                                          int64_t bytes) {
  const auto found = inputs_.find(name);
  if (found == inputs_.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a piece of %s was sent, but the header does not declare it", name));
  }
  Input& input = found->second;
  // Subtract, because offset + bytes can wrap.
  if (offset < 0 || offset > input.bytes - bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a piece of %d bytes at offset %d overruns %s, which has %d", bytes, offset,
                        name, input.bytes));
  }
  if (bytes > 0) {
    if (input.claimed.Overlaps(offset, offset + bytes)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "a piece of %d bytes at offset %d overlaps an earlier piece of %s", bytes, offset, name));
    }
    if (input.claimed.ranges() >= kMaxGaps) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("the pieces of %s leave more than %d gaps", name, kMaxGaps));
    }
    input.claimed.Add(offset, offset + bytes);
  }
  return Destination{input.data + offset, input.row_bytes > 0};
}

void CallInputs::MarkArrived(std::string_view name, int64_t offset, int64_t bytes) {
  inputs_.find(name)->second.arrived.Add(offset, offset + bytes);
}

int64_t CallInputs::ranges() const {
  int64_t ranges = 0;
  for (const Input& input : std::views::values(inputs_)) ranges += input.claimed.ranges();
  return ranges;
}

bool CallInputs::small_complete() const {
  return std::ranges::all_of(std::views::values(inputs_), [](const Input& input) {
    return input.row_bytes > 0 || input.complete();
  });
}

bool CallInputs::complete() const {
  return std::ranges::all_of(std::views::values(inputs_), &Input::complete);
}

int64_t CallInputs::rows_arrived() const {
  int64_t rows = teacher_rows_ ? teacher_rows_->Prefix() : INT64_MAX;
  for (const Input& input : std::views::values(inputs_)) {
    if (input.row_bytes > 0) rows = std::min(rows, input.arrived.Prefix() / input.row_bytes);
  }
  return rows;
}

absl::Status CallInputs::CheckComplete() const {
  for (const auto& [name, input] : inputs_) {
    if (input.complete()) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("the input ended, but %s lacks byte %d of the %d that its shape needs",
                        name, input.arrived.Prefix(), input.bytes));
  }
  return absl::OkStatus();
}

}  // namespace lossd::server
