#ifndef LOSSD_BINDING_HOST_TENSOR_H_
#define LOSSD_BINDING_HOST_TENSOR_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "lossd/binding/python.h"
#include "lossd/client/tensor.h"

namespace lossd::binding {

// A tensor in host memory, as the client sends or receives it. It may stand for one on a GPU, from
// or to which its bytes are copied while others are on the wire.
class HostTensor {
 public:
  // `rows` has one or two axes, and as many elements as `shape`. A snapshot's never change.
  HostTensor(const Array& rows, std::vector<int64_t> shape, bool is_snapshot);

  const client::MutableTensorView& view() const { return view_; }

  // Each takes a GPU's array without gaps, and a stream of that GPU. The host's must be pinned.
  void CopyFrom(const Array& source, uintptr_t stream);  // From now on.
  void CopyTo(const Array& target, uintptr_t stream);    // Whatever is written, until Settle.

  // Waits for those copies.
  void Settle();

 private:
  class Memory;

  std::shared_ptr<Memory> memory_;
  client::MutableTensorView view_;
};

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_HOST_TENSOR_H_
