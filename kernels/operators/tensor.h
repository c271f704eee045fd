// What every operator is given: views of the caller's memory, and the device to run on.
//
// Operators allocate no device memory and keep no state, so any thread may call them. They compute
// in float32, round each result once, and give the same bits every time for the same arguments. An
// output may be the very memory of an input of its shape, but must not overlap one otherwise. An
// argument that does not fit is INVALID_ARGUMENT, and nothing has been written then.

#ifndef LOSSD_KERNELS_OPERATORS_TENSOR_H_
#define LOSSD_KERNELS_OPERATORS_TENSOR_H_

#include <cstdint>
#include <vector>

#include "lossd/kernels/matrix.h"

struct CUstream_st;  // cudaStream_t points to one.

namespace lossd::operators {

using kernels::DType;
using Shape = std::vector<int64_t>;

struct Input {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;  // In elements, the last being 1; or empty for dense and row-major.
};

struct Output {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;

  operator Input() const { return {data, dtype, shape, strides}; }
};

// Where an operator runs, and so where all its pointers point.
struct Device {
  // The call returns when the work is done, which it shares among OpenMP's threads.
  static Device Cpu() { return {}; }

  // The call returns when the work is queued on `stream`, which belongs to the current device.
  static Device Cuda(CUstream_st* stream) { return {true, stream}; }

  bool is_cuda = false;
  CUstream_st* stream = nullptr;
};

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_TENSOR_H_
