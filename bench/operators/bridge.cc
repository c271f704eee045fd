// lossd::operators behind a C interface, so that the benchmark and the tests can call it from
// Python on PyTorch's memory. library.py is the other side.

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lossd/kernels/operators/layers.h"
#include "lossd/kernels/operators/losses.h"

namespace lossd::operators {

// A tensor, or with rank -1 a number.
struct Argument {
  const char* name;
  double number;
  void* data;
  int64_t dtype;
  int64_t rank;
  int64_t shape[4];
  int64_t strides[4];
};

namespace {

class Arguments {
 public:
  explicit Arguments(std::span<const Argument> all) : all_(all) {}

  std::optional<double> Number(std::string_view name) const {
    const Argument* found = Find(name);
    return found != nullptr ? std::optional(found->number) : std::nullopt;
  }

  // Sets `field` if the number is there, so that the library's defaults apply.
  template <typename Field>
  void Take(std::string_view name, Field& field) const {
    if (const auto number = Number(name)) {
      if constexpr (std::is_enum_v<Field>) {
        field = static_cast<Field>(static_cast<int>(*number));
      } else {
        field = static_cast<Field>(*number);
      }
    }
  }

  std::optional<Output> Maybe(std::string_view name) const {
    const Argument* it = Find(name);
    if (it == nullptr) return std::nullopt;
    return Output{it->data, static_cast<DType>(it->dtype), Shape(it->shape, it->shape + it->rank),
                  Shape(it->strides, it->strides + it->rank)};
  }

  Output operator[](std::string_view name) const { return Maybe(name).value_or(Output{}); }

  template <typename T>
  std::optional<std::span<T>> Array(std::string_view name) const {
    const Argument* it = Find(name);
    if (it == nullptr) return std::nullopt;
    return std::span(static_cast<T*>(it->data), it->shape[0]);
  }

 private:
  const Argument* Find(std::string_view name) const {
    for (const Argument& argument : all_) {
      if (argument.name == name) return &argument;
    }
    return nullptr;
  }

  std::span<const Argument> all_;
};

template <typename Args>
Args LossArgs(const Arguments& in) {
  Args args;
  in.Take("reduction", args.reduction);
  in.Take("ignore_index", args.ignore_index);
  if (const auto labels = in.Array<const int64_t>("labels")) args.labels = *labels;
  args.denominator = in.Number("denominator");
  args.upstream = in.Maybe("upstream");
  args.grad = in.Maybe("grad");
  args.per_row = in.Array<RowLoss>("per_row").value_or(std::span<RowLoss>());
  args.totals = static_cast<LossTotals*>(in["totals"].data);
  return args;
}

absl::Status CallDivergence(std::string_view name, const Arguments& in, Device device) {
  Jsd jsd;
  Kl kl;
  in.Take("beta", jsd.beta);
  in.Take("log_target", kl.log_target);
  in.Take("eps", kl.eps);
  auto args = LossArgs<DivergenceArgs>(in);
  args.measure = name == "jsd" ? Measure(jsd) : name == "kl" ? Measure(kl) : Measure(Tvd{});
  args.student = in["student"];
  args.teacher = in["teacher"];
  args.elements = in.Maybe("elements");
  return Divergence(args, device);
}

absl::Status CallCrossEntropy(const Arguments& in, Device device) {
  auto args = LossArgs<CrossEntropyArgs>(in);
  in.Take("label_smoothing", args.label_smoothing);
  in.Take("z_loss", args.z_loss);
  in.Take("check_labels", args.check_labels);
  args.softcap = in.Number("softcap");
  args.label_weight = in.Number("label_weight");
  args.logits = in["logits"];
  args.class_weights = in.Array<const float>("class_weights");
  return CrossEntropy(args, device);
}

absl::Status Call(std::string_view name, const Arguments& in, Device device) {
  if (name == "jsd" || name == "kl" || name == "tvd") return CallDivergence(name, in, device);
  if (name == "cross_entropy") return CallCrossEntropy(in, device);
  if (name == "dyt_forward") {
    return DytForward({in["x"], in["alpha"], in["gamma"], in.Maybe("beta"), in["y"]}, device);
  }
  if (name == "dyt_backward") {
    return DytBackward({in["x"], in["alpha"], in["gamma"], in["grad_y"], in["grad_x"],
                        in["grad_alpha"], in["grad_gamma"], in.Maybe("grad_beta"),
                        in.Array<float>("workspace").value_or(std::span<float>())},
                       device);
  }
  if (name == "swiglu_forward" || name == "geglu_forward") {
    const auto forward = name == "swiglu_forward" ? SwigluForward : GegluForward;
    return forward({in["a"], in["b"], in["y"]}, device);
  }
  if (name == "swiglu_backward" || name == "geglu_backward") {
    const auto backward = name == "swiglu_backward" ? SwigluBackward : GegluBackward;
    return backward({in["a"], in["b"], in["grad_y"], in["grad_a"], in["grad_b"]}, device);
  }
  if (name == "rope_forward" || name == "rope_backward") {
    const auto rope = name == "rope_forward" ? RopeForward : RopeBackward;
    return rope({in["q"], in["k"], in["cos"], in["sin"], in["q_out"], in["k_out"]}, device);
  }
  return absl::NotFoundError("no such operator");
}

}  // namespace

// Returns null, or the error, which lasts until this thread's next call.
extern "C" const char* lossd_call(const char* name, const Argument* arguments, int64_t count,
                                  bool is_cuda, CUstream_st* stream) {
  thread_local std::string error;
  const absl::Status status = Call(name, Arguments(std::span(arguments, count)),
                                   is_cuda ? Device::Cuda(stream) : Device::Cpu());
  error = status.ToString();
  return status.ok() ? nullptr : error.c_str();
}

extern "C" int64_t lossd_dyt_workspace_size(int64_t rows, int64_t hidden) {
  return DytWorkspaceSize(rows, hidden);
}

}  // namespace lossd::operators
