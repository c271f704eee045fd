#ifndef LOSSD_KERNELS_BACKEND_H_
#define LOSSD_KERNELS_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "lossd/kernels/operators/tensor.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

// Device memory, aligned to 256 bytes. It must outlive the queued work that uses it, and must not
// outlive its back end.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A device that lossd has to itself: memory, copies that overlap the work, and a stream of its own.
// A caller who has all that needs only a Queue.
class Backend {
 public:
  virtual ~Backend() = default;

  // To be used from one thread at a time.
  virtual Queue& queue() const = 0;

  const DeviceTraits& traits() const { return queue().traits(); }

  // "cpu ..." or "cuda:N ...".
  std::string description() const { return traits().description; }

  // The memory that was there for the taking when the back end started.
  virtual int64_t memory_bytes() const = 0;

  // Not OK once the device has failed for good, which only a new process mends.
  virtual absl::Status health() const = 0;

  // The next five block, are thread-safe, and neither wait for the queue nor hold it up.

  // Uninitialised. RESOURCE_EXHAUSTED if the device is full.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;
  virtual absl::Status Write(void* device, const absl::Cord& bytes) = 0;
  virtual absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes) = 0;
  // Within the device, between matrices of one shape and dtype.
  virtual absl::Status Copy(const Matrix& from, const Matrix& to) = 0;

  // Has `work` call lossd::operators on this device, and waits for their results.
  virtual absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) = 0;

  // Calls `done`, on any thread, once the work queued so far has run. Calls come in order.
  virtual void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) = 0;

  // Write and Read, for host arrays.
  template <typename T>
  absl::Status WriteArray(void* device, std::span<const T> values) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    return Write(device, absl::MakeCordFromExternal(bytes, [] {}));
  }

  template <typename T>
  absl::Status ReadArray(const void* device, std::span<T> values) {
    const absl::StatusOr<absl::Cord> bytes = Read(device, values.size_bytes());
    if (!bytes.ok()) return bytes.status();
    std::ignore =
        absl::CopyCordToSpan(*bytes, {reinterpret_cast<char*>(values.data()), values.size_bytes()});
    return absl::OkStatus();
  }
};

struct BackendOptions {
  // "cpu", "cuda", "cuda:N", or "auto" for the first GPU if there is one.
  std::string device = "auto";
  // Uses the row kernel that runs on any card, even where Hopper's would.
  bool portable_kernels = false;
};

// FAILED_PRECONDITION, with the reason, if the device cannot be used.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const BackendOptions& options);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_BACKEND_H_
