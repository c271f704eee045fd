#include "lossd/kernels/operators/layers.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/operators/checks.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {
namespace {

absl::StatusOr<View> MatrixOf(std::string_view name, const Input& tensor, std::string_view wanted) {
  return tensor.shape.size() == 2 ? ViewOf(name, tensor) : WrongShape(name, tensor.shape, wanted);
}

template <typename Tensor>
absl::StatusOr<View> ScalarOf(std::string_view name, const Tensor& tensor) {
  if (tensor.shape.empty() || tensor.shape == Shape{1}) return ViewOf(name, tensor);
  return WrongShape(name, tensor.shape, "[] or [1]");
}

template <size_t kIn>
absl::Status RunGlu(GluLaunch<kIn> launch, Device device) {
  if (launch.rows == 0 || launch.cols == 0) return absl::OkStatus();
  // Dense tensors are one long row, which splits evenly whatever their shape.
  const auto is_dense = [&](const View& view) { return view.stride == launch.cols; };
  if (std::ranges::all_of(launch.in, is_dense) && std::ranges::all_of(launch.out, is_dense)) {
    launch.cols *= launch.rows;
    launch.rows = 1;
    for (View& view : launch.in) view.stride = 0;
    for (View& view : launch.out) view.stride = 0;
  }
  return RunOn(device, launch);
}

absl::Status Glu(Gate gate, const GluForwardArgs& args, Device device) {
  const LeadTensor lead = {"a", args.a.shape};
  ABSL_ASSIGN_OR_RETURN(const View a, MatrixOf("a", args.a, "[rows, cols]"));
  ABSL_ASSIGN_OR_RETURN(const View b, lead.Fit("b", args.b));
  ABSL_ASSIGN_OR_RETURN(const View y, lead.Fit("y", args.y));
  return RunGlu<2>({gate, lead.shape[0], lead.shape[1], {a, b}, {y}}, device);
}

absl::Status Glu(Gate gate, const GluBackwardArgs& args, Device device) {
  const LeadTensor lead = {"a", args.a.shape};
  ABSL_ASSIGN_OR_RETURN(const View a, MatrixOf("a", args.a, "[rows, cols]"));
  ABSL_ASSIGN_OR_RETURN(const View b, lead.Fit("b", args.b));
  ABSL_ASSIGN_OR_RETURN(const View grad_y, lead.Fit("grad_y", args.grad_y));
  ABSL_ASSIGN_OR_RETURN(const View grad_a, lead.Fit("grad_a", args.grad_a));
  ABSL_ASSIGN_OR_RETURN(const View grad_b, lead.Fit("grad_b", args.grad_b));
  return RunGlu<3>({gate, lead.shape[0], lead.shape[1], {a, b, grad_y}, {grad_a, grad_b}}, device);
}

template <typename Tensor>
absl::StatusOr<HeadsView> HeadsOf(const LeadTensor& lead, std::string_view name,
                                  const Tensor& tensor, const Shape& wanted) {
  ABSL_ASSIGN_OR_RETURN(const View view, lead.Fit(name, tensor, wanted));
  const Shape strides = StridesOf(tensor);
  if (wanted.size() == 2) return HeadsView{view, 0, strides[0]};
  return HeadsView{view, wanted[0] == 1 ? 0 : strides[0], strides[1]};
}

absl::Status CheckRopeShapes(const RopeArgs& args) {
  const Shape &q = args.q.shape, &k = args.k.shape, &cos = args.cos.shape;
  if (q.size() != 4 || q[3] % 2 != 0) {
    return WrongShape("q", q, "[batch, positions, heads, head_dim], with head_dim even");
  }
  const LeadTensor lead = {"q", q};
  if (k.size() != 4 || k != Shape{q[0], q[1], k[2], q[3]}) {
    return lead.Misfit("k", k, absl::StrFormat("[%d, %d, heads, %d]", q[0], q[1], q[3]));
  }
  const double heads = static_cast<double>(q[2]) + k[2];
  if (static_cast<double>(q[0]) * q[1] > kMaxDimension || heads * q[3] > 0x1p24) {
    return WrongShape("q", q, "within 2^30 tokens, each of at most 2^24 entries with k's");
  }
  for (const int64_t width : {q[3] / 2, q[3]}) {
    if (cos == Shape{q[1], width} || cos == Shape{1, q[1], width} ||
        cos == Shape{q[0], q[1], width}) {
      return absl::OkStatus();
    }
  }
  return lead.Misfit(
      "cos", cos,
      absl::StrFormat("[%d, width], [1, %d, width] or [%d, %d, width], with width %d or %d", q[1],
                      q[1], q[0], q[1], q[3] / 2, q[3]));
}

absl::Status Rope(float direction, const RopeArgs& args, Device device) {
  ABSL_RETURN_IF_ERROR(CheckRopeShapes(args));
  const LeadTensor q = {"q", args.q.shape}, k = {"k", args.k.shape}, cos = {"cos", args.cos.shape};
  RopeLaunch launch = {.batch = static_cast<int>(q.shape[0]),
                       .positions = static_cast<int>(q.shape[1]),
                       .q_heads = static_cast<int>(q.shape[2]),
                       .k_heads = static_cast<int>(k.shape[2]),
                       .half = static_cast<int>(q.shape[3] / 2),
                       .direction = direction};
  ABSL_ASSIGN_OR_RETURN(launch.q, HeadsOf(q, "q", args.q, q.shape));
  ABSL_ASSIGN_OR_RETURN(launch.k, HeadsOf(k, "k", args.k, k.shape));
  ABSL_ASSIGN_OR_RETURN(launch.cos, HeadsOf(cos, "cos", args.cos, cos.shape));
  ABSL_ASSIGN_OR_RETURN(launch.sin, HeadsOf(cos, "sin", args.sin, cos.shape));
  ABSL_ASSIGN_OR_RETURN(launch.q_out, HeadsOf(q, "q_out", args.q_out, q.shape));
  ABSL_ASSIGN_OR_RETURN(launch.k_out, HeadsOf(k, "k_out", args.k_out, k.shape));
  if (std::min({launch.batch, launch.positions, launch.q_heads + launch.k_heads, launch.half}) == 0)
    return absl::OkStatus();
  return RunOn(device, launch);
}

}  // namespace

