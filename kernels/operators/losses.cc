#include "lossd/kernels/operators/losses.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/checks.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/operators/checks.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {
namespace {

absl::Status TakeUpstream(const Input& upstream, const LeadTensor& lead, Reduction reduction,
                          bool may_be_per_element, LossRows& launch) {
  const bool per_row = upstream.shape == Shape{launch.rows};
  const bool per_element = may_be_per_element && upstream.shape == lead.shape;
  if (!upstream.shape.empty() && reduction != Reduction::kNone) {
    return WrongShape("upstream", upstream.shape, "[] unless the reduction is none");
  }
  if (!upstream.shape.empty() && !per_row && !per_element) {
    return lead.Misfit("upstream", upstream.shape,
                       may_be_per_element ? "[], [rows] or [rows, vocab]" : "[] or [rows]");
  }
  if (upstream.dtype != DType::kFloat32) {
    return absl::InvalidArgumentError(
        absl::StrFormat("upstream is %s, but must be float32", NameOf(upstream.dtype)));
  }
  ABSL_ASSIGN_OR_RETURN(const View view, ViewOf("upstream", upstream));
  launch.upstream = static_cast<const float*>(upstream.data);
  launch.upstream_stride = per_row ? 1 : view.stride;
  return absl::OkStatus();
}

// Checks and takes the arguments that all the losses have.
template <typename Args>
absl::Status TakeRows(const Args& args, const LeadTensor& lead, const Input& student,
                      LossRows& launch) {
  if (student.shape.size() != 2 || student.shape[1] < 1 || student.shape[1] > kMaxVocab) {
    return WrongShape(lead.name, student.shape, "[rows, vocab], with vocab in [1, 2^24]");
  }
  ABSL_ASSIGN_OR_RETURN(launch.student, ViewOf(lead.name, student));
  ABSL_ASSIGN_OR_RETURN(launch.grad, lead.Fit("grad", args.grad));
  launch.rows = student.shape[0];
  launch.vocab = student.shape[1];
  if (const std::optional<std::span<const int64_t>> labels = args.labels) {
    ABSL_RETURN_IF_ERROR(lead.FitLength("labels", labels->data(), labels->size(), launch.rows));
    launch.labels = labels->data();
  }
  launch.ignore_index = args.ignore_index;

  launch.is_mean = args.reduction == Reduction::kMean || args.reduction == Reduction::kBatchMean;
  if (args.denominator) {
    if (!launch.is_mean) return absl::InvalidArgumentError("denominator is only for a mean");
    ABSL_RETURN_IF_ERROR(kernels::CheckPositive("denominator", *args.denominator));
    launch.denominator = *args.denominator;
  }
  if (args.upstream) {
    if (!args.grad) return absl::InvalidArgumentError("upstream is given, but grad is not");
    ABSL_RETURN_IF_ERROR(TakeUpstream(*args.upstream, lead, args.reduction,
                                      std::is_same_v<Args, DivergenceArgs>, launch));
  }

  launch.per_row = args.per_row.data();
  launch.totals = args.totals;
  if (args.totals == nullptr) return absl::InvalidArgumentError("totals is null");
  return lead.FitLength("per_row", args.per_row.data(), args.per_row.size(), launch.rows);
}

absl::Status CheckMeasure(const Measure& measure) {
  if (const auto* jsd = std::get_if<Jsd>(&measure)) {
    return kernels::CheckFraction("beta", jsd->beta);
  }
  if (const auto* kl = std::get_if<Kl>(&measure)) {
    if (kl->logits && kl->log_target) {
      return absl::InvalidArgumentError("logits and log_target exclude each other");
    }
    return kernels::CheckFraction("eps", kl->eps);
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const CrossEntropyArgs& args) {
  if (args.reduction == Reduction::kBatchMean) {
    return absl::InvalidArgumentError(
        "reduction is batchmean, but for cross-entropy must be one of: mean, sum, none");
  }
  if (args.label_weight.has_value() != (args.class_weights && args.denominator)) {
    return absl::InvalidArgumentError(
        "label_weight must be given if both class_weights and denominator are, and not otherwise");
  }
  return kernels::FirstError(
      {kernels::CheckFraction("label_smoothing", args.label_smoothing),
       kernels::CheckNotNegative("z_loss", args.z_loss),
       kernels::CheckPositive("softcap", args.softcap.value_or(1)),
       kernels::CheckNotNegative("label_weight", args.label_weight.value_or(0))});
}

absl::Status CheckLabelsOn(Device device, const CrossEntropyArgs& args, int64_t vocab) {
  if (!device.is_cuda) return CheckLabels(args.labels, vocab, args.ignore_index);
  std::vector<int64_t> copy(args.labels.size());
  ABSL_RETURN_IF_ERROR(RunOnGpu(device, args.labels, copy.data()));
  return CheckLabels(copy, vocab, args.ignore_index);
}

}  // namespace

absl::Status CheckLabels(std::span<const int64_t> labels, int64_t vocab, int64_t ignore_index) {
  return kernels::CheckLabels("labels", labels, vocab, ignore_index);
}

bool IsOfLogits(const Measure& measure) {
  if (const auto* kl = std::get_if<Kl>(&measure)) return kl->logits;
  const auto* tvd = std::get_if<Tvd>(&measure);
  return tvd != nullptr && tvd->logits;
}

absl::Status Divergence(const DivergenceArgs& args, Device device) {
  const LeadTensor lead = {"student", args.student.shape};
  DivergenceLaunch launch;
  ABSL_RETURN_IF_ERROR(CheckMeasure(args.measure));
  ABSL_RETURN_IF_ERROR(TakeRows(args, lead, args.student, launch));
  ABSL_ASSIGN_OR_RETURN(launch.teacher, lead.Fit("teacher", args.teacher));
  ABSL_ASSIGN_OR_RETURN(launch.elements, lead.Fit("elements", args.elements));
  launch.upstream_per_element = args.upstream && args.upstream->shape.size() == 2;
  if (IsOfLogits(args.measure) && (args.elements || launch.upstream_per_element)) {
    return absl::InvalidArgumentError(
        "a divergence of logits has a term for each row, and no elements");
  }
  if (args.reduction == Reduction::kMean) launch.terms_per_row = launch.vocab;
  return RunOn(device, launch, args.measure);
}

absl::Status CrossEntropy(const CrossEntropyArgs& args, Device device) {
  const LeadTensor lead = {"logits", args.logits.shape};
  CrossEntropyLaunch launch;
  ABSL_RETURN_IF_ERROR(CheckOptions(args));
  ABSL_RETURN_IF_ERROR(TakeRows(args, lead, args.logits, launch));
  if (const auto& weights = args.class_weights) {
    ABSL_RETURN_IF_ERROR(
        lead.FitLength("class_weights", weights->data(), weights->size(), launch.vocab));
    launch.class_weights = weights->data();
  }
  if (args.check_labels) ABSL_RETURN_IF_ERROR(CheckLabelsOn(device, args, launch.vocab));
  launch.label_weight = args.label_weight.value_or(launch.denominator);
  launch.smoothing = args.label_smoothing;
  launch.needs_class_weight_sum = launch.smoothing != 0;
  launch.z_loss = args.z_loss;
  launch.softcap = args.softcap.value_or(0);
  return RunOn(device, launch);
}

}  // namespace lossd::operators
