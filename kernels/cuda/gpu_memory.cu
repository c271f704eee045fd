// The digest of api/digest.h. A warp takes one block of bytes at a time, and each of its lanes
// keeps the keys of its own words in registers.

#include <algorithm>
#include <memory>

#include "absl/status/status_macros.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/gpu_memory.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kLoads = kDigestBlockBytes / (32 * sizeof(uint4));
constexpr int64_t kMaxThreadBlocks = 1024;

// For the last block, and for memory that is not aligned.
__device__ __noinline__ uint4 LoadBytes(const uint8_t* data, int64_t at, int64_t bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (at + i < bytes) words[i / 4] |= uint32_t{data[at + i]} << (i % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

__global__ void __launch_bounds__(kThreads)
    DigestKernel(const uint8_t* data, int64_t bytes, Digest* out) {
  const int lane = threadIdx.x % 32;
  uint32_t keys[2][kLoads][4];
#pragma unroll
  for (int i = 0; i < 2 * kLoads * 4; ++i) {
    const int sum = i % 2, word = i / 2 % 4, load = i / 8;
    keys[sum][load][word] = DigestKey(sum, (load * 32 + lane) * 4 + word);
  }

  const bool aligned = reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
  Digest total;
  for (int64_t block = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
       block * kDigestBlockBytes < bytes; block += int64_t{gridDim.x} * kWarps) {
    const int64_t first = block * kDigestBlockBytes + lane * sizeof(uint4);
    uint4 words[kLoads];
    if (aligned && (block + 1) * kDigestBlockBytes <= bytes) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        words[i] = __ldcs(reinterpret_cast<const uint4*>(data + first) + i * 32);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) words[i] = LoadBytes(data, first + i * 512, bytes);
    }
    uint64_t sums[2] = {};
#pragma unroll
    for (int sum = 0; sum < 2; ++sum) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t* key = keys[sum][i];
        sums[sum] += DigestTerm(words[i].x, key[0], words[i].y, key[1]) +
                     DigestTerm(words[i].z, key[2], words[i].w, key[3]);
      }
      for (int apart = 16; apart > 0; apart /= 2) {
        sums[sum] += __shfl_xor_sync(~0u, sums[sum], apart);
      }
    }
    total += DigestOfBlock({sums[0], sums[1]}, block);
  }
  if (lane != 0) return;
  atomicAdd(reinterpret_cast<unsigned long long*>(&out->first), total.first);
  atomicAdd(reinterpret_cast<unsigned long long*>(&out->second), total.second);
}

}  // namespace

bool GpuStream::IsUsable() const {
  const DeviceGuard guard(device);
  cudaFuncAttributes unused;
  return ToStatus(cudaFuncGetAttributes(&unused, DigestKernel), "loading a kernel").ok();
}

absl::Status GpuStream::Hash(std::span<const std::byte> bytes, Digest* out) const {
  const DeviceGuard guard(device);
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(out, 0, sizeof(Digest), stream), "hashing"));
  // A warp takes several blocks, or making its keys would be most of its work.
  const int64_t blocks =
      std::clamp<int64_t>(bytes.size() / (16 * kWarps * kDigestBlockBytes), 1, kMaxThreadBlocks);
  DigestKernel<<<blocks, kThreads, 0, stream>>>(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                bytes.size(), out);
  return ToStatus(cudaGetLastError(), "hashing");
}

absl::Status GpuStream::Copy(void* to, const void* from, int64_t bytes) const {
  const DeviceGuard guard(device);
  return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
}

absl::StatusOr<GpuStream::Mark> GpuStream::MakeMark() const {
  const DeviceGuard guard(device);
  ABSL_ASSIGN_OR_RETURN(Event event, CreateEvent());
  ABSL_RETURN_IF_ERROR(ToStatus(cudaEventRecord(event.get(), stream), "copying"));
  return [device = device, event = std::shared_ptr<CUevent_st>(std::move(event))] {
    const DeviceGuard guard(device);
    return ToStatus(cudaEventSynchronize(event.get()), "copying");
  };
}

}  // namespace lossd::kernels
