#ifndef LOSSD_KERNELS_HEAD_H_
#define LOSSD_KERNELS_HEAD_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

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

// INVALID_ARGUMENT if its rows overlap.
absl::Status CheckStride(std::string_view name, const Matrix& matrix);

// INVALID_ARGUMENT unless that kind has exactly the numbers that are given.
absl::StatusOr<FinalNorm> MakeNorm(NormKind kind, std::optional<double> eps,
                                   std::optional<double> alpha);

// logits = softcap(logit_scale * (norm(x) weight^T + bias))
struct HeadSpec {
  int64_t vocab = 0;
  int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  bool has_bias = false;
  double logit_scale = 1;
  std::optional<double> softcap;
  std::optional<FinalNorm> norm;
  // The weight's first columns, which get no gradient. A low-rank adapter is the columns after
  // them, and its own hidden states are those columns of x.
  int64_t frozen_columns = 0;

  bool operator==(const HeadSpec&) const = default;

  // INVALID_ARGUMENT, or RESOURCE_EXHAUSTED past a limit.
  absl::Status Check() const;

  // Those of grad_weight.
  int64_t trained_columns() const { return hidden - frozen_columns; }

  int64_t weight_bytes() const { return RoundUp(vocab * hidden * SizeOf(dtype), 256); }
  int64_t bias_bytes() const { return has_bias ? vocab * 4 : 0; }
  int64_t device_bytes() const {
    return weight_bytes() + bias_bytes() + (norm ? 2 * hidden * 4 : 0);
  }
};

// A head on the device. Nothing may change its arrays while work that uses them is queued.
class Head {
 public:
  // A view of the caller's arrays, which must outlive it. `weight` may have any alignment and row
  // stride. `bias` and `norm` are null unless the spec has them.
  static absl::StatusOr<std::unique_ptr<Head>> Borrow(const HeadSpec& spec, const Matrix& weight,
                                                      float* bias = nullptr, float* norm = nullptr);

  // With memory of its own. Fill weight(), bias() and norm() before its first use.
  static absl::StatusOr<std::unique_ptr<Head>> Allocate(Backend& backend, const HeadSpec& spec);

  const HeadSpec& spec() const { return spec_; }

  // [vocab, hidden]
  Matrix weight() const { return weight_; }

  // [vocab], or null.
  float* bias() const { return bias_; }

  // [2, hidden]: the final norm's weight and then its bias. Null if there is none.
  float* norm() const { return norm_; }

  LogitMap logit_map() const;

 private:
  Head(const HeadSpec& spec, const Matrix& weight, float* bias, float* norm)
      : spec_(spec), weight_(weight), bias_(bias), norm_(norm) {}

  HeadSpec spec_;
  Matrix weight_;
  float* bias_;
  float* norm_;
  Buffer memory_;  // Null if it is borrowed.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_H_
