#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/cuda/open.h"
#include "lossd/kernels/cuda/transfers.h"
#include "lossd/kernels/serial_queue.h"

namespace lossd::kernels {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : index_(index) {}

  absl::Status Start(bool portable_kernels) {
    const DeviceGuard guard(index_);
    ABSL_ASSIGN_OR_RETURN(stream_, CreateStream());
    ABSL_ASSIGN_OR_RETURN(queue_, OpenCudaQueue({index_, stream_.get(), portable_kernels}));
    ABSL_ASSIGN_OR_RETURN(memory_stream_, CreateStream());
    ABSL_ASSIGN_OR_RETURN(transfers_, Transfers::Create());

    // Freed memory stays in the pool, since cudaFree would wait for the whole device.
    const cudaMemPoolProps pool_properties = {.allocType = cudaMemAllocationTypePinned,
                                              .location = {cudaMemLocationTypeDevice, index_}};
    cudaMemPool_t pool = nullptr;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaMemPoolCreate(&pool, &pool_properties), "starting"));
    pool_.reset(pool);
    uint64_t keep = UINT64_MAX;
    ABSL_RETURN_IF_ERROR(ToStatus(
        cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "starting"));
    ABSL_RETURN_IF_ERROR(TryKernels());
    size_t total = 0;
    return ToStatus(cudaMemGetInfo(&free_bytes_, &total), "starting");
  }

  Queue& queue() const override { return *queue_; }
  int64_t memory_bytes() const override { return static_cast<int64_t>(free_bytes_); }

  absl::Status health() const override {
    const absl::MutexLock lock(mu_);
    return health_;
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    const DeviceGuard guard(index_);
    void* memory = nullptr;
    cudaError_t error = cudaMallocFromPoolAsync(&memory, std::max<int64_t>(bytes, 1), pool_.get(),
                                                memory_stream_.get());
    if (error == cudaSuccess) error = cudaStreamSynchronize(memory_stream_.get());
    ABSL_RETURN_IF_ERROR(Watch(ToStatus(error, absl::StrFormat("allocating %d bytes", bytes))));
    return Buffer(static_cast<std::byte*>(memory), [this](std::byte* data) {
      const DeviceGuard guard(index_);
      cudaFreeAsync(data, memory_stream_.get());
    });
  }

  absl::Status Write(void* device, const absl::Cord& bytes) override {
    const DeviceGuard guard(index_);
    return Watch(transfers_->Write(device, bytes));
  }

  absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes) override {
    const DeviceGuard guard(index_);
    absl::StatusOr<absl::Cord> result = transfers_->Read(device, bytes);
    ABSL_RETURN_IF_ERROR(Watch(result.status()));
    return result;
  }

  absl::Status Copy(const Matrix& from, const Matrix& to) override {
    const DeviceGuard guard(index_);
    return Watch(transfers_->Copy(from, to));
  }

  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    const DeviceGuard guard(index_);
    absl::Status status = work(operators::Device::Cuda(cudaStreamPerThread));
    status.Update(ToStatus(cudaStreamSynchronize(cudaStreamPerThread), "computing"));
    return Watch(status);
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    const DeviceGuard guard(index_);
    absl::StatusOr<Event> event = CreateEvent(cudaEventBlockingSync);
    const absl::Status recorded =
        event.ok() ? ToStatus(cudaEventRecord(event->get(), stream_.get()), "computing")
                   : event.status();
    waiter_.Post([this, recorded, event = std::move(event), done = std::move(done)]() mutable {
      const DeviceGuard guard(index_);
      const cudaError_t error =
          recorded.ok() ? cudaEventSynchronize(event->get()) : cudaStreamSynchronize(stream_.get());
      std::move(done)(Watch(ToStatus(error, "computing")));
    });
  }

 private:
  // So that a card which this build has no code for, or a broken one, fails here and not in a call.
  absl::Status TryKernels() {
    ABSL_ASSIGN_OR_RETURN(const Buffer memory, Allocate(2 * sizeof(float)));
    auto* const floats = reinterpret_cast<float*>(memory.get());
    std::array<float, 2> values = {3, 0};
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
    const Matrix in = {floats, DType::kFloat32, 1, 1};
    ABSL_RETURN_IF_ERROR(queue_->Upload(floats, bytes));
    ABSL_RETURN_IF_ERROR(queue_->Rescale({in, {floats + 1, DType::kFloat32, 1, 1}, floats}));
    ABSL_RETURN_IF_ERROR(queue_->Download({{{floats, bytes}}}, [] { return absl::OkStatus(); }));
    return values[1] == 9 ? absl::OkStatus()
                          : absl::InternalError("the GPU gave a wrong result in its first kernel");
  }

  // The one place where a fatal error is latched. A context that has had one fails every call.
  absl::Status Watch(absl::Status status) {
    if (status.ok()) return status;
    const cudaError_t state = cudaStreamQuery(stream_.get());
    if (state != cudaSuccess && state != cudaErrorNotReady) {
      const absl::MutexLock lock(mu_);
      health_.Update(status);
    }
    return status;
  }

  int index_;
  size_t free_bytes_ = 0;
  Stream stream_;
  std::unique_ptr<Queue> queue_;
  Stream memory_stream_;  // Never has work, so allocation waits for nothing.
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  std::shared_ptr<Transfers> transfers_;
  mutable absl::Mutex mu_;
  absl::Status health_ ABSL_GUARDED_BY(mu_);
  SerialQueue waiter_;  // Last, so that it drains while the rest still stands.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int index, bool portable_kernels) {
  ABSL_RETURN_IF_ERROR(OpenCudaQueue({index}).status());  // Says best why it cannot be used.
  auto backend = std::make_unique<CudaBackend>(index);
  if (const absl::Status status = backend->Start(portable_kernels); !status.ok()) {
    return absl::FailedPreconditionError(status.message());
  }
  return backend;
}

}  // namespace lossd::kernels
