#ifndef LOSSD_SERVER_STATE_METRICS_H_
#define LOSSD_SERVER_STATE_METRICS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lossd/server/base/outcome.h"
#include "lossd/server/state/state.h"
#include "prometheus/collectable.h"
#include "prometheus/counter.h"
#include "prometheus/family.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace lossd::server {

// The server's Prometheus metrics. The only label value that a client chooses is the name of a
// teacher, and it lasts no longer than the teacher. Thread-safe.
class Metrics : public prometheus::Collectable {
 public:
  explicit Metrics(State& state);

  // `loss` is the objective's field name in the protocol, a read's name, or "unknown".
  void CountCall(const std::string& loss, const absl::Status& status);
  void CountOutcome(const std::string& loss, const Outcome& outcome);
  void ObserveTeacherWait(absl::Duration time);
  void ObserveSend(absl::Duration time);
  void CountReceived(size_t bytes) { received_bytes_.Increment(static_cast<double>(bytes)); }
  void CountSent(size_t bytes) { sent_bytes_.Increment(static_cast<double>(bytes)); }

  void CountUnauthenticated() { unauthenticated_.Increment(); }
  void SetOpenStreams(int64_t streams) { open_streams_.Set(static_cast<double>(streams)); }

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  State& state_;
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Counter>& rows_;
  prometheus::Family<prometheus::Counter>& non_finite_;
  prometheus::Counter& flops_;
  prometheus::Counter& received_bytes_;
  prometheus::Counter& sent_bytes_;
  prometheus::Histogram& queue_seconds_;
  prometheus::Histogram& receive_seconds_;
  prometheus::Histogram& compute_seconds_;
  prometheus::Histogram& send_seconds_;
  prometheus::Histogram& teacher_wait_seconds_;
  prometheus::Counter& unauthenticated_;
  prometheus::Gauge& open_streams_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STATE_METRICS_H_
