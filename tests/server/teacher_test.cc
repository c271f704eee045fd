// Teachers, their workers and the calls that name them, from many threads and without gRPC.

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/server/calls/states_read.h"
#include "lossd/server/teachers/teacher_session.h"
#include "lossd/tests/server/fixture.h"

namespace lossd::server {
namespace {

constexpr int kLength = 10;
constexpr int kSequences = 12;

// Sequence i is the token i, repeated.
std::string StatesOf(int sequence) {
  return kernels::NoiseBytes(kLength * kHead.hidden, kHead.dtype, 100 + sequence);
}

bool IsBusy(const absl::Status& status) { return status.GetPayload(kRetryAfterMs).has_value(); }

class TeacherTest : public testing::Test {
 protected:
  TeacherTest() { UploadHead(tenant_, "head"); }

  std::unique_ptr<TeacherSession> Register(const News& news) {
    const Teacher teacher = {.name = "teacher",
                             .input_vocab = kSequences,
                             .head = tenant_.heads.Find({"head", "v"}).value()};
    return TeacherSession::Open(state_->teachers, teacher, news.wake()).value();
  }

  // One session. After that many sequences it breaks off in the middle of the next.
  absl::Status Work(const std::stop_token& stop, int sequences) {
    const News news;
    const std::stop_callback wake_at_stop(stop, news.wake());
    const std::unique_ptr<TeacherSession> session = Register(news);
    while (true) {
      ABSL_RETURN_IF_ERROR(session->Pull(2 * kLength));
      std::optional<std::vector<TeacherQuery>> work;
      while (!(work = session->TakeWork())) {
        if (stop.stop_requested()) return absl::OkStatus();
        ABSL_RETURN_IF_ERROR(session->status());
        news.Wait();
      }
      for (const auto& [teacher, tokens, scored] : *work) {
        const absl::Cord states(StatesOf(tokens.front()));
        ABSL_RETURN_IF_ERROR(session->Begin(tokens));
        ABSL_RETURN_IF_ERROR(session->Append(states.Subcord(0, 100)));
        if (sequences-- == 0) return absl::OkStatus();
        ABSL_RETURN_IF_ERROR(session->Append(states.Subcord(100, states.size())));
      }
    }
  }

  std::jthread StartWorker(int sequences_per_session) {
    return std::jthread([=, this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const absl::Status status = Work(stop, sequences_per_session);
        EXPECT_TRUE(status.ok() || absl::IsNotFound(status)) << status;
      }
    });
  }

  CallSpec Distillation() {
    CallSpec spec = CrossEntropySpec(tenant_, 2 * kLength);
    spec.request.objective = kernels::Kl{};
    return spec;
  }

  // Of the sequences `first` and the next.
  absl::StatusOr<CallSpec> ByName(int first) {
    ABSL_ASSIGN_OR_RETURN(const TeacherPtr teacher, state_->teachers.Find("", "teacher", {}));
    CallSpec spec = Distillation();
    spec.queries = {{teacher, Tokens(kLength, first)}, {teacher, Tokens(kLength, first + 1)}};
    spec.teacher_rows = std::make_shared<const TeacherRows>(
        TeacherRows::Create(spec.queries, {}, 2 * kLength, *teacher).value());
    spec.PlaceTeacherRows(nullptr);
    return spec;
  }

  // The same call, with the teacher's states sent by the client.
  std::vector<float> Expected(int first) {
    CallSpec spec = Distillation();
    spec.request.teacher_head = spec.request.head;
    spec.request.teacher_hidden = spec.request.hidden;
    Caller caller(*state_, spec);
    caller.Send("teacher_hidden", StatesOf(first) + StatesOf(first + 1));
    caller.SendRows();
    return caller.Finish().value();
  }

  // The states of the sequences `first` and the next, in pieces that straddle them.
  absl::StatusOr<absl::Cord> Read(int first) {
    ABSL_ASSIGN_OR_RETURN(const CallSpec spec, ByName(first));
    const News news;
    ABSL_ASSIGN_OR_RETURN(StatesRead read,
                          StatesRead::Open(*state_, tenant_, spec.queries, news.wake()));
    while (!read.answer()) news.Wait();
    ABSL_RETURN_IF_ERROR(read.answer()->status());
    absl::Cord bytes;
    while (!read.all_taken()) bytes.Append(read.Take(100).bytes);
    return bytes;
  }

