// What this process may use of its host. Slurm, systemd and containers all set that in control
// groups, and a limit on any group above the process's own holds for it too.

#ifndef LOSSD_KERNELS_API_HOST_LIMITS_H_
#define LOSSD_KERNELS_API_HOST_LIMITS_H_

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace lossd::kernels {

// The folders of the process's group and of those above it, in both versions of control groups.
// `root` stands for "/".
inline std::vector<std::filesystem::path> ControlGroups(const std::filesystem::path& root,
                                                        std::string_view controller) {
  const auto has_controller = [&](std::string_view list) {
    const std::vector<std::string_view> names = absl::StrSplit(list, ',');
    return std::ranges::find(names, controller) != names.end();
  };
  const auto unescaped = [](std::string_view path) -> std::filesystem::path {
    return absl::StrReplaceAll(path,
                               {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
  };
  std::filesystem::path own_v1, own_v2;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLERS:PATH
    const std::vector<std::string_view> words = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (words.size() == 3 && words[1].empty()) own_v2 = words[2];
    if (words.size() == 3 && has_controller(words[1])) own_v1 = words[2];
  }

  std::vector<std::filesystem::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  // ID PARENT DEVICE GROUP FOLDER ... - TYPE SOURCE OPTIONS
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string_view> words = absl::StrSplit(line, ' ');
    if (words.size() < 10) continue;
    const std::string_view type = words[words.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || !has_controller(words.back()))) continue;
    // A container may be shown only a part of the tree.
    const auto below =
        (type == "cgroup2" ? own_v2 : own_v1).lexically_relative(unescaped(words[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / unescaped(words[4]).relative_path());
    for (const auto& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

// The host's memory, or the least limit of a group if that is lower.
inline int64_t HostMemoryBytes(const std::filesystem::path& root = "/") {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const auto& group : ControlGroups(root, "memory")) {
    // Past memory.high a process is stalled. Version 2 writes "max" for no limit.
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / file) >> limit) bytes = std::min(bytes, limit);
    }
    // Version 1 tells here of the groups that a container is not shown.
    std::ifstream statistics(group / "memory.stat");
    std::string name;
    for (int64_t value = 0; statistics >> name >> value;) {
      if (name == "hierarchical_memory_limit") bytes = std::min(bytes, value);
    }
  }
  return bytes;
}

// The least quota of a group, in CPUs and rounded up; INT64_MAX if none has one.
inline int64_t CpuQuota(const std::filesystem::path& root = "/") {
  int64_t cpus = INT64_MAX;
  for (const auto& group : ControlGroups(root, "cpu")) {
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota - 1) / period + 1);
  }
  return cpus;
}

// The CPUs that the process could run on when it first asked, or its quota if that is lower.
inline int HostCpus() {
  static const int cpus = [] {
    cpu_set_t allowed;
    const bool known = sched_getaffinity(getpid(), sizeof(allowed), &allowed) == 0;
    const int64_t count = known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return static_cast<int>(std::min(count, CpuQuota()));
  }();
  return cpus;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_API_HOST_LIMITS_H_
