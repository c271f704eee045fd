#ifndef LOSSD_CLIENT_TENSORS_ROW_SELECTION_H_
#define LOSSD_CLIENT_TENSORS_ROW_SELECTION_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace lossd::client::internal {

// Some of a tensor's rows, in order. Numbered from 0 without gaps, they are the packed rows.
class RowSelection {
 public:
  // Rows [begin, begin + rows), of which the first is packed row `packed`.
  struct Run {
    int64_t begin = 0;
    int64_t rows = 0;
    int64_t packed = 0;
  };

  static RowSelection All(int64_t rows) {
    RowSelection all(rows);
    if (rows > 0) all.runs_.push_back({.rows = rows});
    return all;
  }

  // The rows below `rows` for which keep(row) holds.
  template <typename Keep>
  static RowSelection Where(int64_t rows, Keep keep) {
    RowSelection some(rows);
    for (int64_t row = 0; row < rows; ++row) {
      if (!keep(row)) continue;
      if (some.runs_.empty() || some.runs_.back().begin + some.runs_.back().rows != row) {
        some.runs_.push_back({.begin = row, .packed = some.size()});
      }
      ++some.runs_.back().rows;
    }
    return some;
  }

  RowSelection() = default;

  int64_t all_rows() const { return all_rows_; }
  int64_t size() const { return runs_.empty() ? 0 : runs_.back().packed + runs_.back().rows; }
  std::span<const Run> runs() const { return runs_; }

  // How many selected rows come before `row`.
  int64_t CountBefore(int64_t row) const {
    const auto after = std::ranges::upper_bound(runs_, row, {}, &Run::begin);
    if (after == runs_.begin()) return 0;
    return after[-1].packed + std::min(row - after[-1].begin, after[-1].rows);
  }

  // From `width` values for every row to those of the selected rows.
  template <typename T>
  std::vector<T> Gather(const std::vector<T>& values, int64_t width = 1) const {
    std::vector<T> packed(size() * width);
    for (const Run& run : runs_) {
      std::copy_n(&values[run.begin * width], run.rows * width, &packed[run.packed * width]);
    }
    return packed;
  }

  // The reverse, with `fill` in the other rows.
  template <typename T>
  std::vector<T> Scatter(const std::vector<T>& packed, T fill) const {
    std::vector<T> values(all_rows_, fill);
    for (const Run& run : runs_) std::copy_n(&packed[run.packed], run.rows, &values[run.begin]);
    return values;
  }

 private:
  explicit RowSelection(int64_t all_rows) : all_rows_(all_rows) {}

  int64_t all_rows_ = 0;
  std::vector<Run> runs_;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TENSORS_ROW_SELECTION_H_
