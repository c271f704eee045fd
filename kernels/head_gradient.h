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
  int64_t hidden = 0;
  bool weight = true;
  bool bias = false;

  bool operator==(const HeadGradientSpec&) const = default;

  int64_t weight_bytes() const { return weight ? PaddedVocab(vocab) * hidden * 4 : 0; }
  int64_t device_bytes() const { return weight_bytes() + (bias ? PaddedVocab(vocab) * 4 : 0); }
};

// A float32 sum of grad_weight, grad_bias or both, over any number of jobs. Its memory holds the
// sum only after Engine::Settle.
class HeadGradient {
 public:
  static absl::StatusOr<std::unique_ptr<HeadGradient>> Allocate(Backend& backend,
                                                                const HeadGradientSpec& spec) {
    absl::StatusOr<Buffer> memory = backend.Allocate(spec.device_bytes());
    if (!memory.ok()) return memory.status();
    return std::make_unique<HeadGradient>(spec, *std::move(memory));
  }

  HeadGradient(const HeadGradientSpec& spec, Buffer memory)
      : spec_(spec), memory_(std::move(memory)) {}

  const HeadGradientSpec& spec() const { return spec_; }

  // [vocab, hidden] and [vocab, 1], each padded like a head.
  Matrix weight() const { return {memory_.get(), DType::kFloat32, spec_.vocab, spec_.hidden}; }
  Matrix bias() const {
    return {memory_.get() + spec_.weight_bytes(), DType::kFloat32, spec_.vocab, 1};
  }

 private:
  friend class Engine;

  HeadGradientSpec spec_;
  Buffer memory_;
  bool written_ = false;  // The first pass overwrites, which saves a clearing and a read.
  absl::Status status_;   // Not OK once a part of the sum is lost.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_GRADIENT_H_
