// Runs a Handler under the rules of gRPC's callback API: one read and one write at a time, nothing
// that blocks in a reaction, and Finish once, with no write pending. Every reaction is passed on to
// the stream's strand, so the state here needs no lock.

#ifndef LOSSD_SERVER_RPC_STREAM_H_
#define LOSSD_SERVER_RPC_STREAM_H_

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "grpcpp/grpcpp.h"
#include "lossd/server/base/worker_pool.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/messages/message_bytes.h"

namespace lossd::server {

// Also sends a status's payloads, as trailers.
inline grpc::Status ToGrpc(const absl::Status& status, grpc::CallbackServerContext& context) {
  status.ForEachPayload([&](std::string_view key, const absl::Cord& value) {
    context.AddTrailingMetadata(std::string(key), std::string(value));
  });
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// Owns the streams until gRPC is done with them. Thread-safe.
class OpenStreams {
 public:
  class Member {
   public:
    virtual ~Member() = default;
    // Ends the stream if its client has stalled.
    virtual void Tick() = 0;
  };

  // Returns the number of streams.
  int64_t Add(std::shared_ptr<Member> stream) {
    const absl::MutexLock lock(mu_);
    streams_.insert(std::move(stream));
    return std::ssize(streams_);
  }

  void Remove(const std::shared_ptr<Member>& stream) {
    const absl::MutexLock lock(mu_);
    streams_.erase(stream);
  }

  void Tick() {
    const absl::MutexLock lock(mu_);
    for (const auto& stream : streams_) stream->Tick();
  }

  int64_t size() const {
    const absl::MutexLock lock(mu_);
    return std::ssize(streams_);
  }

 private:
  mutable absl::Mutex mu_;
  std::set<std::shared_ptr<Member>> streams_ ABSL_GUARDED_BY(mu_);
};

// Reactor is the gRPC base class that suits the RPC's shape.
template <typename Reactor, typename Handler>
class Stream final : public Reactor,
                     public OpenStreams::Member,
                     public std::enable_shared_from_this<Stream<Reactor, Handler>> {
  using Bytes = grpc::ByteBuffer;
  static constexpr bool kReads = !std::is_same_v<Reactor, grpc::ServerWriteReactor<Bytes>>;
  static constexpr bool kWrites = !std::is_same_v<Reactor, grpc::ServerReadReactor<Bytes>>;

 public:
  // An RPC that does not stream its requests passes the `request`, and one that does not stream its
  // responses the place for the `response`.
  Stream(grpc::CallbackServerContext& context, State& state, OpenStreams& open,
         const Bytes* request, Bytes* response)
      : context_(context),
        state_(state),
        open_(open),
        strand_(std::make_shared<Strand>(state.workers)),
        only_response_(response) {
    if (request != nullptr) request_ = *request;
  }

  // make_handler(wake) returns the handler, or the reason to refuse the RPC. still_allowed() is
  // asked at each tick, so that a token that is withdrawn ends its streams.
  template <typename MakeHandler>
  Reactor* Start(MakeHandler make_handler, std::function<absl::Status()> still_allowed) {
    still_allowed_ = std::move(still_allowed);
    const bool too_many = open_.Add(this->shared_from_this()) > state_.options.max_streams;
    Post([this, too_many, make_handler] {
      const auto wake = [weak = this->weak_from_this()] {
        if (const auto self = weak.lock()) self->Post([] {});
      };
      absl::StatusOr<std::unique_ptr<Handler>> handler = make_handler(wake);
      if (!handler.ok()) return Check(handler.status());
      handler_ = *std::move(handler);
      if (too_many) {
        return Check(BusyError("the server has as many streams as --max_streams allows"));
      }
      if constexpr (kReads) {
        Read();
      } else {
        Check(Deliver(std::exchange(request_, {})));
      }
    });
    return this;
  }

  // These two override gRPC's reactions where the Reactor has them.
  void OnReadDone(bool ok) {  // NOLINT(modernize-use-override)
    Post([this, ok] {
      reading_ = false;
      if (end_) return;
      read_at_ = absl::Now();
      if (!ok) {
        input_ended_ = true;
        return Check(context_.IsCancelled() ? absl::CancelledError() : handler_->OnInputEnd());
      }
      const Bytes request = std::exchange(request_, {});
      if (handler_->CanRead()) Read();  // gRPC receives the next while this one is copied.
      Check(Deliver(request));
    });
  }

  void OnWriteDone(bool ok) {  // NOLINT(modernize-use-override)
    Post([this, ok] {
      writing_since_.reset();
      response_.Clear();
      held_for_response_.reset();
      if (!ok) Check(absl::CancelledError());
    });
  }

  void OnCancel() override {
    Post([this] { Check(absl::CancelledError()); });
  }

  void OnDone() override { open_.Remove(this->shared_from_this()); }

  void Tick() override {
    Post([this] {
      if (finished_) return;
      if (handler_) Check(still_allowed_());
      const absl::Time now = absl::Now();
      const absl::Duration patience = state_.options.idle_timeout;
      const bool not_reading = writing_since_ && now > *writing_since_ + patience;
      if (not_reading ||
          (handler_ && now > handler_->client_deadline().value_or(read_at_ + patience))) {
        Check(absl::DeadlineExceededError(absl::StrFormat(
            "the server gave up waiting for the client to %s", not_reading ? "read" : "send")));
      }
      if (not_reading) context_.TryCancel();  // The only way to end a write.
    });
  }

 private:
  template <typename Event>
  void Post(Event event) {
    strand_->Post([self = this->shared_from_this(), event = std::move(event)]() mutable {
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

  void Read() {
    if constexpr (kReads) {
      reading_ = true;
      this->StartRead(&request_);
    }
  }

  absl::Status Deliver(const Bytes& bytes) {
    typename Handler::Request request;
    ABSL_RETURN_IF_ERROR(Parse(bytes, request));
    return handler_->OnMessage(std::move(request));
  }

  void Write() {
    const typename Handler::Move move = std::exchange(next_, {});
    if constexpr (kWrites) {
      response_ = Serialize(*move.send);
      held_for_response_ = move.held;
      writing_since_ = absl::Now();
      this->StartWrite(&response_);
    } else {
      *only_response_ = Serialize(*move.send);
    }
  }

  void Advance() {
    if (handler_) Check(handler_->status());
    if (handler_ && kReads && !reading_ && !input_ended_ && handler_->CanRead()) Read();
    if (handler_ && !next_.send) Poll();
    if (next_.send && !writing_since_) {
      Write();
      if (handler_) Poll();  // The next is copied from the device while this one is on the wire.
    }
    if (end_ && !writing_since_ && !std::exchange(finished_, true)) {
      this->Finish(ToGrpc(*end_, context_));
    }
  }

  void Poll() {
    absl::StatusOr<typename Handler::Move> move = handler_->Poll();
    if (!move.ok()) return End(move.status());
    next_ = *std::move(move);
    if (next_.done) End(absl::OkStatus());
  }

  grpc::CallbackServerContext& context_;  // Not to be used after Finish.
  State& state_;
  OpenStreams& open_;
  const std::shared_ptr<Strand> strand_;
  Bytes* const only_response_;
  std::function<absl::Status()> still_allowed_;
  std::unique_ptr<Handler> handler_;  // Null once the RPC's end is decided.
  Bytes request_;
  Bytes response_;
  std::shared_ptr<const void> held_for_response_;
  typename Handler::Move next_;
  bool reading_ = false;
  bool input_ended_ = false;
  absl::Time read_at_ = absl::Now();
  std::optional<absl::Time> writing_since_;
  std::optional<absl::Status> end_;
  bool finished_ = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STREAM_H_
