#ifndef LOSSD_KERNELS_HEAD_GRADIENT_H_
#define LOSSD_KERNELS_HEAD_GRADIENT_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

struct HeadGradientSpec {
  int64_t vocab = 0;
  int64_t hidden = 0;  // HeadSpec::trained_columns()
  bool weight = true;
  bool bias = false;

  bool operator==(const HeadGradientSpec&) const = default;

  int64_t weight_bytes() const { return weight ? RoundUp(vocab * hidden * 4, 256) : 0; }
  int64_t device_bytes() const { return weight_bytes() + (bias ? vocab * 4 : 0); }
};

// Where a head's gradient goes. A part whose data is null is not wanted.
struct HeadSum {
  Matrix weight;         // [vocab, hidden], without gaps.
  Matrix bias;           // [vocab, 1], in float32.
  bool written = false;  // The first pass overwrites, which saves a clearing and a read.
};

// A float32 sum of grad_weight, grad_bias or both, over any number of calls.
class HeadGradient {
 public:
  static absl::StatusOr<std::unique_ptr<HeadGradient>> Allocate(Backend& backend,
                                                                const HeadGradientSpec& spec) {
    absl::StatusOr<Buffer> memory = backend.Allocate(spec.device_bytes());
    if (!memory.ok()) return memory.status();
    return std::make_unique<HeadGradient>(spec, *std::move(memory));
  }

  HeadGradient(const HeadGradientSpec& spec, Buffer memory)
      : spec_(spec), memory_(std::move(memory)) {
    if (spec.weight) sum.weight = weight();
    if (spec.bias) sum.bias = bias();
  }

  const HeadGradientSpec& spec() const { return spec_; }

  // [vocab, hidden] and [vocab, 1].
  Matrix weight() const { return {memory_.get(), DType::kFloat32, spec_.vocab, spec_.hidden}; }
  Matrix bias() const {
    return {memory_.get() + spec_.weight_bytes(), DType::kFloat32, spec_.vocab, 1};
  }

  // These belong to the thread that adds to it.
  HeadSum sum;
  absl::Status status;  // Not OK once a part of the sum is lost.

 private:
  HeadGradientSpec spec_;
  Buffer memory_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_GRADIENT_H_
