// Calls, the scheduler and the stores together, from many threads and without gRPC. This is what
// ThreadSanitizer runs.

#include "lossd/server/calls/call.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/tests/server/fixture.h"

namespace lossd::server {
namespace {

class CallTest : public testing::Test {
 protected:
  CallTest() { UploadHead(tenant_, "head"); }

  CallSpec Spec(int64_t rows) { return CrossEntropySpec(tenant_, rows); }

  std::vector<float> Gradient(int64_t rows, double scale) {
    CallSpec spec = Spec(rows);
    spec.request.upstream_scale = scale;
    Caller caller(*state_, std::move(spec));
    caller.SendRows();
    return caller.Finish().value();
  }

  // Hands the scheduler a job whose rows are all there.
  void Start(int64_t rows, std::function<void()> started,
             std::function<void(kernels::LossResult)> reduced) {
    const Scheduler::JobPtr job =
        state_->turns
            .Prepare(kernels::NoisyRequest(backend_, kernels::CrossEntropy{}, kHead, rows, false),
                     false)
            .value();
    scheduler_.Start(
        job, {std::move(started), [](int64_t) {}, std::move(reduced), [](const absl::Status&) {}});
    scheduler_.SetRowsArrived(job, rows);
  }

  absl::StatusOr<std::vector<float>> ReadSum(int64_t expected, bool keep_open = false) {
    ABSL_ASSIGN_OR_RETURN(const AccumulatorStore::Reading reading,
                          tenant_.accumulators.BeginRead("sum", expected, keep_open,
                                                         [](auto&) { return absl::OkStatus(); }));
    const auto settled = std::make_shared<std::promise<absl::Status>>();
    scheduler_.Settle(reading.sum(), [=](absl::Status status) { settled->set_value(status); });
    CHECK_OK(settled->get_future().get());
    Download download(reading.sum()->weight(), kHead.dtype);
    download.SetAllReady();
    std::string bytes;
    while (download.has_piece()) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord piece, reading.Copy(download.Take(32), backend_));
      bytes += std::string(piece);
    }
    return Floats(bytes);
  }

  // Room for about three calls, and for the G of fewer.
  const std::unique_ptr<State> state_ =
      State::Create({.workspace_bytes = 64 << 10, .chunk_rows = 8, .call_bytes = 128 << 10},
                    kernels::OpenBackend({"cpu"}).value())
          .value();
  Tenant& tenant_ = state_->GetTenant("");
  kernels::Backend& backend_ = *state_->backend;
  Scheduler& scheduler_ = state_->scheduler;
};

TEST_F(CallTest, ContributionsCountOnceAmongRetriesCancellationsAndUploads) {
  constexpr int kThreads = 8;
  constexpr int kRounds = 10;
  const std::vector<float> alone = Gradient(60, 1);
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        for (int round = 0; round < kRounds; ++round) {
          CallSpec spec = Spec(60);
          spec.contribution = {"sum", absl::StrCat(thread / 2, "/", round)};  // Two send each.
          spec.await_backward = round % 2 == 1;
          {
            Caller cancelled_in_the_queue(*state_, Spec(60));
            CHECK_OK(cancelled_in_the_queue.status());
          }
          Caller(*state_, Spec(60)).SendRows();  // Cancelled while it runs.
          {
            Caller caller(*state_, spec);
            caller.SendRows();
            if (spec.await_backward) CHECK_OK(caller.call().Backward(1, std::nullopt));
            CHECK_OK(caller.status());
            if (round % 3 != 0) CHECK_OK(caller.Finish());  // Otherwise cancelled, but on record.
          }
          EXPECT_LE(kernels::RelativeError(Gradient(60, 1), alone), 1e-5);
          UploadHead(tenant_, absl::StrCat("of thread ", thread));
          EXPECT_EQ(tenant_.heads.Drop(absl::StrCat("of thread ", thread), std::nullopt), 1);
          state_->Expire(absl::Now());
        }
      });
    }
  }
  constexpr int kDistinct = kThreads / 2 * kRounds;
  EXPECT_LE(kernels::RelativeError(ReadSum(kDistinct).value(), Gradient(60, kDistinct)), 1e-5);
}

TEST_F(CallTest, AnOpenReadAmongContributionsHasTheExpectedOnesOrFails) {
  constexpr int kContributions = 20;
  std::vector<std::vector<float>> sums;
  for (int count = 0; count <= kContributions; ++count) sums.push_back(Gradient(20, count));
  std::atomic<int> recorded = 0;
  std::atomic<int> read = 0;
  const auto poll = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const int expected = recorded;
      if (const auto sum = ReadSum(expected, /*keep_open=*/true); sum.ok()) {
        EXPECT_LE(kernels::RelativeError(*sum, sums[expected]), 1e-5);
        if (expected == recorded) read = expected;
      } else {
        EXPECT_TRUE(absl::IsNotFound(sum.status()) || absl::IsFailedPrecondition(sum.status()));
        std::this_thread::yield();
      }
    }
  };
  const std::jthread readers[] = {std::jthread(poll), std::jthread(poll)};
  while (recorded < kContributions) {
    CallSpec spec = Spec(20);
    spec.contribution = {"sum", absl::StrCat(recorded.load())};
    Caller caller(*state_, spec);
    caller.SendRows();
    CHECK_OK(caller.Finish());
    ++recorded;
    while (read != recorded) std::this_thread::yield();
  }
}

