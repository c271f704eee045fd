#ifndef LOSSD_CLIENT_TRANSPORT_PARALLEL_H_
#define LOSSD_CLIENT_TRANSPORT_PARALLEL_H_

#include <algorithm>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "lossd/kernels/api/host_limits.h"

namespace lossd::client::internal {

// How many threads it pays to have read that much memory.
inline int ThreadsFor(int64_t bytes) {
  const int64_t cores = std::min(kernels::HostCpus(), 16);
  return static_cast<int>(std::clamp<int64_t>(bytes >> 24, 1, cores));
}

// Cuts [0, count) into `parts` even ranges, and runs work(begin, end) on a thread for each, the
// caller's among them. Blocks until all have ended, and returns the first range's error, if any.
inline absl::Status ForEachRange(int64_t count, int parts,
                                 absl::FunctionRef<absl::Status(int64_t, int64_t)> work) {
  std::vector<absl::Status> statuses(parts);
  const auto run = [&](int part) {
    statuses[part] = work(count * part / parts, count * (part + 1) / parts);
  };
  {
    std::vector<std::jthread> threads;
    for (int part = 1; part < parts; ++part) threads.emplace_back(run, part);
    run(0);
  }
  for (const absl::Status& status : statuses) statuses[0].Update(status);
  return statuses[0];
}

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_PARALLEL_H_
