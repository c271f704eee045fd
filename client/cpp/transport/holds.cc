#include "lossd/client/transport/holds.h"

#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

// A server that is slower to answer gets the request all the same.
constexpr absl::Duration kPatience = absl::Seconds(2);

}  // namespace

class Holds::Stream final : public grpc::ClientReadReactor<v1::HoldResponse> {
 public:
  Stream(Connections& connections, v1::HoldRequest request)
      : rpc_(connections, Deadline{}), request_(std::move(request)) {
    rpc_.stub().async()->Hold(rpc_.context(), &request_, this);
    StartRead(&response_);
    StartCall();
  }

  ~Stream() override {
    rpc_.Cancel();
    const absl::MutexLock lock(mu_, absl::Condition(&ended_));
  }

  void AwaitAnswer(absl::Time until) {
    const absl::MutexLock lock(mu_);
    mu_.AwaitWithDeadline(absl::Condition(&answered_), until);
  }

  bool ended() {
    const absl::MutexLock lock(mu_);
    return ended_;
  }

 private:
  void OnReadDone(bool /*ok*/) override {
    const absl::MutexLock lock(mu_);
    answered_ = true;
  }

  void OnDone(const grpc::Status& /*status*/) override {
    const absl::MutexLock lock(mu_);
    ended_ = true;
  }

  Rpc rpc_;
  const v1::HoldRequest request_;
  v1::HoldResponse response_;
  absl::Mutex mu_;
  bool answered_ ABSL_GUARDED_BY(mu_) = false;
  bool ended_ ABSL_GUARDED_BY(mu_) = false;
};

Holds::Holds(Connections& connections) : connections_(connections) {}
Holds::~Holds() = default;

void Holds::AddHead(const v1::HeadRef& ref) {
  const absl::MutexLock lock(mu_);
  changed_ |= heads_.emplace(ref.name(), ref.version()).second;
}

void Holds::RemoveHead(std::string_view name, std::optional<std::string_view> version) {
  const absl::MutexLock lock(mu_);
  // That is no news: the head is gone, and the next change takes it off the stream.
  std::erase_if(heads_, [&](const auto& head) {
    return head.first == name && version.value_or(head.second) == head.second;
  });
}

std::shared_ptr<const void> Holds::Add(v1::HoldRequest things) {
  auto held = std::make_shared<const v1::HoldRequest>(std::move(things));
  const absl::MutexLock lock(mu_);
  others_.push_back(held);
  changed_ = true;
  return held;
}

void Holds::Renew(const Deadline& deadline) {
  const absl::MutexLock lock(mu_);
  changed_ |= std::erase_if(others_, [](const auto& each) { return each.expired(); }) > 0;
  if (deadline.stopped() || !(changed_ || (stream_ != nullptr && stream_->ended()))) return;
  changed_ = false;
  v1::HoldRequest request;
  for (const auto& [name, version] : heads_) {
    v1::HeadRef& ref = *request.add_heads();
    ref.set_name(name);
    ref.set_version(version);
  }
  for (const auto& each : others_) {
    if (const auto things = each.lock()) request.MergeFrom(*things);
  }
  if (request.ByteSizeLong() == 0) return stream_.reset();
  auto next = std::make_unique<Stream>(connections_, std::move(request));
  next->AwaitAnswer(deadline.Within(kPatience).time);
  stream_ = std::move(next);
}

void Holds::Close() {
  const absl::MutexLock lock(mu_);
  stream_.reset();
}

}  // namespace lossd::client::internal
