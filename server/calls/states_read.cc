#include "lossd/server/calls/states_read.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {

absl::StatusOr<StatesRead> StatesRead::Open(State& state, const Tenant& tenant,
                                            std::vector<TeacherQuery> queries,
                                            std::function<void()> wake) {
  StatesRead read;
  int64_t bytes = kHostBytesPerCall;
  for (const TeacherQuery& query : queries) {
    bytes += kHostBytesPerQuery + read.wanted_.emplace_back(query.scored).host_bytes();
  }
  ABSL_ASSIGN_OR_RETURN(read.on_host_,
                        state.host.ReserveOrBusy(bytes, "on the host, the read", tenant.name));
  const auto promise = std::make_shared<std::promise<absl::StatusOr<absl::Duration>>>();
  read.answer_ = promise->get_future();
  const auto answered = [promise, wake = std::move(wake),
                         asked_at = absl::Now()](const absl::Status& status) {
    status.ok() ? promise->set_value(absl::Now() - asked_at) : promise->set_value(status);
    wake();
  };
  ABSL_ASSIGN_OR_RETURN(read.ticket_,
                        state.teachers.Await(tenant.name, std::move(queries), answered));
  return read;
}

std::optional<absl::StatusOr<absl::Duration>> StatesRead::answer() const {
  if (answer_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return answer_.get();
}

StatesRead::Piece StatesRead::Take(int64_t bytes) {
  Piece piece;
  while (bytes > 0 && !all_taken()) {
    const Sequence& sequence = *piece.sequences.emplace_back(ticket_.sequences[next_]);
    const int64_t row_bytes = sequence.query.teacher->row_bytes();
    while (true) {
      const auto [begin, end] = wanted_[next_].NextRun(offset_ / row_bytes, sequence.length());
      if (begin == end) break;
      if (bytes == 0) return piece;
      offset_ = std::max(offset_, begin * row_bytes);
      const std::string_view run =
          sequence.StatesOf(begin, end - begin).substr(offset_ - begin * row_bytes, bytes);
      piece.bytes.Append(absl::MakeCordFromExternal(run, [held = sequence.states] {}));
      bytes -= std::ssize(run);
      offset_ += std::ssize(run);
    }
    ticket_.sequences[next_++].reset();
    offset_ = 0;
  }
  return piece;
}

}  // namespace lossd::server
