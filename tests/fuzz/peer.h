#ifndef LOSSD_TESTS_FUZZ_PEER_H_
#define LOSSD_TESTS_FUZZ_PEER_H_

#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/tests/fuzz/choices.h"
#include "lossd/tests/fuzz/mutate.h"

namespace lossd::fuzz {

// The client of one stream. It drives a handler by the rules of server/rpc/stream.h.
class Peer {
 public:
  virtual ~Peer() = default;

  virtual bool ended() const = 0;

  // Whether the server would in time give up on the client.
  virtual bool has_deadline() const = 0;

  // Changes, repeats, skips or swaps one of the messages still to be sent.
  virtual void Tamper(Choices& choices) = 0;

  // Sends the next message. False if there is none, or the handler does not read.
  virtual bool Send() = 0;

  // Closes the sending side, if the handler reads.
  virtual void Close() = 0;

  // Takes the responses that are ready.
  virtual void Receive() = 0;

  virtual void End(const absl::Status& status) = 0;
};

template <typename Handler>
class PeerOf final : public Peer {
 public:
  using Requests = std::deque<typename Handler::Request>;

  PeerOf(std::unique_ptr<Handler> handler, Requests requests)
      : unsent(std::move(requests)), handler_(std::move(handler)) {}

  bool ended() const override { return handler_ == nullptr; }

  bool has_deadline() const override {
    return handler_ && handler_->client_deadline() != absl::InfiniteFuture();
  }

  void Tamper(Choices& choices) override {
    if (unsent.empty()) return;
    const auto message = unsent.begin() + (choices.OneIn(2) ? choices.Below(unsent.size()) : 0);
    if (!choices.OneIn(4)) return Mutate(*message, choices);
    if (choices.OneIn(3)) return unsent.push_back(typename Handler::Request(*message));
    if (choices.OneIn(2)) return message->Swap(&unsent.back());
    unsent.erase(message);
  }

  bool Send() override {
    if (!Reads() || unsent.empty()) return false;
    begun_ = true;
    closed_ = kOneRequest;
    Check(handler_->OnMessage(std::move(unsent.front())));
    unsent.pop_front();
    return true;
  }

  void Close() override {
    if (!Reads()) return;
    closed_ = true;
    Check(kOneRequest ? absl::CancelledError() : handler_->OnInputEnd());
  }

  void Receive() override {
    if (kOneRequest && !begun_) return;
    if (handler_) Check(handler_->status());
    while (handler_) {
      const absl::StatusOr<typename Handler::Move> move = handler_->Poll();
      if (!move.ok()) return End(move.status());
      if (move->send && on_response) on_response(*move->send);
      if (move->done) End(absl::OkStatus());
      if (!move->send) return;
    }
  }

  void End(const absl::Status& status) override {
    if (handler_) std::exchange(handler_, nullptr)->OnEnd(status);
  }

  Requests unsent;
  std::function<void(const typename Handler::Response&)> on_response;

 private:
  static constexpr bool kOneRequest = std::is_same_v<Handler, server::ReadAccumulatorHandler> ||
                                      std::is_same_v<Handler, server::ReadTeacherHeadHandler> ||
                                      std::is_same_v<Handler, server::ReadTeacherStatesHandler>;

  bool Reads() const { return handler_ && !closed_ && (!begun_ || handler_->CanRead()); }

  void Check(const absl::Status& status) {
    if (!status.ok()) End(status);
  }

  std::unique_ptr<Handler> handler_;
  bool begun_ = false;
  bool closed_ = false;
};

}  // namespace lossd::fuzz

#endif  // LOSSD_TESTS_FUZZ_PEER_H_