absl::Status DytForward(const DytForwardArgs& args, Device device) {
  const LeadTensor lead = {"x", args.x.shape};
  ABSL_ASSIGN_OR_RETURN(const View x, MatrixOf("x", args.x, "[rows, hidden]"));
  const int64_t rows = lead.shape[0];
  const int hidden = lead.shape[1];
  ABSL_ASSIGN_OR_RETURN(const View alpha, ScalarOf("alpha", args.alpha));
  ABSL_ASSIGN_OR_RETURN(const View gamma, lead.Fit("gamma", args.gamma, {hidden}));
  ABSL_ASSIGN_OR_RETURN(const View beta, lead.Fit("beta", args.beta, {hidden}));
  ABSL_ASSIGN_OR_RETURN(const View y, lead.Fit("y", args.y));
  if (rows == 0 || hidden == 0) return absl::OkStatus();
  return RunOn(device, DytForwardLaunch{rows, hidden, x, alpha, gamma, beta, y});
}

absl::Status DytBackward(const DytBackwardArgs& args, Device device) {
  const LeadTensor lead = {"x", args.x.shape};
  ABSL_ASSIGN_OR_RETURN(const View x, MatrixOf("x", args.x, "[rows, hidden]"));
  const int64_t rows = lead.shape[0];
  const int hidden = lead.shape[1];
  DytBackwardLaunch launch = {.rows = rows,
                              .hidden = hidden,
                              .x = x,
                              .groups = {rows, hidden},
                              .workspace = args.workspace.data()};
  ABSL_ASSIGN_OR_RETURN(launch.alpha, ScalarOf("alpha", args.alpha));
  ABSL_ASSIGN_OR_RETURN(launch.gamma, lead.Fit("gamma", args.gamma, {hidden}));
  ABSL_ASSIGN_OR_RETURN(launch.grad_y, lead.Fit("grad_y", args.grad_y));
  ABSL_ASSIGN_OR_RETURN(launch.grad_x, lead.Fit("grad_x", args.grad_x));
  ABSL_ASSIGN_OR_RETURN(launch.grad_alpha, ScalarOf("grad_alpha", args.grad_alpha));
  ABSL_ASSIGN_OR_RETURN(launch.grad_gamma, lead.Fit("grad_gamma", args.grad_gamma, {hidden}));
  ABSL_ASSIGN_OR_RETURN(launch.grad_beta, lead.Fit("grad_beta", args.grad_beta, {hidden}));
  const int64_t size = launch.workspace == nullptr ? 0 : std::ssize(args.workspace);
  if (size < launch.groups.size()) {
    return lead.Misfit("workspace", {size}, "at least " + Describe({launch.groups.size()}));
  }
  return RunOn(device, launch);
}

int64_t DytWorkspaceSize(int64_t rows, int64_t hidden) { return DytGroups(rows, hidden).size(); }

absl::Status SwigluForward(const GluForwardArgs& args, Device device) {
  return Glu(Gate::kSilu, args, device);
}

absl::Status SwigluBackward(const GluBackwardArgs& args, Device device) {
  return Glu(Gate::kSilu, args, device);
}

absl::Status GegluForward(const GluForwardArgs& args, Device device) {
  return Glu(Gate::kGelu, args, device);
}

absl::Status GegluBackward(const GluBackwardArgs& args, Device device) {
  return Glu(Gate::kGelu, args, device);
}

absl::Status RopeForward(const RopeArgs& args, Device device) { return Rope(1, args, device); }

absl::Status RopeBackward(const RopeArgs& args, Device device) { return Rope(-1, args, device); }

}  // namespace lossd::operators
