// The stream of a ComputeDistribution call.

#include <deque>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/server/calls/distribution_call.h"
#include "lossd/server/rpc/handlers/call_report.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_distribution.h"

namespace lossd::server {
namespace {

using operators::RowLoss;

template <typename T, typename Field>
void EncodeSeries(std::string_view name, std::span<const RowLoss> rows, Field RowLoss::* field,
                  v1::Series& series) {
  std::vector<T> values;
  for (const RowLoss& row : rows) values.push_back(row.*field);
  series.set_name(name);
  series.set_dtype(std::is_integral_v<T> ? v1::D_TYPE_INT64 : v1::D_TYPE_FLOAT32);
  series.set_data(values.data(), values.size() * sizeof(T));
}

class DistributionStream final : public DistributionHandler {
 public:
  explicit DistributionStream(HandlerContext context) : context_(std::move(context)) {}

  bool CanRead() const override { return call_ && call_->wants_input(); }

  absl::Status OnMessage(Request request) override {
    active_at_ = absl::Now();
    if (call_ ? !request.has_block() : !request.has_header()) {
      return absl::InvalidArgumentError("a stream takes one header, and then only blocks");
    }
    if (call_) {
      const v1::DistributionBlock& block = request.block();
      context_.metrics.CountReceived(block.student().size() + block.teacher().size());
      return call_->Receive(absl::Cord(block.student()), absl::Cord(block.teacher()));
    }
    const v1::DistributionHeader& header = request.header();
    loss_ = LossName(header.objective());
    context_.metrics.CountReceived(header.labels().size() + header.class_weights().size());
    ABSL_ASSIGN_OR_RETURN(DistributionSpec spec, DecodeHeader(header));
    ABSL_ASSIGN_OR_RETURN(call_, DistributionCall::Open(context_.state, context_.tenant,
                                                        std::move(spec), context_.wake));
    return absl::OkStatus();
  }

  absl::Status OnInputEnd() override {
    if (call_) return call_->EndInput();
    return absl::InvalidArgumentError("the stream ended before its header");
  }

  absl::StatusOr<Move> Poll() override {
    if (!call_) return Move{};
    if (summary_at_) return Move{.done = true};
    if (!call_->admitted()) {
      ABSL_RETURN_IF_ERROR(call_->Admit());
      return call_->admitted() ? ReadOn({}) : Move{};
    }
    const bool scores = series_.empty() && call_->can_score();
    if (scores) ABSL_RETURN_IF_ERROR(Score());
    ABSL_ASSIGN_OR_RETURN(Move move, NextResult());
    if (move.send) active_at_ = absl::Now();
    return scores ? ReadOn(std::move(move)) : move;
  }

  std::optional<absl::Time> client_deadline() const override {
    if (call_ && !call_->admitted()) return absl::InfiniteFuture();
    return active_at_ + context_.state.options.idle_timeout;
  }

  void OnEnd(const absl::Status& status) override {
    context_.metrics.CountCall(loss_, status);
    if (status.ok()) context_.metrics.ObserveSend(absl::Now() - *summary_at_);
    LogCall("call", loss_, context_.tenant, status);
  }

 private:
  // For a move that has made room for input. The stream looks at CanRead before it polls.
  Move ReadOn(Move move) {
    active_at_ = absl::Now();
    context_.wake();
    return move;
  }

  absl::Status Score() {
    ABSL_ASSIGN_OR_RETURN(const std::vector<RowLoss> rows, call_->Score());
    const auto add = [&]() -> v1::Series& { return *series_.emplace_back().mutable_series(); };
    EncodeSeries<float>("loss", rows, &RowLoss::loss, add());
    if (call_->spec().is_cross_entropy()) {
      EncodeSeries<float>("z_loss", rows, &RowLoss::z_loss, add());
      EncodeSeries<int64_t>("prediction", rows, &RowLoss::prediction, add());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Move> NextResult() {
    Response response;
    if (Download& large = call_->grad().has_piece() ? call_->grad() : call_->terms();
        large.has_piece()) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord data,
                            large.Take(call_->spec().piece_bytes).Read(*context_.state.backend));
      context_.metrics.CountSent(data.size());
      &large == &call_->grad() ? response.set_grad(data) : response.set_elements(data);
    } else if (!series_.empty()) {
      response = std::move(series_.front());
      series_.pop_front();
    } else if (const Outcome* outcome = call_->outcome()) {
      summary_at_ = absl::Now();
      context_.metrics.CountOutcome(loss_, *outcome);
      EncodeSummary(*outcome, *response.mutable_summary());
    } else {
      return Move{};
    }
    return Move{std::move(response)};
  }

  HandlerContext context_;
  std::unique_ptr<DistributionCall> call_;
  std::string loss_ = "unknown";
  absl::Time active_at_ = absl::Now();
  std::optional<absl::Time> summary_at_;
  std::deque<Response> series_;
};

}  // namespace

std::unique_ptr<DistributionHandler> NewDistributionHandler(HandlerContext context) {
  return std::make_unique<DistributionStream>(std::move(context));
}

}  // namespace lossd::server
