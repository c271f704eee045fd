// A loss on full distributions, under the same checks as a server's.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <variant>

#include "absl/status/status_macros.h"
#include "lossd/binding/python.h"
#include "lossd/binding/spec.h"
#include "lossd/binding/threads.h"
#include "lossd/kernels/engine/workspace.h"
#include "lossd/kernels/operators/request.h"

namespace lossd::binding {
namespace {

using Tensors = std::map<std::string, operators::Output>;

std::optional<operators::Output> Find(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<operators::DistributionRequest> Resolve(const Spec& spec, const Tensors& tensors,
                                                       kernels::Batch batch) {
  const auto shape = [](const operators::Output& it) {
    return kernels::Matrix{nullptr, it.dtype, it.shape.at(0), it.shape.at(1)};
  };
  operators::DistributionRequest request = {.student = shape(tensors.at("student")),
                                            .ignore_index = batch.ignore_index,
                                            .denominators = std::move(batch.denominators)};
  ABSL_ASSIGN_OR_RETURN(request.loss, operators::MakeDistributionLoss(spec.loss(), spec.options()));
  if (const auto teacher = Find(tensors, "teacher")) request.teacher = shape(*teacher);
  if (const auto grad = Find(tensors, "grad")) request.grad = grad->dtype;
  if (const auto elements = Find(tensors, "elements")) request.elements = elements->dtype;
  if (tensors.contains("upstream")) request.upstream_scale = 1;
  if (batch.inputs.contains("labels")) {
    request.labels = std::get<std::vector<int64_t>>(batch.inputs["labels"]);
  }
  if (batch.inputs.contains("class_weights")) {
    request.class_weights = std::get<std::vector<float>>(batch.inputs["class_weights"]);
  }
  ABSL_RETURN_IF_ERROR(request.Resolve());
  return request;
}

// `scratch` takes the labels and the class weights.
absl::Status Run(const operators::DistributionRequest& request, const Tensors& tensors,
                 kernels::Queue& queue, kernels::Scratch scratch,
                 std::span<operators::RowLoss> per_row, operators::LossTotals* totals) {
  absl::Status uploaded;
  const auto upload = [&]<typename T>(const std::vector<T>& values) {
    const std::span<T> there(scratch.TakeArray<T>(std::ssize(values)), values.size());
    uploaded.Update(queue.Upload(there.data(), std::as_bytes(std::span(values))));
    return there;
  };
  const auto complete = [&](auto args) {
    if (request.labels) args.labels = upload(*request.labels);
    args.ignore_index = request.ignore_index;
    args.upstream = Find(tensors, "upstream");
    args.grad = Find(tensors, "grad");
    args.per_row = per_row;
    args.totals = totals;
    return args;
  };
  return queue.RunOperators([&](operators::Device device) {
    if (request.is_cross_entropy()) {
      auto args = complete(std::get<operators::CrossEntropyArgs>(request.loss));
      args.logits = tensors.at("student");
      args.check_labels = false;  // The request has.
      if (request.class_weights) args.class_weights = upload(*request.class_weights);
      return uploaded.ok() ? CrossEntropy(args, device) : uploaded;
    }
    auto args = complete(std::get<operators::DivergenceArgs>(request.loss));
    args.student = tensors.at("student");
    args.teacher = tensors.at("teacher");
    args.elements = Find(tensors, "elements");
    return uploaded.ok() ? Divergence(args, device) : uploaded;
  });
}

// `arrays` are those of the operator's arguments, by name. `scratch` has 8 bytes for each input and
// 512 more, `per_row` three floats for each row, and `totals` six doubles.
void DistributionLoss(std::string_view text, const std::map<std::string, Array>& arrays,
                      const HostValues& inputs, const std::vector<int64_t>& sizes,
                      const Array& scratch, const Array& per_row, const Array& totals,
                      uintptr_t stream) {
  static_assert(sizeof(operators::RowLoss) == 12 && sizeof(operators::LossTotals) == 48);
  Place place(stream);
  Tensors tensors;
  for (const auto& [name, array] : arrays) {
    place.Add(name, array);
    tensors[name] = TensorOf(name, array);
  }
  const Spec spec = Value(Spec::Parse(text));
  Check(Unlocked([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(kernels::Batch batch,
                          spec.MakeBatch({inputs.data(), inputs.size()}, sizes));
    ABSL_ASSIGN_OR_RETURN(const auto request, Resolve(spec, tensors, std::move(batch)));
    ABSL_ASSIGN_OR_RETURN(const auto queue, kernels::OpenQueue(place.options()));
    return Run(request, tensors, *queue, kernels::Scratch(BytesOf(scratch)),
               {DataOf<operators::RowLoss>(per_row), per_row.shape(0)},
               DataOf<operators::LossTotals>(totals));
  }));
}

}  // namespace

void BindDistribution(nb::module_& module) { module.def("distribution_loss", DistributionLoss); }

}  // namespace lossd::binding
