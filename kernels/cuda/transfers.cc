#include "lossd/kernels/cuda/transfers.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kStageBytes = int64_t{8} << 20;  // A large wire piece before its rounding.
constexpr size_t kPartBytes = 1 << 20;
constexpr size_t kStages = 48;

}  // namespace

absl::StatusOr<std::shared_ptr<Transfers>> Transfers::Create() {
  auto transfers = std::make_shared<Transfers>();
  ABSL_ASSIGN_OR_RETURN(transfers->to_device_, CreateStream());
  ABSL_ASSIGN_OR_RETURN(transfers->to_host_, CreateStream());
  void* pinned = nullptr;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMallocHost(&pinned, kStages * kStageBytes), "pinning memory"));
  transfers->pinned_.reset(pinned);
  for (size_t i = 0; i < kStages; ++i) {
    ABSL_ASSIGN_OR_RETURN(Event copied, CreateEvent());
    transfers->stages_.push_back({static_cast<char*>(pinned) + i * kStageBytes, std::move(copied)});
  }
  for (Stage& stage : transfers->stages_) transfers->Release(&stage);
  return transfers;
}

Transfers::Stage* Transfers::Acquire() {
  const auto any = +[](std::vector<Stage*>* free) { return !free->empty(); };
  const absl::MutexLock lock(mu_, absl::Condition(any, &free_));
  Stage* const stage = free_.back();
  free_.pop_back();
  return stage;
}

void Transfers::Release(Stage* stage) {
  const absl::MutexLock lock(mu_);
  free_.push_back(stage);
}

// A reader may keep what it is lent for long. The other half keeps every copy moving meanwhile.
bool Transfers::CanLend() {
  const absl::MutexLock lock(mu_);
  return free_.size() >= kStages / 2;
}

absl::Status Transfers::Await(cudaError_t error, const Stage& stage, const Stream& stream) {
  if (error == cudaSuccess) error = cudaEventRecord(stage.copied.get(), stream.get());
  if (error == cudaSuccess) error = cudaEventSynchronize(stage.copied.get());
  return ToStatus(error, "copying");
}

absl::Status Transfers::Write(void* device, const absl::Cord& bytes) {
  Stage* const stage = Acquire();
  const absl::Cleanup release = [&] { Release(stage); };
  for (size_t offset = 0; offset < bytes.size(); offset += kStageBytes) {
    // Each part goes to the device while the next is being staged.
    const size_t end = std::min<size_t>(offset + kStageBytes, bytes.size());
    cudaError_t error = cudaSuccess;
    for (size_t at = offset; at < end && error == cudaSuccess; at += kPartBytes) {
      char* const staged = stage->data + (at - offset);
      const size_t count =
          absl::CopyCordToSpan(bytes.Subcord(at, kPartBytes), {staged, kPartBytes});
      error = cudaMemcpyAsync(static_cast<char*>(device) + at, staged, count, cudaMemcpyDefault,
                              to_device_.get());
    }
    ABSL_RETURN_IF_ERROR(Await(error, *stage, to_device_));
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Cord> Transfers::Read(const void* device, int64_t bytes) {
  absl::Cord result;
  for (int64_t offset = 0; offset < bytes; offset += kStageBytes) {
    Stage* const stage = Acquire();
    const std::string_view staged(stage->data, std::min(kStageBytes, bytes - offset));
    absl::Cord loan = absl::MakeCordFromExternal(
        staged, [self = shared_from_this(), stage] { self->Release(stage); });
    const cudaError_t error =
        cudaMemcpyAsync(stage->data, static_cast<const char*>(device) + offset, staged.size(),
                        cudaMemcpyDefault, to_host_.get());
    ABSL_RETURN_IF_ERROR(Await(error, *stage, to_host_));
    result.Append(CanLend() ? std::move(loan) : absl::Cord(std::string(staged)));
  }
  return result;
}

absl::Status Transfers::Copy(const Matrix& from, const Matrix& to) {
  Stage* const stage = Acquire();  // For its event.
  const absl::Cleanup release = [&] { Release(stage); };
  const int64_t size = SizeOf(from.dtype);
  const cudaError_t error =
      cudaMemcpy2DAsync(to.data, to.pitch() * size, from.data, from.pitch() * size,
                        from.row_bytes(), from.rows, cudaMemcpyDeviceToDevice, to_device_.get());
  return Await(error, *stage, to_device_);
}

}  // namespace lossd::kernels
