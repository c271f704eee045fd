// An input is a script: it opens streams of every RPC, tampers with their messages, interleaves
// them, breaks them off, and lets leases run out. No stream may then hang, and no memory be lost.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "lossd/server/rpc/handlers/unary.h"
#include "lossd/tests/fuzz/peer.h"
#include "lossd/tests/fuzz/requests.h"
#include "lossd/tests/fuzz/subject.h"

namespace lossd::fuzz {
namespace {

class Script {
 public:
  Script(Subject& subject, Choices choices) : subject_(subject), choices_(choices) {}

  void Run() {
    Choices plain({});
    for (int head = 0; head < kHeads; ++head) {
      if (head == kHeads - 1) plain = choices_;  // For the kind of its norm.
      Finish(Open(server::NewPutHeadHandler, Upload(head, plain)));
    }
    SendAll(OpenWorker(1));
    while (!choices_.done()) {
      tenant_ = subject_.tenants[choices_.OneIn(32) ? 1 : 0];
      Peer* const peer = ChoosePeer();
      if (peer == nullptr) continue;
      while (choices_.OneIn(5)) peer->Tamper(choices_);
      Play(*peer);
    }
    subject_.CheckAllMemoryIsReserved();
    subject_.Eventually("every stream ends", [&] { return WindDown(); });
    subject_.CheckAllIsReturned();
  }

 private:
  template <typename Handler>
  PeerOf<Handler>& Open(std::unique_ptr<Handler> (*make)(server::HandlerContext),
                        std::deque<typename Handler::Request> requests) {
    const auto peer = std::make_shared<PeerOf<Handler>>(
        make({state_, *tenant_, subject_.metrics, [] {}}), std::move(requests));
    peers_.push_back(peer);
    return *peer;
  }

  Peer& OpenCall() {
    auto& call = Open(server::NewComputeHandler, Call(choices_));
    const int lanes = call.unsent.front().header().lanes();
    call.on_response = [this, &call, lanes](const v1::ComputeResponse& response) {
      for (int lane = 0; response.has_accepted() && lane < lanes; ++lane) {
        std::deque<v1::ComputeRequest> requests(1);
        requests[0].mutable_join()->set_call_id(response.accepted().call_id());
        if (!call.unsent.empty()) {
          requests.push_back(call.unsent.front());
          call.unsent.pop_front();
        }
        Peer& peer = Open(server::NewComputeHandler, std::move(requests));
        if (!choices_.OneIn(3)) Finish(peer);
      }
    };
    return call;
  }

  // It never ends by itself, as a worker's stream does not.
  Peer& OpenHold() {
    v1::HoldRequest request;
    *request.add_heads() = HeadNamed(choices_.Below(kHeads));
    return *workers_.emplace_back(&Open(server::NewHoldHandler, {request}));
  }

  Peer& OpenPut(int teacher) {
    std::deque<v1::TeachRequest> requests = {Registration(teacher, choices_)};
    requests.front().mutable_spec()->set_stored(true);
    const v1::TeacherTokens tokens = Tokens(4, choices_);
    for (const v1::TeacherSequence& sequence : tokens.sequences()) {
      std::ranges::move(Answer(teacher, sequence, choices_), std::back_inserter(requests));
    }
    requests.emplace_back().mutable_commit();
    return Open(server::NewTeachHandler, std::move(requests));
  }

  Peer& OpenRead() {
    const int choice = choices_.Below(5);
    if (choice == 4) return OpenHold();
    if (choice == 2) return Open(server::NewReadTeacherHeadHandler, {HeadRead(choices_)});
    if (choice == 3) return Open(server::NewReadTeacherStatesHandler, {StatesRead(choices_)});
    return Open(server::NewReadAccumulatorHandler, {Read(choices_)});
  }

  Peer& OpenWorker(int teacher) {
    if (choices_.OneIn(4)) return OpenPut(teacher);
    auto& worker = Open(server::NewTeachHandler, {Registration(teacher, choices_)});
    const auto pull = [this, &worker] {
      worker.unsent.emplace_back().mutable_pull()->set_max_tokens(choices_.Of({100, 1, 4}));
    };
    const auto answer = [this, &worker, teacher](const auto& sequences) {
      for (const v1::TeacherSequence& sequence : sequences) {
        std::ranges::move(Answer(teacher, sequence, choices_), std::back_inserter(worker.unsent));
      }
    };
    if (choices_.OneIn(4)) answer(Tokens(4, choices_).sequences());
    for (int pulls = choices_.Of({1, 1, 2, 0, 17}); pulls > 0; --pulls) pull();
    worker.on_response = [=](const v1::TeachResponse& response) {
      answer(response.work().sequences());
      if (response.has_work()) pull();
    };
    workers_.push_back(&worker);
    return worker;
  }

