#include "lossd/kernels/api/host_limits.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/log/check.h"
#include "gtest/gtest.h"

namespace lossd::kernels {
namespace {

constexpr char kUnified[] = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

class HostLimitsTest : public testing::Test {
 protected:
  HostLimitsTest() { PCHECK(mkdtemp(root_.data()) != nullptr); }
  ~HostLimitsTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, std::string_view contents) const {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << contents;
  }

  std::string root_ = testing::TempDir() + "lossd-XXXXXX";
};

TEST_F(HostLimitsTest, WithoutGroupsTheHostIsTheLimit) {
  EXPECT_EQ(HostMemoryBytes(root_), sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE));
  EXPECT_EQ(CpuQuota(root_), INT64_MAX);
}

TEST_F(HostLimitsTest, Version2TakesTheLeastAlongItsOwnPath) {
  Write("/proc/self/mountinfo", kUnified);
  Write("/proc/self/cgroup", "0::/slurm/job:7/step\n");
  Write("/sys/fs/cgroup/slurm/memory.max", "9000\n");
  Write("/sys/fs/cgroup/slurm/cpu.max", "250000 100000\n");
  Write("/sys/fs/cgroup/slurm/job:7/memory.max", "5000\n");
  Write("/sys/fs/cgroup/slurm/job:7/cpu.max", "800000 100000\n");
  Write("/sys/fs/cgroup/slurm/job:7/step/memory.max", "max\n");
  Write("/sys/fs/cgroup/slurm/job:7/step/cpu.max", "max 100000\n");
  Write("/sys/fs/cgroup/slurm/job:8/memory.max", "1000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 5000);
  EXPECT_EQ(CpuQuota(root_), 3);
  Write("/sys/fs/cgroup/slurm/job:7/step/memory.high", "4000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 4000);
}

TEST_F(HostLimitsTest, AContainerOfVersion2SeesItsGroupAsTheRoot) {
  Write("/proc/self/mountinfo", kUnified);
  Write("/proc/self/cgroup", "0::/\n");
  Write("/sys/fs/cgroup/memory.max", "7000\n");
  Write("/sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 7000);
  EXPECT_EQ(CpuQuota(root_), 1);
}

TEST_F(HostLimitsTest, Version1HasAPathForEachController) {
  Write("/proc/self/mountinfo",
        "31 24 0:27 / /my\\040groups/memory rw - cgroup cgroup rw,memory\n"
        "32 24 0:28 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "33 24 0:29 / /cg/unified rw - cgroup2 cgroup2 rw\n");
  Write("/proc/self/cgroup", "4:memory:/a/b\n3:cpu,cpuacct:/c/d\n2:cpuset:/e\n0::/\n");
  Write("/my groups/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("/my groups/memory/a/memory.limit_in_bytes", "6000\n");
  Write("/my groups/memory/a/b/memory.limit_in_bytes", "8000\n");
  Write("/cg/cpu,cpuacct/c/cpu.cfs_quota_us", "200000\n");
  Write("/cg/cpu,cpuacct/c/cpu.cfs_period_us", "100000\n");
  Write("/cg/cpu,cpuacct/c/d/cpu.cfs_quota_us", "-1\n");
  Write("/cg/cpu,cpuacct/c/d/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 6000);
  EXPECT_EQ(CpuQuota(root_), 2);
}

TEST_F(HostLimitsTest, AContainerOfVersion1IsShownPartOfTheTree) {
  Write("/proc/self/mountinfo",
        "31 24 0:27 /pods/p /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "32 24 0:27 /pods/other /other ro - cgroup cgroup rw,memory\n");
  Write("/proc/self/cgroup", "4:memory:/pods/p/inner\n");
  Write("/other/memory.limit_in_bytes", "1000\n");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  Write("/sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "7000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 7000);
  Write("/sys/fs/cgroup/memory/memory.stat", "cache 1\nhierarchical_memory_limit 3000\n");
  EXPECT_EQ(HostMemoryBytes(root_), 3000);
}

}  // namespace
}  // namespace lossd::kernels
