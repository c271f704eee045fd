#include "lossd/server/rpc/messages/decode_compute.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_teachers.h"

namespace lossd::server {
namespace {

// The entries of an input that is not hidden states.
absl::StatusOr<int64_t> CountEntries(const std::string& name, const v1::TensorSpec& tensor,
                                     int64_t rows) {
  if (!name.starts_with("teacher_top_")) {
    ABSL_RETURN_IF_ERROR(CheckRank(name, tensor, 1, "a vector"));
    return tensor.shape(0);
  }
  ABSL_RETURN_IF_ERROR(CheckRank(name, tensor, 2, "[rows, k]"));
  const int64_t k = tensor.shape(1);
  if (tensor.shape(0) != rows || k < 1 || k > kernels::kMaxVocab) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has shape [%d, %d], but must be [%d, k], with k from 1 to %d", name,
                        tensor.shape(0), k, rows, kernels::kMaxVocab));
  }
  return std::clamp<int64_t>(rows, 0, kernels::kMaxRows) * k;  // Other rows are refused later.
}

absl::Status DecodeInputs(const v1::ComputeHeader& header, CallSpec& spec) {
  std::set<std::string> names;
  std::map<std::string, const v1::TensorSpec*> small;
  for (const v1::InputSpec& input : header.inputs()) {
    ABSL_ASSIGN_OR_RETURN(const std::string name, DecodeInputName(input.input()));
    if (!names.insert(name).second) {
      return absl::InvalidArgumentError(absl::StrFormat("%s is declared twice", name));
    }
    if (input.input() == v1::INPUT_HIDDEN || input.input() == v1::INPUT_TEACHER_HIDDEN) {
      kernels::Matrix& matrix =
          input.input() == v1::INPUT_HIDDEN ? spec.request.hidden : spec.request.teacher_hidden;
      ABSL_ASSIGN_OR_RETURN(matrix, DecodeMatrix(name, input.tensor(), "[rows, hidden]"));
    } else {
      small[name] = &input.tensor();
    }
  }
  if (!names.contains("hidden") && !header.has_states())
    return absl::InvalidArgumentError("hidden is required");
  for (const auto& [name, tensor] : small) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count,
                          CountEntries(name, *tensor, spec.request.hidden.rows));
    if (tensor->dtype() != v1::D_TYPE_INT64 && tensor->dtype() != v1::D_TYPE_FLOAT32) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has dtype %d, but integers must be int64 and reals float32", name, tensor->dtype()));
    }
    spec.small_inputs[name] = {tensor->dtype() == v1::D_TYPE_INT64, count};
  }
  if (names.contains("teacher_hidden") != header.has_teacher_head()) {
    return absl::InvalidArgumentError("teacher_hidden and teacher_head must be given together");
  }
  return absl::OkStatus();
}

absl::Status DecodeOutputs(const v1::ComputeHeader& header, CallSpec& spec) {
  for (const v1::OutputSpec& output : header.outputs()) {
    std::optional<kernels::DType>* wanted = nullptr;
    if (output.output() == v1::OUTPUT_GRAD_INPUT) wanted = &spec.grad_input;
    if (output.output() == v1::OUTPUT_GRAD_WEIGHT) wanted = &spec.grad_weight;
    if (output.output() == v1::OUTPUT_GRAD_BIAS) wanted = &spec.grad_bias;
    if (wanted == nullptr || wanted->has_value()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("output %d is unknown, or asked for twice", output.output()));
    }
    *wanted = spec.request.hidden.dtype;
    if (output.dtype() == v1::D_TYPE_UNSPECIFIED) continue;
    if (header.has_contribution() && wanted != &spec.grad_input) {
      return absl::InvalidArgumentError(
          "a gradient that goes to an accumulator takes its dtype when that is read");
    }
    ABSL_ASSIGN_OR_RETURN(*wanted, DecodeFloatType("an output", output.dtype()));
  }
  return absl::OkStatus();
}

