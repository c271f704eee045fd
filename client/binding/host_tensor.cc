#include "lossd/binding/host_tensor.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "lossd/binding/threads.h"
#include "lossd/client/head.h"
#include "lossd/kernels/gpu_memory.h"

namespace lossd::binding {
namespace {

using kernels::GpuStream;

// Each part of a copy from a GPU can be sent as soon as it is there.
constexpr int64_t kMinPartBytes = 4 << 20;
constexpr int64_t kMaxParts = 32;

GpuStream StreamOf(const Array& array, uintptr_t stream) {
  Place place(stream);
  place.Add("the tensor", array);
  const kernels::QueueOptions where = place.options();
  if (where.cuda_device < 0) Check(absl::InvalidArgumentError("the tensor is not on a GPU"));
  return {where.cuda_device, where.stream};
}

client::DType ClientDType(kernels::DType dtype) {
  if (dtype == kernels::DType::kFloat32) return client::DType::kFloat32;
  return dtype == kernels::DType::kFloat16 ? client::DType::kFloat16 : client::DType::kBFloat16;
}

}  // namespace

class HostTensor::Memory final : public client::Storage {
 public:
  Memory(const Array& host, bool is_snapshot)
      : bytes_(BytesOf(host)), held_(Hold(host)), is_snapshot_(is_snapshot) {}

  // The host's memory must not be used again while a copy still touches it.
  ~Memory() override { Settle().IgnoreError(); }

  bool IsSnapshot() const override { return is_snapshot_; }

  // Before any other thread has it.
  absl::Status CopyFrom(std::span<const std::byte> source, const GpuStream& gpu) {
    ABSL_RETURN_IF_ERROR(CheckSize(source));
    const int64_t size = std::ssize(bytes_);
    part_bytes_ = std::max(kMinPartBytes, size / kMaxParts);
    for (int64_t at = 0; at < size; at += part_bytes_) {
      ABSL_RETURN_IF_ERROR(gpu.Copy(&bytes_[at], &source[at], std::min(part_bytes_, size - at)));
      ABSL_ASSIGN_OR_RETURN(parts_.emplace_back([] { return absl::OkStatus(); }), gpu.MakeMark());
    }
    return absl::OkStatus();
  }

  absl::Status Await(std::span<const char> bytes) override {
    if (parts_.empty()) return absl::OkStatus();
    return parts_[(OffsetOf(bytes) + bytes.size() - 1) / part_bytes_]();
  }

  absl::Status CopyTo(std::span<std::byte> bytes, std::shared_ptr<void> held,
                      const GpuStream& gpu) {
    ABSL_RETURN_IF_ERROR(CheckSize(bytes));
    absl::MutexLock lock(mu_);
    target_ = {bytes.data(), std::move(held), gpu};
    return absl::OkStatus();
  }

  absl::Status Written(std::span<const char> bytes) override {
    absl::ReaderMutexLock lock(mu_);
    if (!target_) return absl::OkStatus();
    return target_->gpu.Copy(target_->data + OffsetOf(bytes), bytes.data(), std::ssize(bytes));
  }

  absl::Status Settle() {
    if (!parts_.empty()) ABSL_RETURN_IF_ERROR(parts_.back()());
    absl::MutexLock lock(mu_);
    const std::optional<Target> target = std::exchange(target_, std::nullopt);
    if (!target) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const GpuStream::Mark copied, target->gpu.MakeMark());
    return copied();
  }

 private:
  struct Target {
    std::byte* data;
    std::shared_ptr<void> held;
    GpuStream gpu;
  };

  absl::Status CheckSize(std::span<const std::byte> other) const {
    if (other.size() == bytes_.size()) return absl::OkStatus();
    return absl::InvalidArgumentError("the GPU's tensor and the host's differ in size");
  }

  int64_t OffsetOf(std::span<const char> bytes) const {
    return std::as_bytes(bytes).data() - bytes_.data();
  }

  const std::span<std::byte> bytes_;
  const std::shared_ptr<void> held_;
  const bool is_snapshot_;
  int64_t part_bytes_ = 0;
  std::vector<GpuStream::Mark> parts_;
  absl::Mutex mu_;
  std::optional<Target> target_ ABSL_GUARDED_BY(mu_);
};

HostTensor::HostTensor(const Array& rows, std::vector<int64_t> shape, bool is_snapshot)
    : memory_(std::make_shared<Memory>(rows, is_snapshot)) {
  const kernels::Matrix matrix = MatrixOf("the tensor", rows);
  const bool is_vector = rows.ndim() == 1;
  if (rows.device_type() == nb::device::cuda::value || shape.empty() ||
      std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) !=
          matrix.rows * matrix.cols ||
      (!is_vector && shape.back() != matrix.cols)) {
    Check(absl::InvalidArgumentError("the tensor is not in host memory, or not of that shape"));
  }
  view_ = {matrix.data, ClientDType(matrix.dtype), std::move(shape),
           matrix.pitch() == matrix.cols ? 0 : matrix.pitch(), memory_};
}

void HostTensor::CopyFrom(const Array& source, uintptr_t stream) {
  const GpuStream gpu = StreamOf(source, stream);
  const std::span<const std::byte> bytes = BytesOf(source);
  Check(Unlocked([&] { return memory_->CopyFrom(bytes, gpu); }));
}

void HostTensor::CopyTo(const Array& target, uintptr_t stream) {
  Check(memory_->CopyTo(BytesOf(target), Hold(target), StreamOf(target, stream)));
}

void HostTensor::Settle() {
  Check(Unlocked([&] { return memory_->Settle(); }));
  FreeHeld();
}

void BindHostTensor(nb::module_& module) {
  nb::class_<HostTensor>(module, "HostTensor")
      .def(nb::init<const Array&, std::vector<int64_t>, bool>())
      .def("copy_from", &HostTensor::CopyFrom)
      .def("copy_to", &HostTensor::CopyTo)
      .def("settle", &HostTensor::Settle)
      .def("digest", [](const HostTensor& tensor) {
        const kernels::Digest digest =
            Value(Unlocked([&] { return client::DigestOf(tensor.view()); }));
        return std::pair(digest.first, digest.second);
      });
  module.def("can_use_gpu", [](int device) { return GpuStream{device}.IsUsable(); });
  module.def("digest_on_gpu", [](const Array& array, const Array& out, uintptr_t stream) {
    const GpuStream gpu = StreamOf(array, stream);
    if (out.nbytes() != sizeof(kernels::Digest) || StreamOf(out, stream).device != gpu.device) {
      Check(absl::InvalidArgumentError("a digest takes 16 bytes on the tensor's GPU"));
    }
    Check(gpu.Hash(BytesOf(array), DataOf<kernels::Digest>(out)));
  });
}

}  // namespace lossd::binding
