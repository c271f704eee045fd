#include "lossd/kernels/operators/request.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::operators {
namespace {

using kernels::TakeOption;

template <typename... Values>
absl::Status Invalid(const absl::FormatSpec<Values...>& format, const Values&... values) {
  return absl::InvalidArgumentError(absl::StrFormat(format, values...));
}

absl::StatusOr<DistributionLoss> TakeLoss(std::string_view name, kernels::NamedOptions& options) {
  if (name == "jsd") {
    Jsd jsd;
    TakeOption("beta", options, jsd.beta);
    return DivergenceArgs{jsd};
  }
  if (name == "kl") {
    Kl kl;
    TakeOption("log_target", options, kl.log_target);
    if (kl.log_target && options.contains("eps"))
      return Invalid("eps has no meaning with log_target");
    TakeOption("eps", options, kl.eps);
    TakeOption("logits", options, kl.logits);
    return DivergenceArgs{kl};
  }
  if (name == "tvd") {
    Tvd tvd;
    TakeOption("logits", options, tvd.logits);
    return DivergenceArgs{tvd};
  }
  if (name != "cross_entropy") return Invalid("there is no loss %s", name);
  CrossEntropyArgs args;
  TakeOption("label_smoothing", options, args.label_smoothing);
  TakeOption("z_loss", options, args.z_loss);
  TakeOption("softcap", options, args.softcap);
  return args;
}

absl::Status CheckShapes(const DistributionRequest& request) {
  const int64_t rows = request.student.rows, vocab = request.student.cols;
  if (rows < 0 || vocab < 1) return Invalid("student has shape [%d, %d]", rows, vocab);
  if (request.teacher && (request.teacher->rows != rows || request.teacher->cols != vocab)) {
    return Invalid("teacher has shape [%d, %d], but student has shape [%d, %d]",
                   request.teacher->rows, request.teacher->cols, rows, vocab);
  }
  if (request.labels && std::ssize(*request.labels) != rows) {
    return Invalid("labels has shape [%d], but student has shape [%d, %d]", request.labels->size(),
                   rows, vocab);
  }
  if (request.class_weights && std::ssize(*request.class_weights) != vocab) {
    return Invalid("class_weights has shape [%d], but student has shape [%d, %d]",
                   request.class_weights->size(), rows, vocab);
  }
  return absl::OkStatus();
}

absl::Status CheckInputsSuitLoss(const DistributionRequest& request) {
  if (request.upstream_scale && !request.grad) {
    return Invalid("upstream_scale has no meaning without a gradient");
  }
  if (!request.is_cross_entropy()) {
    if (!request.teacher) return Invalid("this loss needs a teacher");
    return request.class_weights ? Invalid("this loss has no use for class_weights")
                                 : absl::OkStatus();
  }
  if (request.teacher) return Invalid("cross-entropy has no use for a teacher");
  if (request.elements) return Invalid("cross-entropy has no elements to return");
  if (!request.labels) return Invalid("cross-entropy needs labels");
  return CheckLabels(*request.labels, request.student.cols, request.ignore_index);
}

// The operators check their own options, and for no rows do nothing else.
absl::Status CheckOptions(const DistributionRequest& request) {
  LossTotals totals;
  const Input none = {.shape = {0, 1}};
  if (request.is_cross_entropy()) {
    CrossEntropyArgs args = std::get<CrossEntropyArgs>(request.loss);
    args.logits = none;
    args.totals = &totals;
    return CrossEntropy(args, Device::Cpu());
  }
  DivergenceArgs args = std::get<DivergenceArgs>(request.loss);
  args.student = args.teacher = none;
  if (request.elements) args.elements = Output{.shape = none.shape};
  args.totals = &totals;
  return Divergence(args, Device::Cpu());
}

// The batch's own counts that the loss divides by, by name.
std::map<std::string, double> CountBatch(const DistributionRequest& request) {
  const Reduction reduction = std::visit([](const auto& it) { return it.reduction; }, request.loss);
  if (reduction == Reduction::kNone || reduction == Reduction::kSum) return {};
  double tokens = request.student.rows;
  if (request.labels) tokens -= std::ranges::count(*request.labels, request.ignore_index);
  if (!request.class_weights) return {{"tokens", tokens}};
  double weight = 0;
  for (const int64_t label : *request.labels) {
    if (label != request.ignore_index) weight += (*request.class_weights)[label];
  }
  if (std::get<CrossEntropyArgs>(request.loss).z_loss == 0) return {{"label_weight", weight}};
  return {{"label_weight", weight}, {"tokens", tokens}};
}

absl::Status SetDenominators(DistributionRequest& request) {
  std::map<std::string, double> counts = CountBatch(request);
  for (const auto& [name, value] : request.denominators) {
    const bool is_sole = name == "sole" && counts.size() == 1 && request.denominators.size() == 1;
    const auto count = is_sole ? counts.begin() : counts.find(name);
    if (count == counts.end()) {
      return Invalid("the denominator %s does not apply; this loss, with these options, takes: %s",
                     name, counts.empty() ? "none" : absl::StrJoin(std::views::keys(counts), ", "));
    }
    if (value == 0 && count->second == 0) continue;
    ABSL_RETURN_IF_ERROR(kernels::CheckPositive("the denominator for " + count->first, value));
    count->second = value;
  }
  if (counts.empty()) return absl::OkStatus();
  const double tokens = counts["tokens"] == 0 ? 1 : counts["tokens"];
  std::visit([&](auto& args) { args.denominator = tokens; }, request.loss);
  if (!request.class_weights) return absl::OkStatus();
  std::get<CrossEntropyArgs>(request.loss).label_weight = counts["label_weight"];
  return kernels::CheckNotNegative("the sum of the labels' class_weights", counts["label_weight"]);
}

}  // namespace

absl::StatusOr<DistributionLoss> MakeDistributionLoss(std::string_view name,
                                                      kernels::NamedOptions options) {
  ABSL_ASSIGN_OR_RETURN(DistributionLoss loss, TakeLoss(name, options));
  std::optional<std::string> reduction;
  TakeOption("reduction", options, reduction);
  ABSL_RETURN_IF_ERROR(kernels::CheckAllTaken(name, options));
  if (!reduction) return loss;
  // In the order of Reduction.
  constexpr std::array<std::string_view, 4> kNames = {"none", "sum", "batchmean", "mean"};
  ABSL_RETURN_IF_ERROR(kernels::CheckChoice("reduction", *reduction, kNames));
  const auto index = std::ranges::find(kNames, *reduction) - kNames.begin();
  std::visit([&](auto& args) { args.reduction = static_cast<Reduction>(index); }, loss);
  return loss;
}

absl::Status DistributionRequest::Resolve() {
  ABSL_RETURN_IF_ERROR(CheckShapes(*this));
  ABSL_RETURN_IF_ERROR(CheckInputsSuitLoss(*this));
  ABSL_RETURN_IF_ERROR(CheckOptions(*this));
  return SetDenominators(*this);
}

}  // namespace lossd::operators
