#include "lossd/server/rpc/stream.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/worker_pool.h"

namespace lossd::server {
namespace {

// Also sends a status's payloads, as trailers.
grpc::Status ToGrpc(const absl::Status& status, grpc::CallbackServerContext& context) {
  status.ForEachPayload([&](std::string_view key, const absl::Cord& value) {
    context.AddTrailingMetadata(std::string(key), std::string(value));
  });
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status GaveUp(std::string_view verb, const Options& options, bool by_handler) {
  std::string message =
      absl::StrFormat("the server gave up waiting for the client to %s; its --idle_timeout is %v",
                      verb, options.idle_timeout);
  if (by_handler) {
    absl::StrAppendFormat(&message,
                          ", its --open_call_timeout for a backward message %v, and its "
                          "--teacher_timeout for a worker %v",
                          options.open_call_timeout, options.teacher_timeout);
  }
  return absl::DeadlineExceededError(message);
}

}  // namespace

// Every reaction is passed on to the stream's strand, so the state here needs no lock.
class OpenStreams::Stream final : public RawReactor, public std::enable_shared_from_this<Stream> {
 public:
  Stream(grpc::CallbackServerContext& context, OpenStreams& open, Rpc rpc)
      : context_(context),
        open_(open),
        rpc_(std::move(rpc)),
        strand_(std::make_shared<Strand>(open.state_.workers)) {}

  void Start(bool too_many) {
    Post([this, too_many] {
      handler_ = rpc_.make_handler([weak = weak_from_this()] {
        if (const auto self = weak.lock()) self->Post([] {});
      });
      if (too_many) return End(BusyError("the server has as many streams as --max_streams allows"));
      Read();
    });
  }

  void OnReadDone(bool ok) override {
    Post([this, ok] {
      reading_ = false;
      if (end_) return;
      read_at_ = absl::Now();
      input_ended_ = !ok || !rpc_.streams_requests;
      if (!ok) return Check(EndInput());
      const grpc::ByteBuffer request = std::exchange(request_, {});
      if (CanRead()) Read();  // gRPC receives the next while this one is copied.
      begun_ = true;
      Check(handler_->OnMessage(request));
    });
  }

  void OnWriteDone(bool ok) override {
    Post([this, ok] {
      writing_since_.reset();
      response_.Clear();
      held_for_response_.reset();
      if (!ok) End(absl::CancelledError());
    });
  }

  void OnCancel() override {
    Post([this] { End(absl::CancelledError()); });
  }

  void OnDone() override { open_.Remove(shared_from_this()); }

  void Tick() {
    Post([this] {
      if (finished_) return;
      if (handler_) Check(rpc_.still_allowed());
      const Options& options = open_.state_.options;
      const absl::Time now = absl::Now();
      if (writing_since_ && now > *writing_since_ + options.idle_timeout) {
        End(GaveUp("read", options, /*by_handler=*/false));
        return context_.TryCancel();  // The only way to end a write.
      }
      if (!handler_) return;
      const auto deadline = begun_ ? handler_->client_deadline() : std::nullopt;
      if (now > deadline.value_or(read_at_ + options.idle_timeout)) {
        End(GaveUp("send", options, deadline.has_value()));
      }
    });
  }

 private:
  template <typename Event>
  void Post(Event event) {
    strand_->Post([self = shared_from_this(), event = std::move(event)]() mutable {
      event();
      self->Advance();
    });
  }

  void Check(const absl::Status& status) {
    if (!status.ok()) End(status);
  }

  // Frees what the handler holds at once, though Finish may have to wait for a write.
  void End(const absl::Status& status) {
    if (end_) return;
    end_ = status;
    if (!status.ok()) next_ = {};
    if (handler_) std::exchange(handler_, nullptr)->OnEnd(status);
  }

  bool CanRead() const { return !reading_ && !input_ended_ && handler_->CanRead(); }

  void Read() {
    reading_ = true;
    StartRead(&request_);
  }

  absl::Status EndInput() {
    if (context_.IsCancelled()) return absl::CancelledError();
    if (rpc_.streams_requests) return handler_->OnInputEnd();
    return absl::InvalidArgumentError("the stream ended before its request");
  }

  void Write() {
    RawHandler::Move move = std::exchange(next_, {});
    response_.Swap(&*move.send);
    held_for_response_ = std::move(move.held);
    writing_since_ = absl::Now();
    StartWrite(&response_);
  }

  void Advance() {
    if (handler_) Check(handler_->status());
    if (handler_ && CanRead()) Read();
    if (handler_ && begun_ && !next_.send) Poll();
    if (next_.send && !writing_since_) {
      Write();
      if (handler_) Poll();  // The next is copied from the device while this one is on the wire.
    }
    if (end_ && !writing_since_ && !std::exchange(finished_, true)) Finish(ToGrpc(*end_, context_));
  }

  void Poll() {
    absl::StatusOr<RawHandler::Move> move = handler_->Poll();
    if (!move.ok()) return End(move.status());
    next_ = *std::move(move);
    if (next_.done) End(absl::OkStatus());
  }

  grpc::CallbackServerContext& context_;  // Not to be used after Finish.
  OpenStreams& open_;
  const Rpc rpc_;
  const std::shared_ptr<Strand> strand_;
  std::unique_ptr<RawHandler> handler_;  // Null once the RPC's end is decided.
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
  std::shared_ptr<const void> held_for_response_;
  RawHandler::Move next_;
  bool reading_ = false;
  bool begun_ = false;  // The handler has had a message.
  bool input_ended_ = false;
  absl::Time read_at_ = absl::Now();
  std::optional<absl::Time> writing_since_;
  std::optional<absl::Status> end_;
  bool finished_ = false;
};

RawReactor* OpenStreams::Start(grpc::CallbackServerContext& context, Rpc rpc) {
  const auto stream = std::make_shared<Stream>(context, *this, std::move(rpc));
  const absl::MutexLock lock(mu_);  // So that no tick comes before the start.
  streams_.insert(stream);
  stream->Start(/*too_many=*/std::ssize(streams_) > state_.options.max_streams);
  return stream.get();
}

void OpenStreams::Remove(const std::shared_ptr<Stream>& stream) {
  const absl::MutexLock lock(mu_);
  streams_.erase(stream);
}

void OpenStreams::Tick() {
  const absl::MutexLock lock(mu_);
  for (const auto& stream : streams_) stream->Tick();
}

int64_t OpenStreams::size() const {
  const absl::MutexLock lock(mu_);
  return std::ssize(streams_);
}

}  // namespace lossd::server
