#include "lossd/binding/python.h"

#include <algorithm>
#include <bit>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lossd/client/transport/retry.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::binding {
namespace {

using kernels::DType;

std::string NameDevice(int device) { return device < 0 ? "cpu" : absl::StrCat("cuda:", device); }

DType DTypeOf(std::string_view name, const Array& array) {
  using enum nb::dlpack::dtype_code;
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Bfloat, 16) || is(UInt, 16)) return DType::kBFloat16;
  if (is(Float, 16)) return DType::kFloat16;
  if (!is(Float, 32)) {
    Check(absl::InvalidArgumentError(absl::StrCat(name, " must be bfloat16, float16 or float32")));
  }
  return DType::kFloat32;
}

}  // namespace

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object errors = nb::module_::import_("lossd.errors");
  // A name that was cut short may end within a character.
  const nb::object message = nb::bytes(status.message().data(), status.message().size())
                                 .attr("decode")("utf-8", "replace");
  const nb::object error =
      errors.attr("of_status")(absl::StatusCodeToString(status.code()).c_str(), message,
                               status.GetPayload(kRetryAfterMs).has_value());
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

operators::Output TensorOf(std::string_view name, const Array& array) {
  operators::Output tensor = {const_cast<void*>(array.data()), DTypeOf(name, array)};
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    tensor.shape.push_back(static_cast<int64_t>(array.shape(axis)));
    tensor.strides.push_back(array.stride(axis));
  }
  // An axis of one entry or none may have any stride.
  int64_t dense = 1;
  for (size_t axis = array.ndim(); axis-- > 0;) {
    if (tensor.shape[axis] == 1 || array.size() == 0) tensor.strides[axis] = dense;
    dense = tensor.strides[axis] * std::max<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

kernels::Matrix MatrixOf(std::string_view name, const Array& array) {
  const auto [data, dtype, shape, strides] = TensorOf(name, array);
  if (shape.empty() || shape.size() > 2 || strides.back() != 1 || strides.front() < 1) {
    Check(absl::InvalidArgumentError(absl::StrCat(name, " must be a vector or have dense rows")));
  }
  return {data, dtype, shape[0], shape.size() == 2 ? shape[1] : 1, strides[0]};
}

std::span<std::byte> BytesOf(const std::optional<Array>& array) {
  if (!array) return {};
  return {static_cast<std::byte*>(const_cast<void*>(array->data())), array->nbytes()};
}

void Place::Add(std::string_view name, const Array& array) {
  const int type = array.device_type();
  const bool on_host = type == nb::device::cpu::value || type == nb::device::cuda_host::value;
  if (!on_host && type != nb::device::cuda::value) {
    Check(absl::InvalidArgumentError(absl::StrFormat(
        "%s is on a device that lossd.Engine cannot compute on; use the CPU, an NVIDIA GPU or a "
        "lossd.Client",
        name)));
  }
  const int device = on_host ? -1 : array.device_id();
  if (first_.empty()) {
    first_ = name;
    device_ = device;
  } else if (device != device_) {
    Check(absl::InvalidArgumentError(absl::StrFormat(
        "%s is on %s, but %s is on %s", name, NameDevice(device), first_, NameDevice(device_))));
  }
}

kernels::QueueOptions Place::options() const {
  return {device_, std::bit_cast<CUstream_st*>(stream_)};
}

}  // namespace lossd::binding
