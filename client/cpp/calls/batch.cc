#include "lossd/client/calls/batch.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "lossd/client/calls/inputs.h"
#include "lossd/client/calls/request_checks.h"
#include "lossd/client/teachers/sequences.h"
#include "lossd/client/tensors/views.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::client::internal {
namespace {

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

bool TakesSequences(const v1::Objective& objective) {
  return objective.has_dpo() || objective.has_orpo() || objective.has_simpo() ||
         objective.has_cpo() || objective.has_kto() || objective.has_grpo();
}

int64_t CountOf(const Values& values) {
  return std::visit([](const auto& typed) { return std::ssize(typed); }, values);
}

int64_t RowsOf(const Request& request) {
  if (!request.teacher_alone) return CountRows(request.hidden);
  const TensorView tokens = request.teacher_positions.value_or(request.teacher_tokens->input_ids);
  return CountRows(tokens) * tokens.shape.back();
}

template <typename T>
Values FromBytes(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return values;
}

}  // namespace

absl::StatusOr<Batch> Batch::Pack(const Request& request) {
  ABSL_RETURN_IF_ERROR(CheckLargeTensors(request));
  Batch batch;
  ABSL_RETURN_IF_ERROR(batch.CopyInputs(request));
  ABSL_RETURN_IF_ERROR(batch.DropIgnoredRows(request));
  if (request.teacher_tokens) ABSL_RETURN_IF_ERROR(batch.AddTeacherStates(request));
  return batch;
}

absl::Status Batch::CopyInputs(const Request& request) {
  const int64_t rows = RowsOf(request);
  for (const auto& [name, field, extent] : kSmallInputs) {
    const std::optional<TensorView>& view = request.*field;
    if (!view) continue;
    Values& values = small_.inputs[std::string(name)];
    if (kernels::HoldsIntegers(name)) {
      ABSL_ASSIGN_OR_RETURN(values, CopyIntegers(name, *view));
    } else {
      ABSL_ASSIGN_OR_RETURN(values, CopyFloats(name, *view));
    }
    if (extent == SmallInput::kPerRow) {
      ABSL_RETURN_IF_ERROR(kernels::CheckEntries(name, CountOf(values), rows));
    } else if (extent == SmallInput::kSeveralPerRow &&
               (view->shape.size() < 2 || view->shape.back() == 0 || CountRows(*view) != rows)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s must be [rows, k], with %d rows and k above 0", name, rows));
    }
  }
  const std::vector<int64_t>& shape = request.hidden.shape;
  if (TakesSequences(request.objective)) {
    small_.ImplySequences(rows, shape.size() == 3 ? std::optional(shape[0]) : std::nullopt);
  }
  return absl::OkStatus();
}

absl::Status Batch::DropIgnoredRows(const Request& request) {
  std::vector<bool> live(RowsOf(request), !request.labels);
  for (const std::string_view name : {"labels", "nll_labels"}) {
    const Integers* labels = small_.Find<int64_t>(name);
    if (labels == nullptr) continue;
    if (const std::optional<int64_t> vocab = VocabOf(request)) {
      ABSL_RETURN_IF_ERROR(kernels::CheckLabels(name, *labels, *vocab, request.ignore_index));
    }
    for (size_t row = 0; row < live.size(); ++row) {
      if ((*labels)[row] != request.ignore_index) live[row] = true;
    }
  }
  live_ = RowSelection::Where(std::ssize(live), [&](int64_t row) -> bool { return live[row]; });
  for (const auto& [name, field, extent] : kSmallInputs) {
    if (extent == SmallInput::kOther || !(request.*field)) continue;
    const int64_t width = extent == SmallInput::kPerRow ? 1 : (request.*field)->shape.back();
    std::visit([&](auto& values) { values = live_.Gather(values, width); },
               small_.inputs.find(name)->second);
  }
  if (Integers* offsets = small_.Find<int64_t>("sequence_offsets")) {
    ABSL_RETURN_IF_ERROR(kernels::CheckOffsets(*offsets, live_.all_rows()));
    for (int64_t& offset : *offsets) offset = live_.CountBefore(offset);
  }
  return absl::OkStatus();
}

absl::Status Batch::AddTeacherStates(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const Sequences sequences, Sequences::Pack(*request.teacher_tokens));
  Integers entries(sequences.entries());
  std::iota(entries.begin(), entries.end(), 0);
  std::string_view name = "input_ids";
  if (request.teacher_positions) {
    name = "teacher_positions";
    ABSL_ASSIGN_OR_RETURN(entries, CopyIntegers(name, *request.teacher_positions));
  }
  ABSL_RETURN_IF_ERROR(kernels::CheckEntries(name, std::ssize(entries), live_.all_rows()));
  ABSL_ASSIGN_OR_RETURN(teacher_states_, sequences.Select(entries, live_));
  return absl::OkStatus();
}

