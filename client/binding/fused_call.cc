#include "lossd/binding/fused_call.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::binding {
namespace {

using kernels::Matrix;

constexpr char kTeacherOfRow[] = "teacher_of_row";

std::optional<Matrix> Find(const FusedCall::Given& given, const std::string& name) {
  const auto found = given.arrays.find(name);
  return found == given.arrays.end() ? std::nullopt : std::optional(found->second);
}

// Null if it has no weight.
absl::StatusOr<std::shared_ptr<const kernels::Head>> Borrow(const Spec& spec,
                                                            const FusedCall::Given& given,
                                                            const std::string& prefix) {
  const std::optional<Matrix> weight = Find(given, prefix + "weight");
  if (!weight) return nullptr;
  const std::optional<Matrix> bias = Find(given, prefix + "bias");
  const std::optional<Matrix> norm = Find(given, prefix + "norm");
  const auto fits = [](const std::optional<Matrix>& floats, int64_t count) {
    return !floats || (floats->dtype == kernels::DType::kFloat32 &&
                       floats->rows * floats->cols == count && floats->pitch() == floats->cols);
  };
  if (!fits(bias, weight->rows) || !fits(norm, 2 * weight->cols)) {
    return absl::InvalidArgumentError("a head's bias or norm does not fit its weight");
  }
  ABSL_ASSIGN_OR_RETURN(const kernels::HeadSpec head,
                        HeadSpecOf(spec, prefix, *weight, bias.has_value()));
  return kernels::Head::Borrow(head, *weight, static_cast<float*>(bias.value_or(Matrix{}).data),
                               static_cast<float*>(norm.value_or(Matrix{}).data));
}

// What a caller may leave to be understood.
void FillIn(const Spec& spec, const FusedCall::Given& given, int64_t rows, kernels::Batch& batch) {
  if (spec.Flag("on_sequences")) batch.ImplySequences(rows, given.sequences);
  if (spec.Flag("weighs_entropy")) {  // The forward pass is given their values on the device.
    batch.inputs["row_weights"] = batch.inputs["entropy_weights"] = std::vector<float>(rows);
  }
}

// Teacher i's arrays and settings begin with "teacher" and i, or "teacher_" if it is the first. Its
// hidden states have all the rows. One that has no teacher, -1, goes with those before it.
absl::Status AddTeachers(const Spec& spec, const FusedCall::Given& given,
                         std::span<const float> teacher_of_row, kernels::Request& request) {
  const int64_t rows = request.hidden.rows;
  ABSL_RETURN_IF_ERROR(kernels::CheckTeacherRows(std::ssize(teacher_of_row), rows));
  std::vector<kernels::TeacherSpan> whole = {
      {std::move(request.teacher_head), request.teacher_hidden}};
  while (true) {
    const std::string prefix = absl::StrCat("teacher", whole.size(), "_");
    ABSL_ASSIGN_OR_RETURN(auto head, Borrow(spec, given, prefix));
    if (head == nullptr) break;
    whole.push_back({std::move(head), Find(given, prefix + "hidden").value_or(Matrix{})});
  }
  for (const auto& [head, hidden] : whole) {
    ABSL_RETURN_IF_ERROR(kernels::CheckTeacherRows(hidden.rows, rows));
    request.teachers.push_back({head, hidden.Rows(0, 0)});  // Each has its say in the vocabulary.
  }
  for (int64_t begin = 0, end = 0; begin < rows; begin = end) {
    const float teacher = std::max(teacher_of_row[begin], 0.f);
    while (end < rows && (teacher_of_row[end] == teacher || teacher_of_row[end] < 0)) ++end;
    if (end == begin || teacher >= static_cast<float>(whole.size())) {
      return absl::InvalidArgumentError("a row has a teacher that the call lacks");
    }
    const auto& [head, hidden] = whole[static_cast<size_t>(teacher)];
    request.teachers.push_back({head, hidden.Rows(begin, end - begin)});
  }
  return absl::OkStatus();
}

kernels::Wanted WantedOf(const Spec& spec) {
  const std::optional<std::string> upstream = spec.Get<std::string>("upstream");
  return {.grad_input = spec.DTypeOf("grad_input"),
          .grad_weight = spec.DTypeOf("grad_weight"),
          .grad_bias = spec.Flag("grad_bias"),
          .adds = spec.Flag("adds"),
          .upstream = !upstream              ? kernels::Arrival::kKnown
                      : upstream == "number" ? kernels::Arrival::kNumber
                                             : kernels::Arrival::kPerRow};
}

}  // namespace

