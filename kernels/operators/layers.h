// Layer operators. tensor.h has the rules for all operators.

#ifndef LOSSD_KERNELS_OPERATORS_LAYERS_H_
#define LOSSD_KERNELS_OPERATORS_LAYERS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "lossd/kernels/operators/tensor.h"

namespace lossd::operators {

// y = gamma * tanh(alpha * x) + beta
struct DytForwardArgs {
  Input x;                    // [rows, hidden]
  Input alpha;                // [] or [1]
  Input gamma;                // [hidden]
  std::optional<Input> beta;  // [hidden]
  Output y;
};

// Each gradient has the shape of what it is named after, and is overwritten.
struct DytBackwardArgs {
  Input x;
  Input alpha;
  Input gamma;
  Input grad_y;
  Output grad_x;
  Output grad_alpha;
  Output grad_gamma;
  std::optional<Output> grad_beta;
  std::span<float> workspace;  // At least DytWorkspaceSize(rows, hidden) floats.
};

absl::Status DytForward(const DytForwardArgs& args, Device device);
absl::Status DytBackward(const DytBackwardArgs& args, Device device);

// About hidden * rows / 64. It never falls as `rows` grows, and stops growing at 32,768 rows.
int64_t DytWorkspaceSize(int64_t rows, int64_t hidden);

// y = act(a) * b, where act is SiLU for SwiGLU and GELU's tanh form for GEGLU. All are
// [rows, cols]; with strides, a and b can be the halves of one projection.
struct GluForwardArgs {
  Input a;
  Input b;
  Output y;
};

struct GluBackwardArgs {
  Input a;
  Input b;
  Input grad_y;
  Output grad_a;
  Output grad_b;
};

absl::Status SwigluForward(const GluForwardArgs& args, Device device);
absl::Status SwigluBackward(const GluBackwardArgs& args, Device device);
absl::Status GegluForward(const GluForwardArgs& args, Device device);
absl::Status GegluBackward(const GluBackwardArgs& args, Device device);

// Each head's halves (x1, x2) become (x1 cos - x2 sin, x2 cos + x1 sin). Strides describe other
// layouts, such as heads before positions, or slices of one projection.
struct RopeArgs {
  Input q;  // [batch, positions, q heads, head_dim]
  Input k;  // [batch, positions, k heads, head_dim]
  // [positions, width] or [1, positions, width] if shared, else [batch, positions, width]. The
  // width is head_dim / 2, or head_dim with two equal halves, of which only the first is read.
  Input cos;
  Input sin;
  Output q_out;
  Output k_out;
};

absl::Status RopeForward(const RopeArgs& args, Device device);

// q and k are the gradients by the forward's outputs, and q_out and k_out those by its inputs.
absl::Status RopeBackward(const RopeArgs& args, Device device);

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_LAYERS_H_
