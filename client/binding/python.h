// What the bound concepts share: Python's arrays as views, and statuses as its exceptions.

#ifndef LOSSD_BINDING_PYTHON_H_
#define LOSSD_BINDING_PYTHON_H_

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/operators/tensor.h"
#include "lossd/kernels/queue.h"

namespace lossd::binding {

namespace nb = nanobind;

// Whatever has DLPack or the buffer protocol, on any device. numpy has no bfloat16 of its own, so
// uint16 stands for that.
using Array = nb::ndarray<nb::ro>;
using HostValues = nb::ndarray<const double, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Raises the lossd.Error of that status's code, unless it is OK. All below raise in this way.
void Check(const absl::Status& status);

template <typename T>
T Value(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

operators::Output TensorOf(std::string_view name, const Array& array);

// Of one or two axes; a vector is a column.
kernels::Matrix MatrixOf(std::string_view name, const Array& array);

// All the memory of an array without gaps, or none.
std::span<std::byte> BytesOf(const std::optional<Array>& array);

template <typename T>
T* DataOf(const std::optional<Array>& array) {
  return reinterpret_cast<T*>(BytesOf(array).data());
}

// The device that a call's arrays are on.
class Place {
 public:
  explicit Place(uintptr_t stream) : stream_(stream) {}

  // They must all be on one.
  void Add(std::string_view name, const Array& array);

  kernels::QueueOptions options() const;

 private:
  uintptr_t stream_;
  std::string first_;
  int device_ = -1;
};

// Each adds one concept to the module.
void BindFusedLoss(nb::module_& module);
void BindDistribution(nb::module_& module);
void BindOperators(nb::module_& module);
void BindXla(nb::module_& module);
void BindThreads(nb::module_& module);
void BindHostTensor(nb::module_& module);
void BindClient(nb::module_& module);
void BindTeachers(nb::module_& module);
void BindServedLoss(nb::module_& module);

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_PYTHON_H_
