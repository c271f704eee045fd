#include "lossd/client/calls/exchange.h"

#include <stop_token>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/calls/pieces.h"
#include "lossd/client/stop.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {

// Writes a first message and then its share of the pieces, while it reads to the end.
class Exchange::Stream final
    : public grpc::ClientBidiReactor<v1::ComputeRequest, v1::ComputeResponse> {
 public:
  Stream(Exchange& exchange, bool is_lane, Connections& connections, const Deadline& deadline,
         std::shared_ptr<grpc::Channel> channel, std::vector<Piece> pieces)
      : exchange_(exchange),
        is_lane_(is_lane),
        stays_open_(!is_lane && exchange.call_.header.await_backward()),
        rpc_(connections, deadline, std::move(channel)),
        pieces_(std::move(pieces)) {}

  // The first message, to fill in before Start.
  v1::ComputeRequest& request() { return request_; }

  void Start() {
    rpc_.stub().async()->Compute(rpc_.context(), this);
    if (stays_open_) AddHold();
    StartWrite(&request_);
    StartRead(&response_);
    StartCall();
  }

  // Works before Start too.
  void Cancel() { rpc_.Cancel(); }

  void WriteBackward(const v1::Backward& backward) {
    *request_.mutable_backward() = backward;
    wrote_last_ = true;
    StartWriteLast(&request_, grpc::WriteOptions());
  }

 private:
  void OnWriteDone(bool ok) override {
    request_.Clear();
    if (!ok || wrote_last_) return;
    if (next_piece_ < pieces_.size()) {
      const Piece& piece = pieces_[next_piece_++];
      const absl::StatusOr<absl::Cord> data =
          exchange_.call_.inputs.at(piece.input).Read(piece.offset, piece.size, exchange_.lender_);
      if (!data.ok()) return exchange_.Fail(data.status());
      request_.mutable_piece()->set_input(piece.input);
      request_.mutable_piece()->set_offset(piece.offset);
      request_.mutable_piece()->set_data(*data);
      StartWrite(&request_);
    } else if (stays_open_) {
      absl::MutexLock lock(exchange_.mu_);
      exchange_.ready_for_backward_ = true;
    } else {
      StartWritesDone();
    }
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      exchange_.Receive(response_);
      StartRead(&response_);
    } else if (!is_lane_) {
      absl::MutexLock lock(exchange_.mu_);
      exchange_.server_closed_ = true;
    }
  }

  void OnDone(const grpc::Status& ending) override {
    const absl::Status status = rpc_.ToStatus(ending);
    // A lane that finds no call to join knows less about the reason than the call's own stream.
    if (!status.ok() && !(is_lane_ && absl::IsNotFound(status))) exchange_.Fail(status);
    absl::MutexLock lock(exchange_.mu_);
    --exchange_.running_streams_;
  }

  Exchange& exchange_;
  const bool is_lane_;
  const bool stays_open_;
  Rpc rpc_;
  const std::vector<Piece> pieces_;
  size_t next_piece_ = 0;
  bool wrote_last_ = false;
  v1::ComputeRequest request_;
  v1::ComputeResponse response_;
};

Exchange::Exchange(Connections& connections, const Call& call, const Deadline& deadline)
    : call_(call), held_(call.header.await_backward()) {
  const int count = connections.StreamsFor(TrafficBytes(call));
  std::vector<std::vector<Piece>> shares = DealPieces(call, count);
  const auto channels = connections.Take(count);
  for (int i = 0; i < count; ++i) {
    streams_.push_back(std::make_unique<Stream>(*this, /*is_lane=*/i > 0, connections, deadline,
                                                channels[i], std::move(shares[i])));
  }
  v1::ComputeHeader& header = *streams_[0]->request().mutable_header() = call.header;
  header.set_lanes(count - 1);
  header.set_joined_series(true);
  streams_[0]->Start();
}

