// Ownership of CUDA's objects, and its errors as statuses.

#ifndef LOSSD_KERNELS_CUDA_HANDLES_H_
#define LOSSD_KERNELS_CUDA_HANDLES_H_

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace lossd::kernels {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

inline absl::Status ToStatus(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch in this thread would report it again.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kUnavailable,
          absl::StrCat("CUDA failed while ", doing, ": ", cudaGetErrorString(error))};
}

inline absl::StatusOr<Stream> CreateStream() {
  cudaStream_t stream = nullptr;
  const cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (error != cudaSuccess) return ToStatus(error, "creating a stream");
  return Stream(stream);
}

inline absl::StatusOr<Event> CreateEvent(unsigned flags = 0) {
  cudaEvent_t event = nullptr;
  const cudaError_t error = cudaEventCreateWithFlags(&event, flags | cudaEventDisableTiming);
  if (error != cudaSuccess) return ToStatus(error, "creating an event");
  return Event(event);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_HANDLES_H_
