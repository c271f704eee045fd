// Ownership of CUDA's objects, and its errors as statuses.

#ifndef LOSSD_KERNELS_CUDA_HANDLES_H_
#define LOSSD_KERNELS_CUDA_HANDLES_H_

#include <cuda.h>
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

// Makes a device the thread's current one for a scope. It restores the driver's context, and not a
// device's number: for a thread that had none, that would start a context on device 0.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) {
    if (Driver().get != nullptr) Driver().get(&before_);
    cudaSetDevice(index);
  }

  ~DeviceGuard() {
    if (Driver().set != nullptr) Driver().set(before_);
  }

  DeviceGuard(const DeviceGuard&) = delete;

 private:
  struct Functions {
    decltype(cuCtxGetCurrent)* get;
    decltype(cuCtxSetCurrent)* set;
  };

  // Linking the driver's library would keep lossd from loading on a machine without a GPU.
  static const Functions& Driver() {
    const auto find = [](const char* name) {
      void* function = nullptr;
      cudaGetDriverEntryPointByVersion(name, &function, CUDART_VERSION, cudaEnableDefault);
      return function;
    };
    static const Functions functions = {
        reinterpret_cast<decltype(Functions::get)>(find("cuCtxGetCurrent")),
        reinterpret_cast<decltype(Functions::set)>(find("cuCtxSetCurrent"))};
    return functions;
  }

  CUcontext before_ = nullptr;
};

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