Exchange::~Exchange() {
  if (held_) Fail(absl::CancelledError("the call was abandoned"));
  Finish().IgnoreError();
}

absl::StatusOr<Reply> Exchange::Forward() {
  for (const auto& [output, target] : call_.outputs) {
    if (target.bytes() == 0) ABSL_RETURN_IF_ERROR(target.Write(0, {}));
  }
  if (held_) {
    absl::MutexLock lock(mu_, absl::Condition(this, &Exchange::ForwardIsOver));
    if (status_.ok() && !server_closed_) return Reply{*summary_, series_};
  }
  ABSL_RETURN_IF_ERROR(Finish());
  if (call_.header.await_backward()) {
    return absl::InternalError("the server ended the call without waiting for its backward");
  }
  absl::MutexLock lock(mu_);
  return Reply{*std::move(summary_), std::move(series_)};
}

absl::Status Exchange::Backward(const v1::Backward& backward) {
  const std::stop_callback stopping(StopScope::Current(), [this] { streams_[0]->Cancel(); });
  streams_[0]->WriteBackward(backward);
  return Finish();
}

void Exchange::Receive(v1::ComputeResponse& response) {
  if (response.has_accepted()) return StartLanes(response.accepted());
  const v1::OutputPiece& piece = response.piece();
  if (response.has_piece()) {
    const auto target = call_.outputs.find(piece.output());
    const absl::Status written =
        target == call_.outputs.end()
            ? absl::InternalError("the server sent a gradient that was not asked for")
            : target->second.Write(piece.offset(), piece.data());
    if (!written.ok()) return Fail(written);
  }
  absl::MutexLock lock(mu_);
  received_bytes_[piece.output()] += static_cast<int64_t>(piece.data().size());
  if (response.has_series()) series_.push_back(std::move(*response.mutable_series()));
  if (!response.has_summary()) return;
  summary_ = std::move(*response.mutable_summary());
  for (v1::Series& series : *summary_->mutable_series()) series_.push_back(std::move(series));
  summary_->clear_series();
}

void Exchange::StartLanes(const v1::Accepted& accepted) {
  {
    absl::MutexLock lock(mu_);
    if (std::exchange(accepted_, true)) return;
    running_streams_ += static_cast<int>(streams_.size()) - 1;
  }
  for (size_t i = 1; i < streams_.size(); ++i) {
    streams_[i]->request().mutable_join()->set_call_id(accepted.call_id());
    streams_[i]->Start();
  }
}

void Exchange::Fail(absl::Status status) {
  {
    absl::MutexLock lock(mu_);
    if (!status_.ok()) return;
    status_ = accepted_ ? std::move(status) : WhileWaitingFor(call_.tokens(), std::move(status));
  }
  for (const auto& stream : streams_) stream->Cancel();
}

absl::Status Exchange::Finish() {
  if (std::exchange(held_, false)) streams_[0]->RemoveHold();
  absl::MutexLock lock(mu_, absl::Condition(this, &Exchange::AllEnded));
  ABSL_RETURN_IF_ERROR(status_);
  if (!summary_) return absl::InternalError("the server ended the call without a summary");
  for (const auto& [output, target] : call_.outputs) {
    if (HasArrived(output)) continue;
    return absl::InternalError(absl::StrFormat("the server sent %d of the %d bytes of %s",
                                               received_bytes_[output], target.bytes(),
                                               v1::Output_Name(output)));
  }
  return absl::OkStatus();
}

bool Exchange::HasArrived(v1::Output output) const {
  const auto target = call_.outputs.find(output);
  const auto received = received_bytes_.find(output);
  return (target == call_.outputs.end() ? 0 : target->second.bytes()) ==
         (received == received_bytes_.end() ? 0 : received->second);
}

bool Exchange::ForwardIsOver() const {
  if (!status_.ok() || server_closed_) return true;
  return ready_for_backward_ && summary_ && HasArrived(v1::OUTPUT_GRAD_INPUT);
}

}  // namespace lossd::client::internal
