// lossd::operators as they are: one is called by name, with the fields of its arguments.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lossd/binding/python.h"
#include "lossd/binding/threads.h"
#include "lossd/kernels/operators/layers.h"
#include "lossd/kernels/operators/losses.h"

namespace lossd::binding {
namespace {

using namespace operators;

using Arrays = std::map<std::string, Array>;
using Numbers = std::map<std::string, double>;

class Arguments {
 public:
  Arguments(const Arrays& arrays, const Numbers& numbers) : arrays_(arrays), numbers_(numbers) {
    for (const auto& [name, array] : arrays) {
      if (name != "labels" && name != "totals") tensors_[name] = TensorOf(name, array);
    }
  }

  std::optional<double> Number(const std::string& name) const {
    return numbers_.contains(name) ? std::optional(numbers_.at(name)) : std::nullopt;
  }

  // Sets `field` if the number is there, so that the library's defaults apply.
  template <typename Field>
  void Take(const std::string& name, Field& field) const {
    if (const auto number = Number(name)) {
      if constexpr (std::is_enum_v<Field>) {
        field = static_cast<Field>(static_cast<int>(*number));
      } else {
        field = static_cast<Field>(*number);
      }
    }
  }

  std::optional<Output> Maybe(const std::string& name) const {
    return tensors_.contains(name) ? std::optional(tensors_.at(name)) : std::nullopt;
  }

  Output operator[](const std::string& name) const { return Maybe(name).value_or(Output{}); }

  // As many as its memory holds.
  template <typename T>
  std::optional<std::span<T>> Span(const std::string& name) const {
    if (!arrays_.contains(name)) return std::nullopt;
    const std::span<std::byte> bytes = BytesOf(arrays_.at(name));
    return std::span(reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T));
  }

 private:
  const Arrays& arrays_;
  const Numbers& numbers_;
  std::map<std::string, Output> tensors_;
};

template <typename Args>
Args LossArgs(const Arguments& in) {
  Args args;
  in.Take("reduction", args.reduction);
  in.Take("ignore_index", args.ignore_index);
  if (const auto labels = in.Span<const int64_t>("labels")) args.labels = *labels;
  args.denominator = in.Number("denominator");
  args.upstream = in.Maybe("upstream");
  args.grad = in.Maybe("grad");
  args.per_row = in.Span<RowLoss>("per_row").value_or(std::span<RowLoss>());
  args.totals = in.Span<LossTotals>("totals").value_or(std::span<LossTotals>()).data();
  return args;
}

absl::Status CallDivergence(std::string_view name, const Arguments& in, Device device) {
  Jsd jsd;
  Kl kl;
  Tvd tvd;
  in.Take("beta", jsd.beta);
  in.Take("log_target", kl.log_target);
  in.Take("eps", kl.eps);
  in.Take("logits", kl.logits);
  in.Take("logits", tvd.logits);
  auto args = LossArgs<DivergenceArgs>(in);
  args.measure = name == "jsd" ? Measure(jsd) : name == "kl" ? Measure(kl) : Measure(tvd);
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
  args.class_weights = in.Span<const float>("class_weights");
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
                        in.Span<float>("workspace").value_or(std::span<float>())},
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

void RunOperator(std::string_view name, const Arrays& arrays, const Numbers& numbers,
                 uintptr_t stream) {
  Place place(stream);
  for (const auto& [field, array] : arrays) place.Add(field, array);
  const Arguments arguments(arrays, numbers);
  const auto queue = Value(kernels::OpenQueue(place.options()));
  Check(Unlocked([&] {
    return queue->RunOperators([&](Device device) { return Call(name, arguments, device); });
  }));
}

}  // namespace

void BindOperators(nb::module_& module) {
  module.def("run_operator", RunOperator);
  module.def("dyt_workspace_size", DytWorkspaceSize);
}

}  // namespace lossd::binding
