#include "lossd/client/internal/batch.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/internal/request_checks.h"
#include "lossd/client/internal/sequences.h"
#include "lossd/client/internal/views.h"

namespace lossd::client::internal {
namespace {

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

struct Field {
  std::string_view name;
  std::optional<TensorView> Request::* view;
  v1::Input input;
  bool per_row = false;
  bool integers = false;
};

constexpr Field kFields[] = {
    {"labels", &Request::labels, v1::INPUT_LABELS, true, true},
    {"nll_labels", &Request::nll_labels, v1::INPUT_NLL_LABELS, true, true},
    {"row_weights", &Request::row_weights, v1::INPUT_ROW_WEIGHTS, true},
    {"entropy_weights", &Request::entropy_weights, v1::INPUT_ENTROPY_WEIGHTS, true},
    {"reference_log_probs", &Request::reference_log_probs, v1::INPUT_REFERENCE_LOG_PROBS, true},
    {"old_log_probs", &Request::old_log_probs, v1::INPUT_OLD_LOG_PROBS, true},
    {"sampling_ratios", &Request::sampling_ratios, v1::INPUT_SAMPLING_RATIOS, true},
    {"sequence_offsets", &Request::sequence_offsets, v1::INPUT_SEQUENCE_OFFSETS, false, true},
    {"reference_sequence_log_probs", &Request::reference_sequence_log_probs,
     v1::INPUT_REFERENCE_SEQUENCE_LOG_PROBS},
    {"desirable", &Request::desirable, v1::INPUT_DESIRABLE, false, true},
    {"kl_baseline", &Request::kl_baseline, v1::INPUT_KL_BASELINE},
    {"advantages", &Request::advantages, v1::INPUT_ADVANTAGES},
    {"sequence_sampling_ratios", &Request::sequence_sampling_ratios,
     v1::INPUT_SEQUENCE_SAMPLING_RATIOS},
    {"class_weights", &Request::class_weights, v1::INPUT_CLASS_WEIGHTS},
};

constexpr Field kTopKFields[] = {
    {"teacher_top_ids", &Request::teacher_top_ids, v1::INPUT_TEACHER_TOP_IDS, false, true},
    {"teacher_top_log_probs", &Request::teacher_top_log_probs, v1::INPUT_TEACHER_TOP_LOG_PROBS},
};

absl::StatusOr<Values> CopyField(const Field& field, const TensorView& view) {
  if (field.integers) return CopyIntegers(field.name, view);
  return CopyFloats(field.name, view);
}

bool TakesSequences(const v1::Objective& objective) {
  return objective.has_dpo() || objective.has_orpo() || objective.has_simpo() ||
         objective.has_cpo() || objective.has_kto() || objective.has_grpo();
}

int64_t CountOf(const Values& values) {
  return std::visit([](const auto& typed) { return std::ssize(typed); }, values);
}

TensorView ViewOf(const Values& values) {
  const auto* floats = std::get_if<Floats>(&values);
  if (floats != nullptr) return {floats->data(), DType::kFloat32, {CountOf(values)}};
  return {std::get<Integers>(values).data(), DType::kInt64, {CountOf(values)}};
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

  const auto is_live = [&](v1::Input labels, int64_t row) {
    const auto found = batch.inputs_.find(labels);
    return found != batch.inputs_.end() &&
           std::get<Integers>(found->second)[row] != request.ignore_index;
  };
  batch.live_ = RowSelection::Where(CountRows(request.hidden), [&](int64_t row) {
    return !request.labels || is_live(v1::INPUT_LABELS, row) || is_live(v1::INPUT_NLL_LABELS, row);
  });
  for (const Field& field : kFields) {
    if (!field.per_row || !(request.*field.view)) continue;
    std::visit([&](auto& values) { values = batch.live_.Gather(values); },
               batch.inputs_[field.input]);
  }
  ABSL_RETURN_IF_ERROR(batch.AddSequenceOffsets(request));
  ABSL_RETURN_IF_ERROR(batch.AddTopK(request));
  if (request.teacher_tokens) ABSL_RETURN_IF_ERROR(batch.AddTeacherStates(request));
  return batch;
}

absl::Status Batch::CopyInputs(const Request& request) {
  for (const Field& field : kFields) {
    const std::optional<TensorView>& view = request.*field.view;
    if (!view) continue;
    Values& values = inputs_[field.input];
    ABSL_ASSIGN_OR_RETURN(values, CopyField(field, *view));
    if (!field.per_row) continue;
    ABSL_RETURN_IF_ERROR(CheckOnePerRow(field.name, CountOf(values), CountRows(request.hidden)));
    if (field.integers) {
      ABSL_RETURN_IF_ERROR(CheckLabels(field.name, std::get<Integers>(values), request));
    }
  }
  return absl::OkStatus();
}

absl::Status Batch::AddSequenceOffsets(const Request& request) {
  if (!request.sequence_offsets) {
    const std::vector<int64_t>& shape = request.hidden.shape;
    if (shape.size() != 3 || !TakesSequences(request.objective)) return absl::OkStatus();
    Integers& implied = inputs_[v1::INPUT_SEQUENCE_OFFSETS].emplace<Integers>();
    for (int64_t i = 0; i <= shape[0]; ++i) implied.push_back(i * shape[1]);
  }
  auto& offsets = std::get<Integers>(inputs_[v1::INPUT_SEQUENCE_OFFSETS]);
  ABSL_RETURN_IF_ERROR(CheckOffsets(offsets, "rows", live_.all_rows()));
  for (int64_t& offset : offsets) offset = live_.CountBefore(offset);
  return absl::OkStatus();
}

absl::Status Batch::AddTopK(const Request& request) {
  for (const Field& field : kTopKFields) {
    const std::optional<TensorView>& view = request.*field.view;
    if (!view) continue;
    ABSL_ASSIGN_OR_RETURN(Values values, CopyField(field, *view));
    if (view->shape.size() < 2 || view->shape.back() == 0 || CountRows(*view) != live_.all_rows()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s must be [rows, k], with %d rows and k above 0", field.name, live_.all_rows()));
    }
    top_k_[field.input] = {std::move(values), view->shape.back()};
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
  ABSL_RETURN_IF_ERROR(CheckOnePerRow(name, std::ssize(entries), live_.all_rows()));
  ABSL_ASSIGN_OR_RETURN(teacher_states_, sequences.Select(entries, live_));
  return absl::OkStatus();
}

Call Batch::ToCall(const Request& request) const {
  Call call;
  v1::ComputeHeader& header = call.header;
  *header.mutable_objective() = request.objective;
  *header.mutable_head() = request.head->spec().ref();
  if (request.teacher_head) *header.mutable_teacher_head() = request.teacher_head->spec().ref();
  if (teacher_states_) *header.mutable_teacher_states() = *teacher_states_;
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
  send_live_rows(v1::INPUT_HIDDEN, request.hidden);
  if (request.teacher_hidden) send_live_rows(v1::INPUT_TEACHER_HIDDEN, *request.teacher_hidden);
  for (const auto& [input, top] : top_k_) {
    TensorView view = ViewOf(top.first);
    view.shape = {live_.all_rows(), top.second};
    send_live_rows(input, view);
  }
  for (const auto& [input, values] : inputs_) {
    const TensorView view = ViewOf(values);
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
  Result result = {.loss = reply.summary.loss(),
                   .live_rows = reply.summary.live_rows(),
                   .timings = reply.summary.timings()};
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
  if (inputs_.contains(v1::INPUT_SEQUENCE_OFFSETS)) {
    return absl::InvalidArgumentError("a loss on sequences takes one scale, and no row_scales");
  }
  ABSL_ASSIGN_OR_RETURN(const Floats scales, CopyFloats("row_scales", row_scales));
  ABSL_RETURN_IF_ERROR(CheckOnePerRow("row_scales", std::ssize(scales), live_.all_rows()));
  return live_.Gather(scales);
}

void Batch::ScaleRows(std::span<const float> scales) {
  inputs_.try_emplace(v1::INPUT_ROW_WEIGHTS, Floats(scales.size(), 1));
  for (auto& [input, values] : inputs_) {
    if (input != v1::INPUT_ROW_WEIGHTS && input != v1::INPUT_ENTROPY_WEIGHTS) continue;
    auto& weights = std::get<Floats>(values);
    for (size_t row = 0; row < scales.size(); ++row) weights[row] *= scales[row];
  }
}

}  // namespace lossd::client::internal
