// A model's final norm, for hidden states that were taken before it.

#ifndef LOSSD_KERNELS_FINAL_NORM_H_
#define LOSSD_KERNELS_FINAL_NORM_H_

#include <cmath>
#include <cstdint>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

enum class NormKind : uint8_t { kRms, kGemmaRms, kLayer, kDyt };

struct FinalNorm {
  NormKind kind = NormKind::kRms;
  double eps = 0;    // Not for kDyt.
  double alpha = 0;  // For kDyt alone.

  bool operator==(const FinalNorm&) const = default;
};

// Norms each of `rows` in place, in float32. Pointers are on the device.
struct NormalizeArgs {
  FinalNorm norm;
  const float* weight = nullptr;  // [cols]
  const float* bias = nullptr;    // [cols]
  Matrix rows;

  // What is taken off each entry, given the row's mean.
  LOSSD_INLINE float Center(float mean) const { return norm.kind == NormKind::kLayer ? mean : 0; }

  // What each is then multiplied by, given the mean square of the centred row.
  LOSSD_INLINE float Scale(float mean_square) const {
    if (norm.kind == NormKind::kDyt) return static_cast<float>(norm.alpha);
    return 1 / sqrtf(mean_square + static_cast<float>(norm.eps));
  }

  LOSSD_INLINE float Finish(float scaled, int64_t col) const {
    const float gain = norm.kind == NormKind::kGemmaRms ? 1 + weight[col] : weight[col];
    return gain * (norm.kind == NormKind::kDyt ? tanhf(scaled) : scaled) + bias[col];
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_FINAL_NORM_H_
