// What the C++ benchmarks share. `python -m bench` writes a workload's tensors to a folder, runs
// these programs on it, and reads one JSON object from each.

#ifndef LOSSD_BENCH_HARNESS_H_
#define LOSSD_BENCH_HARNESS_H_

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/log/check.h"
#include "absl/time/clock.h"

// Included by each program's one source file.
ABSL_FLAG(std::string, folder, "", "Holds the workload's tensors, as NAME.bin.");
ABSL_FLAG(int64_t, rows, 0, "Rows of hidden states.");
ABSL_FLAG(int64_t, vocab, 0, "The vocabulary's size.");
ABSL_FLAG(int64_t, hidden, 0, "The student's hidden size.");
ABSL_FLAG(int64_t, teacher_hidden, 0, "The teacher's hidden size; 0 for none.");
ABSL_FLAG(double, seconds, 1.2, "How long to time for, after half as long of the same work.");

namespace lossd::bench {

inline std::filesystem::path PathOf(std::string_view name) {
  return std::filesystem::path(absl::GetFlag(FLAGS_folder)) / (std::string(name) + ".bin");
}

// The tensor's bytes, for the rest of the program.
inline std::string_view Load(std::string_view name) {
  const size_t bytes = std::filesystem::file_size(PathOf(name));
  const int file = open(PathOf(name).c_str(), O_RDONLY);
  const void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
  CHECK(data != MAP_FAILED) << PathOf(name);
  close(file);
  return {static_cast<const char*>(data), bytes};
}

// The median of back-to-back runs, each after an untimed `prepare`.
template <typename Work, typename Prepare = void (*)()>
double MedianMs(Work work, Prepare prepare = [] {}) {
  const absl::Duration length = absl::Seconds(absl::GetFlag(FLAGS_seconds));
  std::vector<double> times;
  for (const auto& [period, least] : {std::pair(length / 2, 1), std::pair(length, 3)}) {
    times.clear();
    for (const absl::Time end = absl::Now() + period;
         absl::Now() < end || std::ssize(times) < least;) {
      prepare();
      const absl::Time start = absl::Now();
      work();
      times.push_back(absl::ToDoubleMilliseconds(absl::Now() - start));
    }
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace lossd::bench

#endif  // LOSSD_BENCH_HARNESS_H_
