// A loss through a server. It is described as one in process is, by a Spec and its inputs.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <future>
#include <map>
#include <ranges>

#include "lossd/binding/host_tensor.h"
#include "lossd/binding/messages.h"
#include "lossd/binding/spec.h"
#include "lossd/binding/teachers.h"
#include "lossd/binding/threads.h"
#include "lossd/client/calls/inputs.h"
#include "lossd/client/client.h"
#include "lossd/client/tensors/views.h"
#include "lossd/kernels/engine/report.h"

namespace lossd::binding {
namespace {

using client::Client;
using Tensors = std::map<std::string, HostTensor>;
using namespace nb::literals;

// The small inputs, which the views of them hold.
struct Inputs final : client::Storage {
  static std::shared_ptr<Inputs> Of(const Spec& spec, const HostValues& values,
                                    const std::vector<int64_t>& sizes) {
    auto inputs = std::make_shared<Inputs>();
    inputs->batch = Value(spec.MakeBatch({values.data(), values.size()}, sizes));
    return inputs;
  }

  kernels::Batch batch;
};

std::optional<client::TensorView> Find(const std::shared_ptr<Inputs>& inputs,
                                       std::string_view name) {
  const auto found = inputs->batch.inputs.find(name);
  if (found == inputs->batch.inputs.end()) return std::nullopt;
  client::TensorView view = client::internal::ViewOf(found->second);
  view.storage = inputs;
  return view;
}

std::optional<client::MutableTensorView> Find(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? std::nullopt : std::optional(found->second.view());
}

// What the two kinds of request have in common.
template <typename Request>
Request Begin(const nb::bytes& objective, const Spec& spec, const kernels::Batch& batch) {
  Request request = {.objective = Parse<decltype(Request::objective)>(objective)};
  for (const auto& [name, value] : batch.denominators) {
    const auto* field = v1::Denominators::descriptor()->FindFieldByName(name);
    if (field == nullptr) Check(absl::InvalidArgumentError("there is no denominator " + name));
    v1::Denominators::GetReflection()->SetDouble(&request.denominators, field, value);
  }
  request.ignore_index = batch.ignore_index;
  request.upstream_scale = spec.Get<double>("upstream_scale");
  return request;
}

void MakeRequest(client::Request* self, const nb::bytes& objective, std::string_view text,
                 const HostValues& values, const std::vector<int64_t>& sizes,
                 const Tensors& tensors, const std::optional<Integers>& positions) {
  const Spec spec = Value(Spec::Parse(text));
  const auto inputs = Inputs::Of(spec, values, sizes);
  auto request = Begin<client::Request>(objective, spec, inputs->batch);
  request.hidden = Find(tensors, "hidden").value_or(client::MutableTensorView());
  request.teacher_alone = request.hidden.shape.empty();
  request.teacher_hidden = Find(tensors, "teacher_hidden");
  request.grad_input = Find(tensors, "grad_input");
  request.grad_weight = Find(tensors, "grad_weight");
  request.grad_bias = Find(tensors, "grad_bias");
  for (const auto& [name, field, extent] : client::internal::kSmallInputs) {
    std::optional<client::TensorView>& view = request.*field = Find(inputs, name);
    if (!view || extent != client::internal::SmallInput::kSeveralPerRow) continue;
    const int64_t rows = request.teacher_alone ? 0 : client::internal::CountRows(request.hidden);
    view->shape = {rows, rows == 0 ? 1 : view->shape[0] / rows};
  }
  if (positions) request.teacher_positions = ViewOf(*positions);
  request.cut_vocab = spec.Flag("cut_vocab");
  request.precision = spec.Get<std::string>("precision");
  request.accumulate_weight = spec.DTypeOf("grad_weight").has_value();
  request.accumulate_bias = spec.Flag("grad_bias");
  new (self) client::Request(std::move(request));
}

// Its report (kernels/engine/report.h), that report's names, its sums in float64, and the timings.
nb::tuple Describe(const client::Result& result) {
  const auto names = [](const auto& map) {
    const auto keys = std::views::keys(map);
    return std::vector<std::string>(keys.begin(), keys.end());
  };
  std::vector<double> sums = {result.loss, static_cast<double>(result.live_rows)};
  for (const auto& [name, it] : result.metrics) sums.insert(sums.end(), {it.sum, it.count});
  const std::vector<float> report = kernels::Flatten(result);
  return nb::make_tuple(
      nb::bytearray(report.data(), report.size() * sizeof(float)),
      nb::make_tuple(names(result.metrics), names(result.per_row), names(result.per_sequence)),
      sums, Serialize(result.timings));
}

nb::tuple ComputeDistribution(const Client& self, const nb::bytes& objective, std::string_view text,
                              const HostValues& values, const std::vector<int64_t>& sizes,
                              const Tensors& tensors) {
  const Spec spec = Value(Spec::Parse(text));
  const auto inputs = Inputs::Of(spec, values, sizes);
  auto request = Begin<client::DistributionRequest>(objective, spec, inputs->batch);
  request.student = tensors.at("student").view();
  request.teacher = Find(tensors, "teacher");
  request.grad = Find(tensors, "grad");
  request.elements = Find(tensors, "elements");
  request.labels = Find(inputs, "labels");
  request.class_weights = Find(inputs, "class_weights");
  return Describe(Blocking([=] { return self.ComputeDistribution(request); }));
}

// Either may wait for a server when it is destroyed.
template <typename T>
class Outstanding {
 public:
  explicit Outstanding(T object) : object_(std::make_shared<T>(std::move(object))) {}
  Outstanding(Outstanding&&) = default;
  ~Outstanding() { Close(); }

