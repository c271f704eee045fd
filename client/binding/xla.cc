// A fused loss as a custom call of XLA's, for lossd/jax/_in_process.py. The upstream gradient is
// known, so one call makes both passes.
//
// Its operands are the arrays that the spec's "arrays" lists, and then its small inputs, in int32
// or float32. Its results are the report, and then the gradients that the spec wants.

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/binding/fused_call.h"
#include "lossd/binding/python.h"
#include "lossd/kernels/engine/passes.h"
#include "xla/ffi/api/ffi.h"

namespace lossd::binding {
namespace {

namespace ffi = xla::ffi;

// Gives memory that lasts until the call's work has run, or null.
using Allocate = absl::FunctionRef<void*(int64_t bytes)>;

// Its leading axes become one. A vector is a column.
kernels::Matrix ViewOf(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  kernels::Matrix matrix = {buffer.untyped_data(), kernels::DType::kFloat32, 1, 1};
  if (buffer.element_type() == ffi::BF16) matrix.dtype = kernels::DType::kBFloat16;
  if (buffer.element_type() == ffi::F16) matrix.dtype = kernels::DType::kFloat16;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (axis > 0 && axis + 1 == shape.size() ? matrix.cols : matrix.rows) *= shape[axis];
  }
  return matrix;
}

// The operands from `first` on, end to end. This is the call's one wait.
absl::StatusOr<std::vector<double>> Fetch(kernels::Queue& queue, const ffi::RemainingArgs& operands,
                                          size_t first, std::vector<int64_t>& sizes) {
  std::vector<std::vector<int32_t>> words;
  std::vector<kernels::Queue::Copy> copies;
  for (size_t i = first; i < operands.size(); ++i) {
    const ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    sizes.push_back(static_cast<int64_t>(buffer.element_count()));
    copies.push_back({buffer.untyped_data(),
                      std::as_writable_bytes(std::span(words.emplace_back(sizes.back())))});
  }
  if (!copies.empty())
    ABSL_RETURN_IF_ERROR(queue.Download(copies, [] { return absl::OkStatus(); }));
  std::vector<double> values;
  for (size_t i = first; i < operands.size(); ++i) {
    const bool real = operands.get<ffi::AnyBuffer>(i)->element_type() == ffi::F32;
    for (const int32_t word : words[i - first]) {
      values.push_back(real ? double{std::bit_cast<float>(word)} : word);
    }
  }
  return values;
}

absl::Status Compute(std::string_view text, const kernels::QueueOptions& place,
                     const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                     Allocate allocate) {
  ABSL_ASSIGN_OR_RETURN(const Spec spec, Spec::Parse(text));
  const std::vector<std::string> names = spec.Names("arrays");
  FusedCall::Given given = {.place = place};
  for (size_t i = 0; i < names.size(); ++i) {
    const ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    given.arrays[names[i]] = ViewOf(buffer);
    const auto shape = buffer.dimensions();
    if (names[i] == "hidden" && shape.size() == 3) given.sequences = shape[0];
  }
  ABSL_ASSIGN_OR_RETURN(const auto queue, kernels::OpenQueue(place));
  std::vector<int64_t> sizes;
  ABSL_ASSIGN_OR_RETURN(const std::vector<double> inputs,
                        Fetch(*queue, operands, names.size(), sizes));
  given.inputs = inputs;
  given.sizes = sizes;
  ABSL_ASSIGN_OR_RETURN(const FusedCall call, FusedCall::Create(spec, std::move(given)));

  const kernels::Shapes& shapes = call.job->shapes();
  size_t next = 0;
  const auto result = [&](bool wanted) {
    return wanted ? ViewOf(**results.get<ffi::AnyBuffer>(next++)) : kernels::Matrix{};
  };
  auto* const report = static_cast<float*>(result(true).data);
  kernels::Gradients gradients = {
      result(shapes.wanted.grad_input.has_value()),
      {result(shapes.wanted.grad_weight.has_value()), result(shapes.wanted.grad_bias)}};
  ABSL_RETURN_IF_ERROR(CheckGradients(shapes, gradients));

  // XLA has allocated the results already, so grad_weight holds the logits meanwhile.
  const kernels::Matrix& weight = gradients.head.weight;
  const std::span spare(static_cast<std::byte*>(weight.data), weight.bytes());
  const int64_t saved_bytes = SavedBytes(*call.job, call.schedule);
  const int64_t bytes = saved_bytes + std::max(call.schedule.ForwardBytes(shapes, spare),
                                               call.schedule.BackwardBytes(shapes));
  size_t room = bytes + kernels::kAlignment;  // XLA refuses to align to more than 16 bytes.
  void* start = allocate(room);
  if (start == nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "no memory for a workspace of %d bytes; lossd.Engine(workspace=...) takes less", bytes));
  }
  auto* const memory = static_cast<std::byte*>(std::align(kernels::kAlignment, bytes, start, room));
  const auto saved = std::span(memory, bytes).first(saved_bytes);
  const auto workspace = std::span(memory, bytes).subspan(saved_bytes);
  ABSL_RETURN_IF_ERROR(Forward(*call.job, call.schedule, *call.queue,
                               {saved, workspace, spare, report, &gradients}));
  return Backward(*call.job, call.schedule, *call.queue, {saved, workspace}, gradients);
}

// Both number their codes as gRPC does.
ffi::Error ToError(const absl::Status& status) {
  if (status.ok()) return ffi::Error::Success();
  return {static_cast<ffi::ErrorCode>(status.code()), std::string(status.message())};
}

ffi::Error OnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view spec) {
  std::unique_ptr<std::byte[]> memory;
  return ToError(Compute(spec, {}, operands, results, [&](int64_t bytes) {
    memory.reset(new (std::nothrow) std::byte[bytes]);
    return memory.get();
  }));
}

ffi::Error OnCuda(CUstream_st* stream, int32_t device, ffi::ScratchAllocator scratch,
                  ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view spec) {
  return ToError(Compute(spec, {device, stream}, operands, results,
                         [&](int64_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); }));
}

XLA_FFI_DEFINE_HANDLER(
    kOnCpu, OnCpu, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("spec"));

XLA_FFI_DEFINE_HANDLER(kOnCuda, OnCuda,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<CUstream_st*>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::ScratchAllocator>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("spec"));

}  // namespace

void BindXla(nb::module_& module) {
  nb::dict handlers;
  handlers["cpu"] = nb::capsule(reinterpret_cast<void*>(kOnCpu));
  handlers["CUDA"] = nb::capsule(reinterpret_cast<void*>(kOnCuda));
  module.attr("XLA_HANDLERS") = handlers;
}

}  // namespace lossd::binding
