// In a build with CUDA, see cuda/gpu_memory.cu.

#include "lossd/kernels/gpu_memory.h"

#include "lossd/kernels/cuda/open.h"

#ifndef LOSSD_WITH_CUDA

namespace lossd::kernels {

bool GpuStream::IsUsable() const { return MakeMark().ok(); }

absl::Status GpuStream::Copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) const {
  return MakeMark().status();
}

absl::StatusOr<GpuStream::Mark> GpuStream::MakeMark() const {
  return OpenCudaQueue({device, stream}).status();
}

absl::Status GpuStream::Hash(std::span<const std::byte> /*bytes*/, Digest* /*out*/) const {
  return MakeMark().status();
}

}  // namespace lossd::kernels

#endif
