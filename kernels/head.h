#ifndef LOSSD_KERNELS_HEAD_H_
#define LOSSD_KERNELS_HEAD_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/final_norm.h"
#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// Limits, far above any real model. Within them no size overflows 64 bits.
inline constexpr int64_t kMaxVocab = int64_t{1} << 22;
inline constexpr int64_t kMaxHidden = int64_t{1} << 17;
inline constexpr int64_t kMaxRows = int64_t{1} << 21;

// Rows of logits are padded to this, which keeps odd vocabularies on the fast GEMMs.
constexpr int64_t PaddedVocab(int64_t vocab) { return RoundUp(vocab, 64); }

// logits = softcap(logit_scale * (norm(x) weight^T + bias))
struct HeadSpec {
  int64_t vocab = 0;
  int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  bool has_bias = false;
  double logit_scale = 1;
  std::optional<double> softcap;
  std::optional<FinalNorm> norm;

  bool operator==(const HeadSpec&) const = default;

  // INVALID_ARGUMENT, or RESOURCE_EXHAUSTED past a limit.
  absl::Status Check() const;

  int64_t weight_bytes() const { return PaddedVocab(vocab) * hidden * SizeOf(dtype); }
  int64_t bias_bytes() const { return has_bias ? vocab * 4 : 0; }
  int64_t device_bytes() const {
    return weight_bytes() + bias_bytes() + (norm ? 2 * hidden * 4 : 0);
  }
};

// A head on the device. Fill weight(), bias() and norm() before its first use, and never change
// them.
class Head {
 public:
  static absl::StatusOr<std::unique_ptr<Head>> Allocate(Backend& backend, const HeadSpec& spec);

  const HeadSpec& spec() const { return spec_; }

  // [vocab, hidden]. Rows of zeros follow, up to PaddedVocab(vocab).
  Matrix weight() const { return {memory_.get(), spec_.dtype, spec_.vocab, spec_.hidden}; }

  // [vocab], or null.
  float* bias() const;

  // [2, hidden]: the final norm's weight and then its bias. Null if there is none.
  float* norm() const;

  LogitMap logit_map() const;

 private:
  Head(const HeadSpec& spec, Buffer memory) : spec_(spec), memory_(std::move(memory)) {}

  HeadSpec spec_;
  Buffer memory_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_H_
