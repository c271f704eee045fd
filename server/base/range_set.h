#ifndef LOSSD_SERVER_BASE_RANGE_SET_H_
#define LOSSD_SERVER_BASE_RANGE_SET_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>

namespace lossd::server {

// A set of integers, kept as disjoint half-open ranges: the bytes or rows that have arrived.
class RangeSet {
 public:
  bool Overlaps(int64_t begin, int64_t end) const {
    const auto after = ends_.lower_bound(end);
    return after != ends_.begin() && std::prev(after)->second > begin;
  }

  void Add(int64_t begin, int64_t end) {
    auto after = ends_.upper_bound(end);
    while (after != ends_.begin() && std::prev(after)->second >= begin) {
      const auto touching = std::prev(after);
      begin = std::min(begin, touching->first);
      end = std::max(end, touching->second);
      ends_.erase(touching);
    }
    ends_.emplace_hint(after, begin, end);
  }

  // The first integer from 0 on that is missing.
  int64_t Prefix() const { return ends_.contains(0) ? ends_.at(0) : 0; }

  int64_t ranges() const { return std::ssize(ends_); }

 private:
  std::map<int64_t, int64_t> ends_;  // By begin.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_RANGE_SET_H_