Call Batch::ToCall(const Request& request) const {
  Call call;
  v1::ComputeHeader& header = call.header;
  *header.mutable_objective() = request.objective;
  if (request.head) *header.mutable_head() = request.head->spec().ref();
  if (request.teacher_head) *header.mutable_teacher_head() = request.teacher_head->spec().ref();
  if (teacher_states_) {
    *(request.teacher_alone ? header.mutable_states() : header.mutable_teacher_states()) =
        *teacher_states_;
  }
  *header.mutable_denominators() = request.denominators;
  header.set_ignore_index(request.ignore_index);
  header.set_cut_vocab(request.cut_vocab);
  if (request.precision) header.set_precision(*request.precision);
  if (request.upstream_scale) header.set_upstream_scale(*request.upstream_scale);

  const auto send = [&](v1::Input input, v1::TensorSpec tensor, PackedRows bytes) {
    v1::InputSpec& spec = *header.add_inputs();
    spec.set_input(input);
    *spec.mutable_tensor() = std::move(tensor);
    call.inputs[input] = std::move(bytes);
  };
  const auto send_live_rows = [&](v1::Input input, const TensorView& view) {
    send(input, WireSpec(view.dtype, Integers{live_.size(), view.shape.back()}), {view, live_});
  };
  if (request.head) send_live_rows(v1::INPUT_HIDDEN, request.hidden);
  if (request.teacher_hidden) send_live_rows(v1::INPUT_TEACHER_HIDDEN, *request.teacher_hidden);
  for (const auto& [name, field, extent] : kSmallInputs) {
    const auto found = small_.inputs.find(name);
    if (found == small_.inputs.end()) continue;
    TensorView view = ViewOf(found->second);
    if (extent == SmallInput::kSeveralPerRow)
      view.shape = {live_.size(), (request.*field)->shape.back()};
    v1::Input input = v1::INPUT_UNSPECIFIED;
    std::ignore = v1::Input_Parse("INPUT_" + absl::AsciiStrToUpper(name), &input);
    send(input, WireSpec(view.dtype, view.shape), PackedRows(view));
  }

  const auto ask = [&](v1::Output output, const std::optional<MutableTensorView>& view) {
    if (!view) return;
    v1::OutputSpec& spec = *header.add_outputs();
    spec.set_output(output);
    spec.set_dtype(WireDType(view->dtype));
    call.outputs[output] =
        output == v1::OUTPUT_GRAD_INPUT ? PackedRows(*view, live_) : PackedRows(*view);
  };
  ask(v1::OUTPUT_GRAD_INPUT, request.grad_input);
  ask(v1::OUTPUT_GRAD_WEIGHT, request.grad_weight);
  ask(v1::OUTPUT_GRAD_BIAS, request.grad_bias);
  return call;
}

absl::StatusOr<Result> Batch::Unpack(const Reply& reply) const {
  Result result = {{reply.summary.loss(), reply.summary.live_rows()}, reply.summary.timings()};
  for (const auto& [name, metric] : reply.summary.metrics()) {
    result.metrics[name] = {metric.sum(), metric.count()};
  }
  std::map<std::pair<std::string, bool>, v1::Series> joined;
  for (const v1::Series& part : reply.series) {
    const auto [whole, is_first] = joined.try_emplace({part.name(), part.per_sequence()}, part);
    if (!is_first) whole->second.mutable_data()->append(part.data());
  }
  for (const auto& [key, series] : joined) {
    Values& values = (series.per_sequence() ? result.per_sequence : result.per_row)[series.name()];
    values = series.dtype() == v1::D_TYPE_INT64 ? FromBytes<int64_t>(series.data())
                                                : FromBytes<float>(series.data());
    if (series.per_sequence()) continue;
    if (CountOf(values) != live_.size()) {
      return absl::InternalError(absl::StrFormat("the server sent %d values of %s for %d rows",
                                                 CountOf(values), series.name(), live_.size()));
    }
    const auto scatter = [&]<typename T>(std::vector<T>& typed) {
      typed = live_.Scatter(typed, static_cast<T>(std::is_integral_v<T> ? -1 : 0));
    };
    std::visit(scatter, values);
  }
  return result;
}

absl::StatusOr<Floats> Batch::PackRowScales(const TensorView& row_scales) const {
  ABSL_RETURN_IF_ERROR(kernels::CheckTakesRowScales(small_));
  ABSL_ASSIGN_OR_RETURN(const Floats scales, CopyFloats("row_scales", row_scales));
  ABSL_RETURN_IF_ERROR(kernels::CheckEntries("row_scales", std::ssize(scales), live_.all_rows()));
  return live_.Gather(scales);
}

void Batch::ScaleRows(std::span<const float> scales) {
  small_.inputs.try_emplace("row_weights", Floats(scales.size(), 1));
  for (const std::string_view name : {"row_weights", "entropy_weights"}) {
    Floats* weights = small_.Find<float>(name);
    if (weights != nullptr)
      std::ranges::transform(*weights, scales, weights->begin(), std::multiplies());
  }
}

}  // namespace lossd::client::internal