TEST_F(CallTest, ACallThatWaitsForRowsOrWeightsHoldsUpNoOther) {
  CallSpec open = Spec(100);
  open.await_backward = true;
  Caller waiting_for_weights(*state_, open);
  waiting_for_weights.SendRows();
  Caller waiting_for_rows(*state_, Spec(100));
  const std::vector<float> expected = Gradient(100, 2);

  ASSERT_TRUE(waiting_for_weights.call().Backward(2, std::nullopt).ok());
  EXPECT_LE(kernels::RelativeError(waiting_for_weights.Finish().value(), expected), 1e-5);
}

TEST(OverflowTest, GradientsThatTheWorkspaceCannotHoldDrawOnTheOpenCallsMemory) {
  const auto run = [](bool overflows, int64_t open_call_bytes, int64_t& drawn) {
    const std::unique_ptr<State> state = State::Create({.workspace_bytes = 64 << 10,
                                                        .chunk_rows = 8,
                                                        .open_call_bytes = open_call_bytes,
                                                        .workspace_overflows = overflows},
                                                       kernels::OpenBackend({"cpu"}).value())
                                             .value();
    UploadHead(state->GetTenant(""), "head");
    CallSpec spec = CrossEntropySpec(state->GetTenant(""), 400);
    spec.await_backward = true;
    const int64_t own = spec.Bytes();
    Caller caller(*state, spec);
    caller.SendRows();
    caller.WaitForOutcome();
    drawn = state->open_calls.reserved_bytes() - own;
    CHECK_OK(caller.call().Backward(2, std::nullopt));
    return caller.Finish().value();
  };
  int64_t drawn = 0;
  const std::vector<float> expected = run(false, 1 << 20, drawn);
  EXPECT_EQ(drawn, 0);
  EXPECT_LE(kernels::RelativeError(run(true, 1 << 20, drawn), expected), 1e-5);
  EXPECT_GT(drawn, 0);
  // What finds no room there either is evicted and made again.
  const int64_t all = drawn;
  EXPECT_LE(kernels::RelativeError(run(true, 200 << 10, drawn), expected), 1e-5);
  EXPECT_LT(drawn, all);
}

TEST_F(CallTest, AShortJobPassesALongOne) {
  const auto order = std::make_shared<std::vector<int64_t>>();  // The scheduler's thread writes it.
  const auto both_done = std::make_shared<std::promise<void>>();
  const auto reduced = [=](const kernels::LossResult& result) {
    order->push_back(result.live_rows);
    if (order->size() == 2) both_done->set_value();
  };
  std::future<void> done = both_done->get_future();
  Start(400, [this, reduced] { Start(20, [] {}, reduced); }, reduced);
  done.wait();
  EXPECT_LT(order->front(), order->back());
}

TEST_F(CallTest, NewcomersDoNotStarveAJobThatHasBegun) {
  const auto done = std::make_shared<std::promise<void>>();
  const auto newcomers = std::make_shared<std::atomic<int>>(0);
  // Each newcomer brings the next as soon as it starts, up to 1000.
  const auto arrive = [this, newcomers](auto self) -> void {
    if (++*newcomers < 1000) Start(3, [self] { self(self); }, [](auto) {});
  };
  std::future<void> future = done->get_future();
  const auto seen = std::make_shared<int>();
  Start(
      60, [arrive] { arrive(arrive); },
      [=](auto) {
        *seen = newcomers->exchange(1000);
        done->set_value();
      });
  future.wait();
  EXPECT_LT(*seen, 100);
}

TEST(MemoryBudgetTest, GrantsInOrderAndRefusesPastItsQueue) {
  MemoryBudget budget("the limit", 10, /*max_waiting=*/2);
  std::string granted;
  const auto enqueue = [&](int64_t bytes, char name) {
    return budget.Enqueue(bytes, "it", [&granted, name] { granted += name; });
  };
  Reservation first = enqueue(8, 'a').value();
  Reservation second = enqueue(8, 'b').value();
  const Reservation third = enqueue(1, 'c').value();  // It would fit, but b came first.
  EXPECT_TRUE(enqueue(1, 'd').status().GetPayload(kRetryAfterMs).has_value());
  EXPECT_FALSE(enqueue(11, 'e').status().GetPayload(kRetryAfterMs).has_value());
  EXPECT_EQ(granted, "a");

  second.reset();
  EXPECT_EQ(granted, "ac");
  first.reset();
  EXPECT_EQ(budget.reserved_bytes(), 1);
}

}  // namespace
}  // namespace lossd::server
