#include "lossd/server/rpc/handlers/call_report.h"

#include "absl/log/log.h"
#include "absl/log/vlog_is_on.h"
#include "lossd/server/base/names.h"

namespace lossd::server {

void EncodeSummary(const Outcome& outcome, v1::Summary& summary) {
  summary.set_loss(outcome.result.loss);
  summary.set_live_rows(outcome.result.live_rows);
  for (const auto& [name, metric] : outcome.result.metrics) {
    v1::Metric& encoded = (*summary.mutable_metrics())[name];
    encoded.set_sum(metric.sum);
    encoded.set_count(metric.count);
  }
  v1::Timings& timings = *summary.mutable_timings();
  timings.set_queue_seconds(absl::ToDoubleSeconds(outcome.queue_time));
  timings.set_receive_seconds(absl::ToDoubleSeconds(outcome.receive_time));
  timings.set_compute_seconds(absl::ToDoubleSeconds(outcome.compute_time));
  timings.set_teacher_seconds(
      absl::ToDoubleSeconds(outcome.teacher_time.value_or(absl::ZeroDuration())));
}

void LogCall(std::string_view call, std::string_view loss, const Tenant& tenant,
             const absl::Status& status) {
  const bool failed = !status.ok() && !absl::IsCancelled(status);
  LOG_IF(INFO, failed || VLOG_IS_ON(1))
      << call << " (" << loss << (tenant.name.empty() ? "" : ", of " + Quote(tenant.name))
      << "): " << status.ToString(absl::StatusToStringMode::kWithNoExtraData);
}

}  // namespace lossd::server