  // A new stream or an old one; null after a step that needs none.
  Peer* ChoosePeer() {
    const int choice = choices_.Below(16);
    if (choice < 5) return &OpenCall();
    if (choice == 5) return &Open(server::NewDistributionHandler, DistributionCall(choices_));
    if (choice == 6) return &OpenWorker(choices_.Of({1, 1, 0, 2, 3}));
    if (choice == 7) return &OpenRead();
    if (choice == 8) {
      return &Open(server::NewPutHeadHandler, Upload(choices_.Below(kHeads), choices_));
    }
    if (choice < 11) {
      choices_.OneIn(4) ? Disturb() : AskOnce();
      return nullptr;
    }
    std::vector<Peer*> open;
    for (const auto& peer : peers_) {
      if (!peer->ended()) open.push_back(peer.get());
    }
    return open.empty() ? nullptr : open[choices_.Below(open.size())];
  }

  void Play(Peer& peer) {
    switch (choices_.Below(12)) {
      case 11:
        return peer.End(absl::CancelledError());
      case 10:
        peer.Close();
        return peer.Receive();
      case 9:  // Races with the server's threads.
        SendAll(peer);
        return peer.End(absl::CancelledError());
      case 8:
      case 7:
        for (int count = 1 + choices_.Below(4); count > 0 && peer.Send(); --count) {
          state_.workers.WaitUntilIdle();
        }
        return;
      case 6:
        SendAll(peer);
        return subject_.Settle();
      default:
        Finish(peer);
        subject_.Settle();
        peer.Receive();
    }
  }

  void SendAll(Peer& peer) {
    peer.Send();
    state_.workers.WaitUntilIdle();
    peer.Receive();
    while (peer.Send()) {
    }
  }

  void Finish(Peer& peer) {
    SendAll(peer);
    for (Peer* worker : workers_) {
      worker->Receive();
      while (worker->Send()) worker->Receive();
    }
    state_.workers.WaitUntilIdle();
    do {
      peer.Receive();
    } while (peer.Send());
    if (std::ranges::count(workers_, &peer) == 0) peer.Close();
    peer.Receive();
  }

  template <typename Response, typename Request>
  void Ask(Request request) {
    while (choices_.OneIn(4)) Mutate(request, choices_);
    Response response;
    server::Answer(state_, *tenant_, request, response).IgnoreError();
  }

  template <typename Request>
  Request Named() {
    Request request;
    request.set_name(std::to_string(choices_.Below(kHeads)));
    return request;
  }

  void AskOnce() {
    switch (choices_.Below(10)) {
      case 0:
        return Ask<v1::GetServerInfoResponse>(v1::GetServerInfoRequest());
      case 1:
        return Ask<v1::ListHeadsResponse>(Named<v1::ListHeadsRequest>());
      case 2:
        return Ask<v1::ListTeachersResponse>(Named<v1::ListTeachersRequest>());
      case 3:
      case 4:
        return Ask<v1::DropHeadResponse>(Named<v1::DropHeadRequest>());
      case 5:
        return Ask<v1::DropTeacherResponse>(Named<v1::DropTeacherRequest>());
      case 6:
        return Ask<v1::DropAccumulatorResponse>(Named<v1::DropAccumulatorRequest>());
      case 7: {
        v1::ClaimHeadRequest request;
        *request.mutable_ref() = HeadNamed(choices_.Below(kHeads));
        return Ask<v1::ClaimHeadResponse>(request);
      }
      default: {
        v1::PrefetchRequest request;
        *request.mutable_tokens() = Tokens(choices_.Of({4, 7, 40}), choices_);
        return Ask<v1::PrefetchResponse>(request);
      }
    }
  }

  void Disturb() {
    const int choice = choices_.Below(8);
    if (choice < 3) subject_.backend.RefuseAllocation(1 + choices_.Below(5));
    if (choice == 3) state_.Expire(absl::Now() + absl::Minutes(5));
    if (choice == 4) state_.Expire(absl::InfiniteFuture());
    if (choice == 5) state_.draining = true;
    if (choice == 6) subject_.metrics.Collect();
    if (choice == 7) subject_.CheckAllMemoryIsReserved();
  }

  // The clients close their streams, and time passes. True once all have ended.
  bool WindDown() {
    for (Peer* worker : workers_) worker->End(absl::CancelledError());
    state_.Expire(absl::InfiniteFuture());
    for (const auto& peer : std::vector(peers_)) {  // Lanes may be added meanwhile.
      peer->Close();
      peer->Receive();
      if (peer->has_deadline()) peer->End(absl::DeadlineExceededError("the client stalled"));
    }
    return std::ranges::all_of(peers_, &Peer::ended);
  }

  Subject& subject_;
  server::State& state_ = *subject_.state;
  server::Tenant* tenant_ = subject_.tenants[0];
  Choices choices_;
  std::vector<std::shared_ptr<Peer>> peers_;
  std::vector<Peer*> workers_;
};

}  // namespace
}  // namespace lossd::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  absl::InitializeLog();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static auto* const subject = new lossd::fuzz::Subject;
  lossd::fuzz::Script(*subject, lossd::fuzz::Choices({data, size})).Run();
  return 0;
}
