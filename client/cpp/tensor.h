// Views of tensors in the caller's host memory. A view owns nothing, unless it has a Storage.

#ifndef LOSSD_CLIENT_TENSOR_H_
#define LOSSD_CLIENT_TENSOR_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"

namespace lossd::client {

enum class DType { kBFloat16, kFloat16, kFloat32, kInt32, kInt64 };

constexpr int64_t SizeOf(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kInt64 ? 8 : 4;
}

// What holds a view's memory, for a caller that shares it with the client, or that copies it from
// or to a GPU while it travels. The client's threads call it, and may be the last to hold it.
class Storage {
 public:
  virtual ~Storage() = default;

  // Whether its bytes stay as they are, so that the client need not copy them to keep them.
  virtual bool IsSnapshot() const { return false; }

  // Blocks until those bytes may be read.
  virtual absl::Status Await(std::span<const char> /*bytes*/) { return absl::OkStatus(); }

  // Those bytes of a result have been written. A retry may write them again.
  virtual absl::Status Written(std::span<const char> /*bytes*/) { return absl::OkStatus(); }
};

// A row-major tensor to read. A row is a run along the last axis, and is always dense.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  // Elements from the start of one row to the start of the next; 0 if rows have no gaps. For
  // tensors of two or more axes.
  int64_t row_stride = 0;
  std::shared_ptr<Storage> storage;
};

// The same, to write. The gaps between rows are left alone.
struct MutableTensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  int64_t row_stride = 0;
  std::shared_ptr<Storage> storage;

  operator TensorView() const { return {data, dtype, shape, row_stride, storage}; }
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_TENSOR_H_