  void Close() { Abandon(std::move(object_)); }

  std::shared_ptr<T> Get() const {
    if (object_ == nullptr) Check(absl::FailedPreconditionError("this call has been closed"));
    return object_;
  }

 private:
  std::shared_ptr<T> object_;
};

using Future = std::future<absl::StatusOr<client::Result>>;
using Submitted = Outstanding<Future>;
using OpenCall = Outstanding<client::OpenCall>;

void Backward(const OpenCall& self, double scale, const std::optional<HostTensor>& row_scales) {
  const auto rows =
      row_scales ? std::optional<client::TensorView>(row_scales->view()) : std::nullopt;
  Blocking([call = self.Get(), scale, rows] { return call->Backward(scale, rows); });
}

}  // namespace

void BindServedLoss(nb::module_& module) {
  using client::Request;
  nb::class_<Request>(module, "Request")
      .def("__init__", MakeRequest, "objective"_a, "spec"_a, "inputs"_a, "sizes"_a, "tensors"_a,
           "teacher_positions"_a.none())
      .def_rw("head", &Request::head)
      .def_rw("teacher_head", &Request::teacher_head)
      .def_rw("teacher_tokens", &Request::teacher_tokens)
      .def_rw("accumulator", &Request::accumulator);
  nb::class_<Submitted>(module, "Submitted").def("wait", [](const Submitted& self) {
    return Describe(Blocking([future = self.Get()] { return future->get(); }));
  });
  nb::class_<OpenCall>(module, "OpenCall")
      .def("result", [](const OpenCall& self) { return Describe(self.Get()->result()); })
      .def("backward", Backward, "scale"_a, "row_scales"_a.none())
      .def("close", &OpenCall::Close);

  nb::borrow<nb::class_<Client>>(nb::type<Client>())
      .def("compute",
           [](const Client& self, const Request& request) {
             return Describe(Blocking([=] { return self.Compute(request); }));
           })
      .def("submit",
           [](const Client& self, const Request& request) {
             return Submitted(
                 Blocking([=] { return absl::StatusOr<Future>(self.Submit(request)); }));
           })
      .def("forward",
           [](const Client& self, const Request& request) {
             return OpenCall(Blocking([=] { return self.Forward(request); }));
           })
      .def("compute_distribution", ComputeDistribution);
}

}  // namespace lossd::binding
