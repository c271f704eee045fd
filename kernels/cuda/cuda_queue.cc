#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/cuda/gemm.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/cuda/open.h"

namespace lossd::kernels {
namespace {

// A copy from pageable memory that is no larger than this never waits for its stream.
constexpr size_t kUploadBytes = 64 << 10;

// What all of a GPU's queues share. It lasts as long as the process.
struct Gpu {
  int index = 0;
  cudaDeviceProp properties = {};
  int cluster_blocks = 0;
  CudaGemm gemm;
  Stream downloads;
};

absl::StatusOr<Gpu> OpenGpu(int index) {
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
  const DeviceGuard guard(index);
  Gpu gpu = {.index = index};
  const cudaDeviceProp& properties = gpu.properties;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&gpu.properties, index), "starting"));
  if (properties.major < 8) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has compute capability %d.%d, and lossd needs 8.0 or later",
                        properties.name, properties.major, properties.minor));
  }
  if (properties.major == 9) gpu.cluster_blocks = LargestCluster();
  ABSL_ASSIGN_OR_RETURN(gpu.downloads, CreateStream());
  ABSL_ASSIGN_OR_RETURN(gpu.gemm, CudaGemm::Create());
  return gpu;
}

absl::StatusOr<const Gpu*> FindGpu(int index) {
  static absl::NoDestructor<absl::Mutex> mu;
  static absl::NoDestructor<std::map<int, Gpu>> opened;
  const absl::MutexLock lock(*mu);
  if (const auto found = opened->find(index); found != opened->end()) return &found->second;
  absl::StatusOr<Gpu> gpu = OpenGpu(index);
  if (!gpu.ok()) return absl::FailedPreconditionError(gpu.status().message());
  return &opened->emplace(index, *std::move(gpu)).first->second;
}

class CudaQueue final : public Queue {
 public:
  CudaQueue(const Gpu& gpu, const QueueOptions& options) : gpu_(gpu), stream_(options.stream) {
    const cudaDeviceProp& properties = gpu.properties;
    hopper_ = {properties.multiProcessorCount,
               std::min(gpu.cluster_blocks, options.most_cluster_blocks)};
    const bool hopper = hopper_.cluster_blocks >= 2 && !options.portable_kernels;
    traits_ = {.description = absl::StrFormat("cuda:%d (%s, %s kernels)", gpu.index,
                                              properties.name, hopper ? "Hopper" : "portable"),
               .is_cuda = true,
               .is_hopper = hopper,
               .has_fp8 = properties.major * 10 + properties.minor >= 89};
  }

  const DeviceTraits& traits() const override { return traits_; }

  absl::Status Upload(void* device, std::span<const std::byte> bytes) override {
    const DeviceGuard guard(gpu_.index);
    cudaError_t error = CheckNotCapturing();
    for (size_t at = 0; at < bytes.size() && error == cudaSuccess; at += kUploadBytes) {
      error = cudaMemcpyAsync(static_cast<std::byte*>(device) + at, &bytes[at],
                              std::min(kUploadBytes, bytes.size() - at), cudaMemcpyHostToDevice,
                              stream_);
    }
    return ToStatus(error, "copying");
  }

