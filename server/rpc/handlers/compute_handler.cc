// One stream of a Compute call: its own, or a lane.

#include <deque>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/calls/call.h"
#include "lossd/server/rpc/handlers/call_report.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_compute.h"

namespace lossd::server {
namespace {

using Responses = std::deque<v1::ComputeResponse>;

void EncodeSeries(const std::map<std::string, kernels::Values>& all, bool per_sequence,
                  Responses& out) {
  for (const auto& [name, values] : all) {
    const std::string_view bytes = std::visit(
        [](const auto& vector) {
          return std::string_view(reinterpret_cast<const char*>(vector.data()),
                                  std::span(vector).size_bytes());
        },
        values);
    for (size_t at = 0; at == 0 || at < bytes.size(); at += kPieceBytes) {
      v1::Series& series = *out.emplace_back().mutable_series();
      series.set_name(name);
      series.set_per_sequence(per_sequence);
      series.set_dtype(std::holds_alternative<std::vector<float>>(values) ? v1::D_TYPE_FLOAT32
                                                                          : v1::D_TYPE_INT64);
      series.set_data(bytes.substr(at, kPieceBytes));
    }
  }
}

void EncodeOutcome(const Outcome& outcome, bool may_join, Responses& out) {
  Responses series;
  EncodeSeries(outcome.result.per_row, /*per_sequence=*/false, series);
  EncodeSeries(outcome.result.per_sequence, /*per_sequence=*/true, series);
  int64_t bytes = 0;
  for (const v1::ComputeResponse& each : series) bytes += std::ssize(each.series().data());
  v1::ComputeResponse last;
  EncodeSummary(outcome, *last.mutable_summary());
  for (v1::ComputeResponse& each : series) {
    if (may_join && bytes <= kPieceBytes) {
      *last.mutable_summary()->add_series() = std::move(*each.mutable_series());
    } else {
      out.push_back(std::move(each));
    }
  }
  out.push_back(std::move(last));
}

v1::Output EncodeGradient(Gradient gradient) {
  if (gradient == Gradient::kInput) return v1::OUTPUT_GRAD_INPUT;
  return gradient == Gradient::kWeight ? v1::OUTPUT_GRAD_WEIGHT : v1::OUTPUT_GRAD_BIAS;
}

class ComputeStream final : public ComputeHandler {
 public:
  explicit ComputeStream(HandlerContext context) : context_(std::move(context)) {}

  bool CanRead() const override { return call_ && call_->progress().admitted; }

  absl::Status OnMessage(Request request) override {
    if (!call_) return Attach(request);
    if (request.has_piece()) {
      const v1::InputPiece& piece = request.piece();
      ABSL_ASSIGN_OR_RETURN(const std::string name, DecodeInputName(piece.input()));
      context_.metrics.CountReceived(piece.data().size());
      return call_->Receive(name, piece.offset(), piece.data());
    }
    if (request.has_backward() && !is_lane_) return Backward(request.backward());
    return absl::InvalidArgumentError(
        "after its first message a stream takes only pieces and, unless it is a lane, a backward");
  }

  absl::Status OnInputEnd() override {
    if (call_) return call_->EndInput(is_lane_);
    return absl::InvalidArgumentError("the stream ended before its header");
  }

  absl::StatusOr<Move> Poll() override {
    if (!call_) return Move{};
    const Call::Progress progress = call_->progress();
    ABSL_RETURN_IF_ERROR(progress.status);
    if (!is_lane_) QueueNews(progress);
    if (!queued_.empty()) {
      Move move = {std::move(queued_.front())};
      queued_.pop_front();
      return move;
    }
    if (progress.finished) return Move{.done = true};
    const std::optional<Call::Piece> piece = progress.admitted ? call_->TakePiece() : std::nullopt;
    if (!piece) return Move{};

    Response response;
    v1::OutputPiece& encoded = *response.mutable_piece();
    ABSL_ASSIGN_OR_RETURN(const absl::Cord data, piece->bytes.Read(*context_.state.backend));
    encoded.set_output(EncodeGradient(piece->gradient));
    encoded.set_offset(piece->bytes.wire_offset);
    encoded.set_data(data);
    context_.metrics.CountSent(data.size());
    return Move{std::move(response)};
  }

  absl::Status status() const override {
    return call_ ? call_->progress().status : absl::OkStatus();
  }

  std::optional<absl::Time> client_deadline() const override {
    return call_ ? std::optional(call_->client_deadline()) : std::nullopt;
  }

  void OnEnd(const absl::Status& status) override {
    if (call_ && !status.ok()) {
      call_->Fail(absl::IsCancelled(status)
                      ? absl::AbortedError("one of the call's streams broke off")
                      : status);
    }
    if (is_lane_) return;
    context_.metrics.CountCall(loss_, status);
    if (status.ok()) context_.metrics.ObserveSend(absl::Now() - sending_since_);
    LogCall("call " + (call_ ? call_->id() : "(not admitted)"), loss_, context_.tenant, status);
  }

 private:
  absl::Status Attach(const Request& request) {
    if (request.has_join()) {
      is_lane_ = true;
      ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Call> call,
                            context_.tenant.calls.Find(request.join().call_id()));
      ABSL_RETURN_IF_ERROR(call->Join(context_.wake));
      call_ = std::move(call);
      return absl::OkStatus();
    }
    if (!request.has_header()) {
      return absl::InvalidArgumentError("a stream's first message must be a header or a join");
    }
    joins_series_ = request.header().joined_series();
    loss_ = LossName(request.header().objective());
    ABSL_ASSIGN_OR_RETURN(CallSpec spec,
                          DecodeHeader(request.header(), context_.state, context_.tenant));
    ABSL_ASSIGN_OR_RETURN(
        call_, Call::Open(context_.state, context_.tenant, std::move(spec), context_.wake));
    return absl::OkStatus();
  }

  absl::Status Backward(const v1::Backward& backward) {
    sending_since_ = absl::Now();
    std::optional<std::vector<float>> row_scales;
    if (backward.has_row_scales()) {
      ABSL_ASSIGN_OR_RETURN(row_scales, DecodeArray<float>("row_scales", backward.row_scales()));
    }
    return call_->Backward(backward.has_scale() ? backward.scale() : 1, std::move(row_scales));
  }

  void QueueNews(const Call::Progress& progress) {
    if (progress.admitted && !std::exchange(told_admitted_, true)) {
      queued_.emplace_back().mutable_accepted()->set_call_id(call_->id());
    }
    if (progress.outcome && !std::exchange(told_outcome_, true)) {
      sending_since_ = absl::Now();
      context_.metrics.CountOutcome(loss_, *progress.outcome);
      EncodeOutcome(*progress.outcome, joins_series_, queued_);
    }
  }

  HandlerContext context_;
  std::shared_ptr<Call> call_;
  std::string loss_ = "unknown";
  bool is_lane_ = false;
  bool joins_series_ = false;
  bool told_admitted_ = false;
  bool told_outcome_ = false;
  absl::Time sending_since_;
  Responses queued_;
};

}  // namespace

std::unique_ptr<ComputeHandler> NewComputeHandler(HandlerContext context) {
  return std::make_unique<ComputeStream>(std::move(context));
}

}  // namespace lossd::server
