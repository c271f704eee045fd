#include "lossd/server/teachers/teacher_rows.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {
namespace {

constexpr int64_t kBlockBytes = 4 << 20;
constexpr int64_t kMaxCopiedRows = 1024;
constexpr int64_t kSpanAlignment = 256;

}  // namespace

void TeacherRows::StartSpan(const Teacher& teacher) {
  const kernels::HeadSpec& head = teacher.head->spec();
  device_bytes_ = kernels::RoundUp(device_bytes_, kSpanAlignment);
  spans_.push_back({{teacher.head, {nullptr, head.dtype, 0, head.hidden}}, device_bytes_});
}

absl::StatusOr<TeacherRows> TeacherRows::Create(const std::vector<TeacherQuery>& queries,
                                                std::span<const int32_t> positions,
                                                std::optional<int64_t> expected_rows,
                                                const Teacher& fallback) {
  std::vector<int64_t> starts = {0};
  int64_t scored = 0;
  for (const TeacherQuery& query : queries) {
    starts.push_back(starts.back() + query.length());
    scored += query.rows();
  }
  const int64_t tokens = starts.back();
  const int64_t rows = positions.empty() ? scored : std::ssize(positions);
  if (expected_rows && rows != *expected_rows) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the teacher's states have %d %s, but hidden has %d rows", rows,
                        positions.empty() ? "tokens" : "positions", *expected_rows));
  }

  TeacherRows result;
  const Teacher* current = nullptr;
  for (int64_t row = 0, next = 0; row < rows;) {
    const int64_t position = positions.empty() ? next++ : positions[row];
    if (position < 0 || position >= tokens) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "positions has %d in row %d, but the sequences have %d tokens", position, row, tokens));
    }
    const int64_t query = std::ranges::upper_bound(starts, position) - starts.begin() - 1;
    if (!queries[query].scored.RowOf(position - starts[query])) {
      if (positions.empty()) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "positions has %d in row %d, but that token is not scored", position, row));
    }
    ++row;
    result.rows_.emplace_back(query, position - starts[query]);
    if (queries[query].teacher.get() != current) {
      if (std::ssize(result.spans_) >= kMaxSequences) {
        return absl::ResourceExhaustedError(absl::StrFormat(
            "the teacher changes more than %d times from row to row", kMaxSequences));
      }
      current = queries[query].teacher.get();
      result.StartSpan(*current);
    }
    ++result.spans_.back().span.hidden.rows;
    result.device_bytes_ += current->row_bytes();
  }
  if (rows == 0) result.StartSpan(fallback);
  return result;
}

std::vector<kernels::TeacherSpan> TeacherRows::Spans(std::byte* buffer) const {
  std::vector<kernels::TeacherSpan> spans;
  for (const auto& [span, device_offset] : spans_) {
    spans.push_back(span);
    if (buffer != nullptr) spans.back().hidden.data = buffer + device_offset;
  }
  return spans;
}

std::vector<TeacherRows::Block> TeacherRows::Blocks() const {
  std::vector<Block> blocks;
  int64_t first = 0;
  for (const auto& [span, device_offset] : spans_) {
    const kernels::Matrix& hidden = span.hidden;
    const int64_t step = std::min(kBlockBytes / hidden.row_bytes(), kMaxCopiedRows);
    for (int64_t row = 0; row < hidden.rows; row += step) {
      blocks.push_back({first + row, first + std::min(row + step, hidden.rows),
                        device_offset + row * hidden.row_bytes()});
    }
    first += hidden.rows;
  }
  return blocks;
}

absl::Status TeacherRows::Copy(const Block& block, std::span<const SequencePtr> sequences,
                               kernels::Backend& backend, std::byte* buffer) const {
  absl::Cord bytes;
  for (int64_t row = block.begin; row < block.end;) {
    const Row first = rows_[row];
    int64_t count = 0;
    while (row < block.end && rows_[row].query == first.query &&
           rows_[row].token == first.token + count) {
      ++row;
      ++count;
    }
    const std::string_view run = sequences[first.query]->StatesOf(first.token, count);
    bytes.Append(absl::MakeCordFromExternal(run, [] {}));
  }
  return backend.Write(buffer + block.device_offset, bytes);
}

}  // namespace lossd::server
