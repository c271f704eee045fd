#include "lossd/server/distribution_spec.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::server {
namespace {

using operators::CrossEntropyArgs;
using operators::DivergenceArgs;
using operators::Reduction;

template <typename... Values>
absl::Status Invalid(const absl::FormatSpec<Values...>& format, const Values&... values) {
  return absl::InvalidArgumentError(absl::StrFormat(format, values...));
}

absl::Status CheckShapes(const DistributionSpec& spec) {
  const int64_t rows = spec.student.rows, vocab = spec.student.cols;
  if (rows < 0 || vocab < 1) return Invalid("student has shape [%d, %d]", rows, vocab);
  if (std::max(rows, vocab) > kMaxDistributionLength) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("student has shape [%d, %d], past the limit of %d for either axis", rows,
                        vocab, kMaxDistributionLength));
  }
  if (spec.teacher && (spec.teacher->rows != rows || spec.teacher->cols != vocab)) {
    return Invalid("teacher has shape [%d, %d], but student has shape [%d, %d]", spec.teacher->rows,
                   spec.teacher->cols, rows, vocab);
  }
  if (spec.labels && std::ssize(*spec.labels) != rows) {
    return Invalid("labels has shape [%d], but student has shape [%d, %d]", spec.labels->size(),
                   rows, vocab);
  }
  if (spec.class_weights && std::ssize(*spec.class_weights) != vocab) {
    return Invalid("class_weights has shape [%d], but student has shape [%d, %d]",
                   spec.class_weights->size(), rows, vocab);
  }
  if (spec.first_row < 0 || spec.first_row > spec.end_row || spec.end_row > rows) {
    return Invalid("rows is [%d, %d), but must be a part of [0, %d)", spec.first_row, spec.end_row,
                   rows);
  }
  const int64_t most = std::min(kMaxBlockRows, kMaxBlockBytes / spec.input_row_bytes());
  if (spec.block_rows >= 1 && spec.block_rows <= most) return absl::OkStatus();
  return Invalid("block_rows is %d, but must be in [1, %d]", spec.block_rows, most);
}

absl::Status CheckInputsSuitLoss(const DistributionSpec& spec) {
  if (spec.upstream_scale && !spec.grad) {
    return Invalid("upstream_scale has no meaning without a gradient");
  }
  if (!spec.is_cross_entropy()) {
    if (!spec.teacher) return Invalid("this loss needs a teacher");
    return spec.class_weights ? Invalid("this loss has no use for class_weights")
                              : absl::OkStatus();
  }
  if (spec.teacher) return Invalid("cross-entropy has no use for a teacher");
  if (spec.elements) return Invalid("cross-entropy has no elements to return");
  if (!spec.labels) return Invalid("cross-entropy needs labels");
  return operators::CheckLabels(*spec.labels, spec.student.cols, spec.ignore_index);
}

// The operators check their own options, and for no rows do nothing else.
absl::Status CheckOptions(const DistributionSpec& spec) {
  operators::LossTotals totals;
  const operators::Input none = {.shape = {0, 1}};
  if (spec.is_cross_entropy()) {
    CrossEntropyArgs args = std::get<CrossEntropyArgs>(spec.loss);
    args.logits = none;
    args.totals = &totals;
    return CrossEntropy(args, operators::Device::Cpu());
  }
  DivergenceArgs args = std::get<DivergenceArgs>(spec.loss);
  args.student = args.teacher = none;
  args.totals = &totals;
  return Divergence(args, operators::Device::Cpu());
}

// The batch's own counts that the loss divides by, by name.
std::map<std::string, double> CountBatch(const DistributionSpec& spec) {
  const Reduction reduction = std::visit([](const auto& it) { return it.reduction; }, spec.loss);
  if (reduction == Reduction::kNone || reduction == Reduction::kSum) return {};
  double tokens = spec.student.rows;
  if (spec.labels) tokens -= std::ranges::count(*spec.labels, spec.ignore_index);
  if (!spec.class_weights) return {{"tokens", tokens}};
  double weight = 0;
  for (const int64_t label : *spec.labels) {
    if (label != spec.ignore_index) weight += (*spec.class_weights)[label];
  }
  if (std::get<CrossEntropyArgs>(spec.loss).z_loss == 0) return {{"label_weight", weight}};
  return {{"label_weight", weight}, {"tokens", tokens}};
}

absl::Status SetDenominators(DistributionSpec& spec) {
  std::map<std::string, double> counts = CountBatch(spec);
  for (const auto& [name, value] : spec.denominators) {
    const bool is_sole = name == "sole" && counts.size() == 1 && spec.denominators.size() == 1;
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
  std::visit([&](auto& args) { args.denominator = tokens; }, spec.loss);
  if (!spec.class_weights) return absl::OkStatus();
  std::get<CrossEntropyArgs>(spec.loss).label_weight = counts["label_weight"];
  return kernels::CheckNotNegative("the sum of the labels' class_weights", counts["label_weight"]);
}

}  // namespace

absl::Status DistributionSpec::Resolve() {
  ABSL_RETURN_IF_ERROR(CheckShapes(*this));
  ABSL_RETURN_IF_ERROR(CheckInputsSuitLoss(*this));
  ABSL_RETURN_IF_ERROR(CheckOptions(*this));
  block_rows = std::min(block_rows, end_row - first_row);
  return SetDenominators(*this);
}

}  // namespace lossd::server
