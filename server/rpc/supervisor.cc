#include "lossd/server/rpc/supervisor.h"

#include <csignal>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"

namespace lossd::server {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr int kTicksPerReload = 10;

// Workers stay for as long as calls may need them, but do not keep the server up.
bool IsIdle(State& state, const RpcServer& server) {
  return server.open_streams() == state.teachers.CountSessions() && state.CountAccumulators() == 0;
}

}  // namespace

absl::Status Supervise(State& state, RpcServer& server, absl::Duration grace_period,
                       const std::function<int(absl::Duration)>& next_signal) {
  absl::Time stop_at = absl::InfiniteFuture();
  bool was_idle = false;
  for (int64_t ticks = 1; absl::Now() < stop_at; ++ticks) {
    if (const int signal = next_signal(kTick); signal > 0) {
      if (signal == SIGINT || state.draining.exchange(true)) break;
      LOG(INFO) << "draining, for at most " << grace_period;
      server.StopServing();
      stop_at = absl::Now() + grace_period;
    }
    if (const absl::Status health = state.backend->health(); !health.ok()) {
      server.StopServing();
      return health;
    }
    if (ticks % kTicksPerReload == 0) {
      const absl::Status reloaded = state.access.Reload();
      LOG_IF(ERROR, !reloaded.ok()) << reloaded.message() << "; the earlier tenants stay in force";
    }
    server.Tick();
    state.Expire(absl::Now());
    // One tick more lets the last answers out, such as that to dropping the last accumulator.
    const bool idle = state.draining && IsIdle(state, server);
    if (std::exchange(was_idle, idle) && idle) break;
  }
  return absl::OkStatus();
}

}  // namespace lossd::server