  absl::Status Download(std::span<const Copy> copies,
                        absl::FunctionRef<absl::Status()> meanwhile) override {
    const DeviceGuard guard(gpu_.index);
    ABSL_RETURN_IF_ERROR(ToStatus(CheckNotCapturing(), "copying"));
    ABSL_ASSIGN_OR_RETURN(const Event written, CreateEvent());
    ABSL_RETURN_IF_ERROR(ToStatus(cudaEventRecord(written.get(), stream_), "computing"));
    ABSL_RETURN_IF_ERROR(meanwhile());
    cudaError_t error = cudaEventSynchronize(written.get());
    for (const auto& [from, to] : copies) {
      if (error != cudaSuccess || to.empty()) continue;
      error =
          cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, gpu_.downloads.get());
    }
    if (error == cudaSuccess) error = cudaStreamSynchronize(gpu_.downloads.get());
    return ToStatus(error, "computing");
  }

  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    const DeviceGuard guard(gpu_.index);
    return work(operators::Device::Cuda(stream_));
  }

  absl::Status Zero(void* device, int64_t bytes) override {
    return Launch(cudaMemsetAsync, device, 0, bytes);
  }

  absl::Status CopyMatrix(const Matrix& from, const Matrix& to) override {
    const int64_t size = SizeOf(from.dtype);
    return Launch(cudaMemcpy2DAsync, to.data, to.pitch() * size, from.data, from.pitch() * size,
                  from.row_bytes(), from.rows, cudaMemcpyDeviceToDevice);
  }

  absl::Status Gemm(const GemmArgs& args) override {
    const DeviceGuard guard(gpu_.index);
    if (!args.split) return gpu_.gemm.Launch(args, stream_);
    ABSL_RETURN_IF_ERROR(Launch(PrepareSplitOperands, args));
    ABSL_RETURN_IF_ERROR(gpu_.gemm.LaunchTail(args, stream_));
    return Launch(AddLargeEntries, args);
  }

  absl::Status ProjectAndScore(const RowFunction& function, const ProjectArgs& args) override {
    if (!traits_.is_hopper) return Queue::ProjectAndScore(function, args);
    const DeviceGuard guard(gpu_.index);
    const std::optional<cudaError_t> fused = ProjectHopper(function, args, hopper_, stream_);
    return fused ? ToStatus(*fused, "launching a kernel") : Queue::ProjectAndScore(function, args);
  }

  absl::Status Score(const RowFunction& function, const ScoreArgs& args) override {
    return traits_.is_hopper && FitsCluster(args, hopper_)
               ? Launch(ScoreHopper, function, args, hopper_)
               : Launch(ScorePortable, function, args);
  }

  absl::Status Replay(const RowFunction& function, const ReplayArgs& args) override {
    return Launch(kernels::Replay, function, args);
  }

  absl::Status ProjectAndReplay(const RowFunction& function, const Projection& projection,
                                const ReplayArgs& args) override {
    return Launch(ReplayHopper, function, projection, args, hopper_);
  }

  absl::Status Normalize(const NormalizeArgs& args) override {
    return Launch(kernels::Normalize, args);
  }

  absl::Status SpreadTail(const SpreadTailArgs& args) override {
    return Launch(kernels::SpreadTail, args);
  }

  absl::Status GatherClasses(const GatherClassesArgs& args) override {
    return Launch(kernels::GatherClasses, args);
  }

  absl::Status SpreadAndScore(const RowFunction& function, const AcrossArgs& given) override {
    AcrossArgs args = given;
    args.score.student_softmax = args.softmaxes;
    args.score.teacher_softmax = args.softmaxes + args.score.rows;
    const auto shared_bytes = static_cast<int>(gpu_.properties.sharedMemPerBlockOptin);
    ABSL_RETURN_IF_ERROR(Launch(SpreadClasses, function, args, shared_bytes));
    return Score(function, args.score);
  }

  absl::Status Report(const ReportArgs& args) override { return Launch(kernels::Report, args); }
  absl::Status FindPeak(const PeakArgs& args) override { return Launch(kernels::FindPeak, args); }
  absl::Status Gather(const GatherArgs& args) override { return Launch(kernels::Gather, args); }
  absl::Status MeanRow(const MeanRowArgs& args) override { return Launch(kernels::MeanRow, args); }
  absl::Status Combine(const CombineArgs& args) override { return Launch(kernels::Combine, args); }
  absl::Status Rescale(const RescaleArgs& args) override { return Launch(kernels::Rescale, args); }

 private:
  absl::Status Launch(auto launcher, const auto&... arguments) const {
    const DeviceGuard guard(gpu_.index);
    return ToStatus(launcher(arguments..., stream_), "launching a kernel");
  }

  // A graph would replay the copy from host memory that is long gone.
  cudaError_t CheckNotCapturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t error = cudaStreamIsCapturing(stream_, &status);
    return status == cudaStreamCaptureStatusNone ? error : cudaErrorStreamCaptureUnsupported;
  }

  const Gpu& gpu_;
  cudaStream_t stream_;
  Hopper hopper_;
  DeviceTraits traits_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> OpenCudaQueue(const QueueOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Gpu* gpu, FindGpu(options.cuda_device));
  return std::make_unique<CudaQueue>(*gpu, options);
}

}  // namespace lossd::kernels