  // Calls by name among prefetches, reads and cancellations.
  void Train(int seed, int rounds, const std::function<bool(const absl::Status&)>& may_fail) {
    std::mt19937 random(seed);
    const auto any = [&] { return static_cast<int>(random() % (kSequences - 1)); };
    int answered = 0;
    while (answered < rounds) {
      if (const auto spec = ByName(any()); spec.ok()) state_->teachers.Prefetch("", spec->queries);
      if (const auto spec = ByName(any()); spec.ok()) const Caller cancelled(*state_, *spec);
      const int first = any();
      const absl::StatusOr<absl::Cord> states = Read(first);
      const auto result = [&]() -> absl::StatusOr<std::vector<float>> {
        ABSL_ASSIGN_OR_RETURN(const CallSpec spec, ByName(first));
        Caller caller(*state_, spec);
        caller.SendRows();
        return caller.Finish();
      }();
      // By now they may have been evicted, or dropped.
      EXPECT_TRUE(states.ok() ? *states == StatesOf(first) + StatesOf(first + 1)
                              : may_fail(states.status()))
          << states.status();
      if (result.ok()) {
        EXPECT_LE(kernels::RelativeError(*result, Expected(first)), 1e-5);
        ++answered;
      } else if (may_fail(result.status())) {
        std::this_thread::yield();
      } else {
        ADD_FAILURE() << result.status();
        break;
      }
    }
  }

  // The scheduler's thread may be the last to let go of a call.
  void ExpectAllReturned() {
    state_->teachers.Drop("", "teacher");
    tenant_.heads.Drop("head", {});
    const absl::Time deadline = absl::Now() + absl::Seconds(30);
    for (const auto& [use, budget] : state_->budgets()) {
      while (budget->reserved_bytes() != 0 && absl::Now() < deadline) std::this_thread::yield();
      EXPECT_EQ(budget->reserved_bytes(), 0) << use;
    }
    EXPECT_EQ(state_->teachers.CountSessions(), 0);
  }

  // Room for about three calls, and for half of the sequences.
  const std::unique_ptr<State> state_ = State::Create({.workspace_bytes = 64 << 10,
                                                       .chunk_rows = 8,
                                                       .call_bytes = 128 << 10,
                                                       .teacher_cache_bytes = 5500},
                                                      kernels::OpenBackend({"cpu"}).value())
                                            .value();
  Tenant& tenant_ = state_->GetTenant("");
};

TEST_F(TeacherTest, CallsGetTheirOwnStatesAmongEvictionsAndWorkersThatBreakOff) {
  Register(News());
  {
    const std::jthread workers[] = {StartWorker(3), StartWorker(5), StartWorker(1000)};
    std::vector<std::jthread> trainers;
    for (int seed = 0; seed < 6; ++seed) {
      trainers.emplace_back([this, seed] {
        Train(seed, 25, [](const absl::Status& status) {
          return IsBusy(status) || absl::StrContains(status.message(), "broke off");
        });
      });
    }
  }
  EXPECT_GT(state_->teachers.counts().tokens, kSequences * kLength);  // So some were evicted.
  ExpectAllReturned();
}

TEST_F(TeacherTest, DroppingATeacherUnderItsCallsAndWorkersGivesNoWrongAnswer) {
  {
    const std::jthread workers[] = {StartWorker(1000), StartWorker(1000)};
    std::vector<std::jthread> trainers;
    for (int seed = 0; seed < 4; ++seed) {
      trainers.emplace_back([this, seed] {
        for (int round = 0; round < 10; ++round) {
          Train(10 * seed + round, 2,
                [](const auto& status) { return IsBusy(status) || absl::IsNotFound(status); });
          state_->teachers.Drop("", "teacher");
          state_->Expire(absl::Now());
        }
      });
    }
  }
  ExpectAllReturned();
}

TEST_F(TeacherTest, ASequenceThatBringsDownEveryWorkerIsGivenUp) {
  Register(News());
  {
    Caller caller(*state_, ByName(0).value());
    const std::jthread worker = StartWorker(0);
    caller.SendRows();
    EXPECT_TRUE(absl::StrContains(caller.status().message(), "4 workers")) << caller.status();
  }
  ExpectAllReturned();
}

}  // namespace
}  // namespace lossd::server
