#include "lossd/kernels/cuda/cuda_backend.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/cuda/gemm.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/cuda/transfers.h"
#include "lossd/kernels/serial_queue.h"
#include "lossd/kernels/usage.h"

namespace lossd::kernels {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : index_(index) {}

  absl::Status Start(bool portable_kernels) {
    cudaDeviceProp properties;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(index_), "opening the device"));
    ABSL_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, index_), "starting"));
    if (properties.major < 8) {
      return absl::FailedPreconditionError(
          absl::StrFormat("%s has compute capability %d.%d, and lossd needs 8.0 or later",
                          properties.name, properties.major, properties.minor));
    }
    hopper_ = properties.major == 9 && !portable_kernels;
    has_fp8_ = properties.major * 10 + properties.minor >= 89;
    multiprocessors_ = properties.multiProcessorCount;
    description_ = absl::StrFormat("cuda:%d (%s, %s kernels)", index_, properties.name,
                                   hopper_ ? "Hopper" : "portable");
    ABSL_ASSIGN_OR_RETURN(queue_, CreateStream());
    ABSL_ASSIGN_OR_RETURN(memory_stream_, CreateStream());
    ABSL_ASSIGN_OR_RETURN(gemm_, CudaGemm::Create());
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
    size_t total = 0;
    return ToStatus(cudaMemGetInfo(&free_bytes_, &total), "starting");
  }

  std::string description() const override { return description_; }
  int64_t memory_bytes() const override { return static_cast<int64_t>(free_bytes_); }
  int64_t peak_bytes() const override { return usage_.peak(); }
  bool can_split() const override { return has_fp8_; }

  absl::Status health() const override {
    const absl::MutexLock lock(mu_);
    return health_;
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    cudaSetDevice(index_);
    void* memory = nullptr;
    cudaError_t error = cudaMallocFromPoolAsync(&memory, std::max<int64_t>(bytes, 1), pool_.get(),
                                                memory_stream_.get());
    if (error == cudaSuccess) error = cudaStreamSynchronize(memory_stream_.get());
    ABSL_RETURN_IF_ERROR(Watch(ToStatus(error, absl::StrFormat("allocating %d bytes", bytes))));
    usage_.Add(bytes);
    return Buffer(static_cast<std::byte*>(memory), [this, bytes](std::byte* data) {
      cudaSetDevice(index_);
      cudaFreeAsync(data, memory_stream_.get());
      usage_.Add(-bytes);
    });
  }

  absl::Status Write(void* device, const absl::Cord& bytes) override {
    cudaSetDevice(index_);
    return Watch(transfers_->Write(device, bytes));
  }

  absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes) override {
    cudaSetDevice(index_);
    absl::StatusOr<absl::Cord> result = transfers_->Read(device, bytes);
    ABSL_RETURN_IF_ERROR(Watch(result.status()));
    return result;
  }

  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    cudaSetDevice(index_);
    absl::Status status = work(operators::Device::Cuda(cudaStreamPerThread));
    status.Update(ToStatus(cudaStreamSynchronize(cudaStreamPerThread), "computing"));
    return Watch(status);
  }

  absl::Status Zero(void* device, int64_t bytes) override {
    return Launched(cudaMemsetAsync(device, 0, bytes, queue()));
  }

  absl::Status Gemm(const GemmArgs& args) override {
    if (!args.split) return gemm_.Launch(args, queue());
    ABSL_RETURN_IF_ERROR(Launched(PrepareSplitOperands(args, queue())));
    ABSL_RETURN_IF_ERROR(gemm_.LaunchTail(args, queue()));
    return Launched(AddLargeEntries(args, queue()));
  }

  absl::Status ProjectAndScore(const RowFunction& function, const ProjectArgs& args) override {
    if (!hopper_) return Backend::ProjectAndScore(function, args);
    const std::optional<cudaError_t> fused =
        ProjectHopper(function, args, multiprocessors_, queue());
    return fused ? Launched(*fused) : Backend::ProjectAndScore(function, args);
  }

  absl::Status Score(const RowFunction& function, const ScoreArgs& args) override {
    return Launched(hopper_ && FitsCluster(args) ? ScoreHopper(function, args, queue())
                                                 : ScorePortable(function, args, queue()));
  }

  absl::Status Normalize(const NormalizeArgs& args) override {
    return Launched(kernels::Normalize(args, queue()));
  }

  absl::Status SpreadTail(const SpreadTailArgs& args) override {
    return Launched(kernels::SpreadTail(args, queue()));
  }

  absl::Status FindPeak(const PeakArgs& args) override {
    return Launched(kernels::FindPeak(args, queue()));
  }

  absl::Status Gather(const GatherArgs& args) override {
    return Launched(kernels::Gather(args, queue()));
  }

  absl::Status Combine(const CombineArgs& args) override {
    return Launched(kernels::Combine(args, queue()));
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    cudaStream_t stream = queue();
    absl::StatusOr<Event> event = CreateEvent(cudaEventBlockingSync);
    const absl::Status recorded =
        event.ok() ? Launched(cudaEventRecord(event->get(), stream)) : event.status();
    waiter_.Post([this, recorded, event = std::move(event), done = std::move(done)]() mutable {
      cudaSetDevice(index_);
      const cudaError_t error =
          recorded.ok() ? cudaEventSynchronize(event->get()) : cudaStreamSynchronize(queue_.get());
      std::move(done)(Watch(ToStatus(error, "computing")));
    });
  }

 private:
  cudaStream_t queue() const {
    cudaSetDevice(index_);
    return queue_.get();
  }

  absl::Status Launched(cudaError_t error) { return Watch(ToStatus(error, "launching a kernel")); }

  // The one place where a fatal error is latched. A context that has had one fails every call.
  absl::Status Watch(absl::Status status) {
    if (status.ok()) return status;
    const cudaError_t state = cudaStreamQuery(queue_.get());
    if (state != cudaSuccess && state != cudaErrorNotReady) {
      const absl::MutexLock lock(mu_);
      health_.Update(status);
    }
    return status;
  }

  int index_;
  bool hopper_ = false;
  bool has_fp8_ = false;
  int multiprocessors_ = 0;
  std::string description_;
  size_t free_bytes_ = 0;
  Usage usage_;
  Stream queue_;
  Stream memory_stream_;  // Never has work, so allocation waits for nothing.
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  CudaGemm gemm_;
  std::shared_ptr<Transfers> transfers_;
  mutable absl::Mutex mu_;
  absl::Status health_ ABSL_GUARDED_BY(mu_);
  SerialQueue waiter_;  // Last, so that it drains while the rest still stands.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int index, bool portable_kernels) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "no GPU can be used: %s. lossd needs an NVIDIA GPU and a driver for CUDA %d",
        cudaGetErrorString(error), CUDART_VERSION / 1000));
  }
  if (index >= count) {
    return absl::FailedPreconditionError(
        absl::StrFormat("there is no cuda:%d; CUDA sees %d GPUs", index, count));
  }
  auto backend = std::make_unique<CudaBackend>(index);
  if (const absl::Status status = backend->Start(portable_kernels); !status.ok()) {
    return absl::FailedPreconditionError(status.message());
  }
  return backend;
}

}  // namespace lossd::kernels
