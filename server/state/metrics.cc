#include "lossd/server/state/metrics.h"

#include <cmath>
#include <iterator>

namespace lossd::server {
namespace {

using prometheus::Registry;

auto& Counters(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name("lossd_" + name).Help(help).Register(registry);
}

auto& Gauges(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildGauge().Name("lossd_" + name).Help(help).Register(registry);
}

prometheus::Histogram& Seconds(Registry& registry, const std::string& stage,
                               const std::string& help) {
  const prometheus::Histogram::BucketBoundaries buckets = {
      0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60};
  return prometheus::BuildHistogram()
      .Name("lossd_" + stage + "_seconds")
      .Help(help)
      .Register(registry)
      .Add({}, buckets);
}

}  // namespace

Metrics::Metrics(State& state)
    : state_(state),
      calls_(Counters(
          registry_, "calls_total",
          "Calls that have ended. Reads of teachers count as the losses read_teacher_head and "
          "read_teacher_states, and losses on full distributions have the prefix distribution_.")),
      rows_(Counters(registry_, "rows_total", "Live rows that have been scored.")),
      non_finite_(Counters(registry_, "non_finite_results_total", "Losses that were NaN or inf.")),
      flops_(Counters(registry_, "flops_total",
                      "Floating-point operations in GEMMs, without what was computed twice.")
                 .Add({})),
      received_bytes_(Counters(registry_, "received_bytes_total", "Tensor bytes in.").Add({})),
      sent_bytes_(Counters(registry_, "sent_bytes_total", "Tensor bytes out.").Add({})),
      queue_seconds_(Seconds(registry_, "queue", "From a call's header to its admission.")),
      receive_seconds_(Seconds(registry_, "receive", "From admission to the last input.")),
      compute_seconds_(Seconds(registry_, "compute", "From the first chunk to the loss.")),
      send_seconds_(Seconds(registry_, "send", "From the last result or input to the end.")),
      teacher_wait_seconds_(
          Seconds(registry_, "teacher_wait", "From a call's header to its teachers' states.")),
      unauthenticated_(
          Counters(registry_, "unauthenticated_total", "RPCs with a missing or wrong token.")
              .Add({})),
      open_streams_(
          Gauges(registry_, "open_streams", "Streams that are open, workers' included.").Add({})) {
  Gauges(registry_, "build_info", "Always 1.")
      .Add({{"version", LOSSD_VERSION}, {"device", state.backend->description()}})
      .Set(1);
}

void Metrics::CountCall(const std::string& loss, const absl::Status& status) {
  calls_.Add({{"loss", loss}, {"status", absl::StatusCodeToString(status.code())}}).Increment();
}

void Metrics::CountOutcome(const std::string& loss, const Outcome& outcome) {
  rows_.Add({{"loss", loss}}).Increment(static_cast<double>(outcome.result.live_rows));
  non_finite_.Add({{"loss", loss}}).Increment(std::isfinite(outcome.result.loss) ? 0 : 1);
  flops_.Increment(outcome.flops);
  queue_seconds_.Observe(absl::ToDoubleSeconds(outcome.queue_time));
  receive_seconds_.Observe(absl::ToDoubleSeconds(outcome.receive_time));
  compute_seconds_.Observe(absl::ToDoubleSeconds(outcome.compute_time));
  if (outcome.teacher_time) ObserveTeacherWait(*outcome.teacher_time);
}

void Metrics::ObserveTeacherWait(absl::Duration time) {
  teacher_wait_seconds_.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::ObserveSend(absl::Duration time) {
  send_seconds_.Observe(absl::ToDoubleSeconds(time));
}

// The rest is read from the state at each scrape.
std::vector<prometheus::MetricFamily> Metrics::Collect() const {
  Registry now;
  const auto add = [&](const std::string& name, const std::string& help, int64_t value,
                       const prometheus::Labels& labels = {}) {
    Gauges(now, name, help).Add(labels).Increment(static_cast<double>(value));
  };
  const auto set_memory = [&](const std::string& use, int64_t reserved, int64_t limit) {
    add("memory_bytes",
        "Memory reserved, by use: workspace, resident, calls, open_calls, host or teacher_cache.",
        reserved, {{"use", use}});
    add("memory_limit_bytes", "Memory that may be reserved, by use.", limit, {{"use", use}});
  };
  set_memory("workspace", state_.options.workspace_bytes, state_.options.workspace_bytes);
  for (const auto& [use, budget] : state_.budgets()) {
    set_memory(use, budget->reserved_bytes(), budget->limit_bytes());
  }
  add("queued_calls", "Calls that wait for memory.", state_.calls.waiting());
  add("heads", "Versions of heads that are held.", state_.CountHeads());
  add("accumulators", "Accumulators that are held.", state_.CountAccumulators());

  for (const TeacherStore::Listing& listing : state_.teachers.List()) {
    const prometheus::Labels labels = {{"teacher", listing.teacher->name}};
    add("teacher_workers",
        "Workers that are connected, over all versions and tenants with that name.",
        listing.workers, labels);
    add("teacher_queued_tokens",
        "Tokens that wait for a worker, over all versions and tenants with that name.",
        listing.queued_tokens, labels);
  }
  const auto count = [&](const std::string& name, const std::string& help, int64_t value) {
    Counters(now, name, help).Add({}).Increment(static_cast<double>(value));
  };
  const TeacherStore::Counts counts = state_.teachers.counts();
  count("teacher_cache_hits_total",
        "Sequences that were cached or on their way. A prefetch and its call each count.",
        counts.hits);
  count("teacher_cache_misses_total", "Sequences that had to be queued.", counts.misses);
  count("teacher_tokens_total", "Tokens whose states have been delivered.", counts.tokens);
  std::vector<prometheus::MetricFamily> families = registry_.Collect();
  std::ranges::move(now.Collect(), std::back_inserter(families));
  return families;
}

}  // namespace lossd::server
