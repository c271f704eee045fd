// The engine's two passes. lossd/engine/_fused.py allocates all their memory.

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <tuple>

#include "lossd/binding/fused_call.h"
#include "lossd/binding/python.h"
#include "lossd/binding/threads.h"
#include "lossd/kernels/byte_size.h"
#include "lossd/kernels/engine/passes.h"

namespace lossd::binding {
namespace {

using Maybe = std::optional<Array>;
using Numbers = std::array<int64_t, 11>;  // A schedule's.

Numbers ToNumbers(const kernels::Schedule& it) {
  return {static_cast<int64_t>(it.route),
          it.early_input,
          it.tiling.chunk_rows,
          it.tiling.slice_rows,
          it.tile_rows,
          it.tile_columns,
          it.gemm_bytes,
          it.rough,
          it.borrows,
          it.borrowed_columns,
          it.saved_columns};
}

kernels::Schedule FromNumbers(const Numbers& it) {
  return {static_cast<kernels::HeadRoute>(it[0]),
          it[1] != 0,
          {it[2], it[3]},
          it[4],
          it[5],
          it[6],
          it[7] != 0,
          it[8] != 0,
          it[9],
          it[10]};
}

// Its arrays are the caller's to keep alive.
class FusedLoss {
 public:
  FusedLoss(std::string_view text, const std::map<std::string, Array>& arrays,
            const HostValues& inputs, const std::vector<int64_t>& sizes,
            std::optional<int64_t> sequences, uintptr_t stream, std::optional<Numbers> schedule)
      : place_(stream) {
    FusedCall::Given given = {
        .inputs = {inputs.data(), inputs.size()}, .sizes = sizes, .sequences = sequences};
    for (const auto& [name, array] : arrays) {
      place_.Add(name, array);
      given.arrays[name] = MatrixOf(name, array);
    }
    given.place = place_.options();
    const Spec spec = Value(Spec::Parse(text));
    call_ = Value(Unlocked([&] {
      return FusedCall::Create(spec, std::move(given),
                               schedule ? std::optional(FromNumbers(*schedule)) : std::nullopt);
    }));
  }

  FusedLoss(const FusedLoss&) = delete;

  Numbers schedule() const { return ToNumbers(call_.schedule); }
  bool borrows() const { return call_.schedule.borrows; }
  int64_t saved_bytes() const { return SavedBytes(*call_.job, call_.schedule); }
  int64_t forward_bytes() const { return call_.schedule.ForwardBytes(call_.job->shapes()); }
  int64_t backward_bytes() const { return call_.schedule.BackwardBytes(call_.job->shapes()); }

  void SetGradients(const Maybe& input, const Maybe& weight, const Maybe& bias) {
    const auto view = [&](std::string_view name, const Maybe& array) {
      if (!array) return kernels::Matrix{};
      place_.Add(name, *array);
      return MatrixOf(name, *array);
    };
    gradients_ = {view("grad_input", input),
                  {view("grad_weight", weight), view("grad_bias", bias),
                   /*written=*/call_.job->shapes().wanted.adds}};
    Check(CheckGradients(call_.job->shapes(), gradients_));
  }

  void Forward(const Array& saved, const Array& workspace, const Maybe& report,
               const Maybe& row_weights, const Maybe& entropy_weights) {
    const kernels::ForwardArgs args = {.saved = Memory(saved, saved_bytes()),
                                       .workspace = Memory(workspace, forward_bytes()),
                                       .report = DataOf<float>(report),
                                       .gradients = &gradients_,
                                       .row_weights = DataOf<float>(row_weights),
                                       .entropy_weights = DataOf<float>(entropy_weights)};
    Check(
        Unlocked([&] { return kernels::Forward(*call_.job, call_.schedule, *call_.queue, args); }));
  }

  void Backward(const Array& saved, const Array& workspace, const Maybe& upstream) {
    if (upstream) place_.Add("the upstream gradient", *upstream);
    const kernels::BackwardArgs args = {
        Memory(saved, saved_bytes()), Memory(workspace, backward_bytes()), DataOf<float>(upstream)};
    Check(Unlocked([&] {
      return kernels::Backward(*call_.job, call_.schedule, *call_.queue, args, gradients_);
    }));
  }

 private:
  std::span<std::byte> Memory(const Array& array, int64_t bytes) {
    place_.Add("the call's memory", array);
    if (std::cmp_less(array.nbytes(), bytes)) {
      Check(absl::InvalidArgumentError("the call has less memory than it needs"));
    }
    return BytesOf(array);
  }

  Place place_;
  FusedCall call_;
  kernels::Gradients gradients_;
};

}  // namespace

void BindFusedLoss(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<FusedLoss>(module, "FusedLoss")
      .def(nb::init<std::string_view, const std::map<std::string, Array>&, const HostValues&,
                    const std::vector<int64_t>&, std::optional<int64_t>, uintptr_t,
                    std::optional<Numbers>>(),
           "spec"_a, "arrays"_a, "inputs"_a, "sizes"_a, "sequences"_a.none(), "stream"_a,
           "schedule"_a.none())
      .def_prop_ro("schedule", &FusedLoss::schedule)
      .def_prop_ro("borrows", &FusedLoss::borrows)
      .def_prop_ro("saved_bytes", &FusedLoss::saved_bytes)
      .def_prop_ro("forward_bytes", &FusedLoss::forward_bytes)
      .def_prop_ro("backward_bytes", &FusedLoss::backward_bytes)
      .def("set_gradients", &FusedLoss::SetGradients, "input"_a.none(), "weight"_a.none(),
           "bias"_a.none())
      .def("forward", &FusedLoss::Forward, "saved"_a, "workspace"_a, "report"_a.none(),
           "row_weights"_a.none(), "entropy_weights"_a.none())
      .def("backward", &FusedLoss::Backward, "saved"_a, "workspace"_a, "upstream"_a.none());
  module.attr("SCHEDULE_SIZE") = std::tuple_size_v<Numbers>;

  module.def("name_report", [](std::string_view text) {
    const kernels::ReportNames names = Value(NameReport(Value(Spec::Parse(text))));
    return std::tuple(names.metrics, names.per_row, names.per_sequence);
  });
  module.def("check_head", [](std::string_view text, int64_t vocab, int64_t hidden) {
    Value(HeadSpecOf(Value(Spec::Parse(text)), "", {.rows = vocab, .cols = hidden}, false));
  });
  module.def("parse_bytes", [](std::string_view text) {
    kernels::ByteSize size;
    std::string error;
    if (!AbslParseFlag(text, &size, &error)) Check(absl::InvalidArgumentError(error));
    return size.bytes;
  });
}

}  // namespace lossd::binding