// For a header with `states`.
absl::Status CheckScoresOneTeacher(const v1::ComputeHeader& header) {
  const auto declares = [&](v1::Input input) {
    return std::ranges::count(header.inputs(), input, &v1::InputSpec::input) > 0;
  };
  const std::pair<std::string_view, bool> excluded[] = {
      {"head", header.has_head()},
      {"hidden", declares(v1::INPUT_HIDDEN)},
      {"teacher_head", header.has_teacher_head()},
      {"teacher_hidden", declares(v1::INPUT_TEACHER_HIDDEN)},
      {"teacher_states", header.has_teacher_states()},
      {"teacher_top_ids", declares(v1::INPUT_TEACHER_TOP_IDS)},
      {"teacher_top_log_probs", declares(v1::INPUT_TEACHER_TOP_LOG_PROBS)},
      {"outputs", !header.outputs().empty()},
      {"contribution", header.has_contribution()},
      {"await_backward", header.await_backward()},
      {"upstream_scale", header.has_upstream_scale()}};
  for (const auto& [name, given] : excluded) {
    if (!given) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "a call with states scores one teacher alone, without gradients, and so takes no %s",
        name));
  }
  const int teachers = header.states().tokens().teachers_size();
  if (teachers == 1) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("states names %d teachers, but must name 1", teachers));
}

}  // namespace

absl::StatusOr<CallSpec> DecodeHeader(const v1::ComputeHeader& header, State& state,
                                      Tenant& tenant) {
  CallSpec spec = {.await_backward = header.await_backward(),
                   .lanes = header.lanes(),
                   .scores_teacher = header.has_states()};
  if (spec.scores_teacher) ABSL_RETURN_IF_ERROR(CheckScoresOneTeacher(header));
  kernels::Request& request = spec.request;
  ABSL_ASSIGN_OR_RETURN(request.objective, DecodeObjective(header.objective()));
  ABSL_RETURN_IF_ERROR(DecodeInputs(header, spec));
  ABSL_RETURN_IF_ERROR(DecodeOutputs(header, spec));
  ABSL_ASSIGN_OR_RETURN(spec.piece_bytes, DecodePieceBytes(header));

  ABSL_ASSIGN_OR_RETURN(request.batch.denominators, DecodeDenominators(header.denominators()));
  if (header.has_ignore_index()) request.batch.ignore_index = header.ignore_index();
  request.cut_vocab = header.cut_vocab();
  if (header.has_precision()) {
    ABSL_ASSIGN_OR_RETURN(request.precision, kernels::ParsePrecision(header.precision()));
  }
  if (header.has_upstream_scale()) {
    if (header.await_backward()) {
      return absl::InvalidArgumentError("upstream_scale and await_backward exclude each other");
    }
    request.upstream_scale = header.upstream_scale();
  }
  if (header.has_contribution()) {
    spec.contribution = {header.contribution().accumulator(), header.contribution().id()};
  }

  if (spec.scores_teacher) {
    ABSL_RETURN_IF_ERROR(DecodeTeacherStates(header.states(), state, tenant, spec));
    return spec;
  }
  ABSL_ASSIGN_OR_RETURN(const HeadKey key, DecodeHeadRef("head", header.head()));
  ABSL_ASSIGN_OR_RETURN(request.head, tenant.heads.Find(key));
  if (header.has_teacher_head()) {
    ABSL_ASSIGN_OR_RETURN(const HeadKey teacher,
                          DecodeHeadRef("teacher_head", header.teacher_head()));
    ABSL_ASSIGN_OR_RETURN(request.teacher_head, tenant.heads.Find(teacher));
  }
  if (header.has_teacher_states()) {
    ABSL_RETURN_IF_ERROR(DecodeTeacherStates(header.teacher_states(), state, tenant, spec));
  }
  return spec;
}

}  // namespace lossd::server
