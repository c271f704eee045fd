// Views of tensors in the caller's host memory. A view owns nothing.

#ifndef LOSSD_CLIENT_TENSOR_H_
#define LOSSD_CLIENT_TENSOR_H_

#include <cstdint>
#include <vector>

namespace lossd::client {

enum class DType { kBFloat16, kFloat16, kFloat32, kInt32, kInt64 };

constexpr int64_t SizeOf(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kInt64 ? 8 : 4;
}

// A row-major tensor to read. A row is a run along the last axis, and is always dense.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  // Elements from the start of one row to the start of the next; 0 if rows have no gaps. For
  // tensors of two or more axes.
  int64_t row_stride = 0;
};

// The same, to write. The gaps between rows are left alone.
struct MutableTensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  int64_t row_stride = 0;

  operator TensorView() const { return {data, dtype, shape, row_stride}; }
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_TENSOR_H_