absl::StatusOr<kernels::HeadSpec> HeadSpecOf(const Spec& spec, const std::string& prefix,
                                             const Matrix& weight, bool has_bias) {
  kernels::HeadSpec head = {
      .vocab = weight.rows,
      .hidden = weight.cols,
      .dtype = weight.dtype,
      .has_bias = has_bias,
      .logit_scale = spec.Get<double>(prefix + "logit_scale").value_or(1),
      .softcap = spec.Get<double>(prefix + "softcap"),
      .frozen_columns = spec.Get<int64_t>(prefix + "frozen_columns").value_or(0)};
  if (const std::optional<int64_t> kind = spec.Get<int64_t>(prefix + "norm")) {
    ABSL_ASSIGN_OR_RETURN(head.norm, kernels::MakeNorm(static_cast<kernels::NormKind>(*kind),
                                                       spec.Get<double>(prefix + "eps"),
                                                       spec.Get<double>(prefix + "alpha")));
  }
  ABSL_RETURN_IF_ERROR(head.Check());
  return head;
}

absl::StatusOr<FusedCall> FusedCall::Create(const Spec& spec, Given given,
                                            const std::optional<kernels::Schedule>& schedule) {
  kernels::Request request = {.hidden = Find(given, "hidden").value_or(Matrix{}),
                              .teacher_hidden = Find(given, "teacher_hidden").value_or(Matrix{}),
                              .cut_vocab = spec.Flag("cut_vocab"),
                              .upstream_scale = spec.Get<double>("upstream_scale").value_or(1)};
  ABSL_ASSIGN_OR_RETURN(request.head, Borrow(spec, given, ""));
  ABSL_ASSIGN_OR_RETURN(request.teacher_head, Borrow(spec, given, "teacher_"));
  ABSL_ASSIGN_OR_RETURN(request.objective, kernels::MakeObjective(spec.loss(), spec.options()));
  ABSL_ASSIGN_OR_RETURN(
      request.precision,
      kernels::ParsePrecision(spec.Get<std::string>("precision").value_or("exact")));
  ABSL_ASSIGN_OR_RETURN(request.batch, spec.MakeBatch(given.inputs, given.sizes));
  FillIn(spec, given, request.hidden.rows, request.batch);
  std::vector<float> teacher_of_row;
  if (auto input = request.batch.inputs.extract(kTeacherOfRow)) {
    teacher_of_row = std::get<std::vector<float>>(std::move(input.mapped()));
    ABSL_RETURN_IF_ERROR(AddTeachers(spec, given, teacher_of_row, request));
  }

  FusedCall call;
  given.place.portable_kernels = spec.Flag("portable_kernels");
  ABSL_ASSIGN_OR_RETURN(call.queue, kernels::OpenQueue(given.place));
  ABSL_ASSIGN_OR_RETURN(
      call.job, kernels::Job::Create(std::move(request), WantedOf(spec), call.queue->traits()));
  for (const int32_t row : call.job->plan().rows.source) {
    if (!teacher_of_row.empty() && teacher_of_row[row] < 0) return kernels::PaddedRowError(row);
  }
  ABSL_ASSIGN_OR_RETURN(call.schedule,
                        schedule ? *schedule
                                 : MakeSchedule(call.job->shapes(),
                                                {.workspace_bytes = spec.Get<int64_t>("workspace"),
                                                 .lends_gradients = spec.Flag("lends")}));
  return call;
}

absl::StatusOr<kernels::ReportNames> NameReport(const Spec& spec) {
  std::vector<std::string> inputs = spec.Names("inputs");
  std::erase_if(inputs, [](std::string_view name) {
    return name.starts_with(kDenominatorPrefix) || name == kTeacherOfRow;
  });
  if (spec.Flag("on_sequences")) inputs.emplace_back("sequence_offsets");
  ABSL_ASSIGN_OR_RETURN(const kernels::Objective objective,
                        kernels::MakeObjective(spec.loss(), spec.options()));
  return kernels::NameReport(objective, inputs, spec.Flag("has_teacher"));
}

}  // namespace lossd::binding
