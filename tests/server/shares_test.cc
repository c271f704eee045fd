// The order in which tenants get the device, memory and a teacher, and whose states are evicted.

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <future>
#include <map>

#include "lossd/kernels/api/protocol.h"
#include "lossd/server/teachers/teacher_session.h"
#include "lossd/tests/server/fallible_backend.h"
#include "lossd/tests/server/fixture.h"

namespace lossd::server {
namespace {

bool IsBusy(const absl::Status& status) { return status.GetPayload(kRetryAfterMs).has_value(); }

// The device ends a step only when the test says so, and the scheduler is then left to come to
// rest.
class TurnsTest : public testing::Test {
 protected:
  static constexpr int64_t kChunkRows = 256;

  TurnsTest() { backend_.HoldSteps(true); }

  ~TurnsTest() override {
    while (EndStep()) {
    }
    backend_.HoldSteps(false);
  }

  // Each chunk that ends adds the tenant's name to `order_`.
  void Start(const std::string& tenant, int64_t rows,
             const kernels::Objective& loss = kernels::CrossEntropy{}) {
    kernels::Request request = kernels::NoisyRequest(backend_, loss, kHead, rows, false);
    request.batch.inputs["labels"] = std::vector<int64_t>(rows, 0);
    if (!std::holds_alternative<kernels::CrossEntropy>(loss)) {
      request.batch.inputs["sequence_offsets"] = std::vector<int64_t>{0, rows / 2, rows};
    }
    const Scheduler::JobPtr job = state_->turns.Prepare(std::move(request), false, tenant).value();
    const auto ended = [this, tenant, rows](int64_t ready) {
      order_ += tenant;
      if (ready == rows) ++finished_[tenant];
    };
    state_->scheduler.Start(job, {[] {}, ended, [](auto) {}, [](auto) { ADD_FAILURE(); }});
    state_->scheduler.SetRowsArrived(job, rows);
    Rest();
  }

  bool EndStep() {
    const bool ended = backend_.EndStep();
    Rest();
    return ended;
  }

  // The tenant "b" has one call at a time.
  void CallInTurn(int calls, int64_t rows,
                  const kernels::Objective& loss = kernels::CrossEntropy{}) {
    for (int call = 0; call < calls; ++call) {
      Start("b", rows, loss);
      while (finished_["b"] == call) ASSERT_TRUE(EndStep());
    }
  }

  void StartGreedy() {
    for (int client = 0; client < 32; ++client) Start("a", 2 * kChunkRows);
  }

  std::string order_;

 private:
  // The scheduler lets go of a job that it is told to cancel once it has done all that came before.
  void Rest() {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> future = done->get_future();
    state_->scheduler.Cancel({new Job, [done](const Job* job) {
                                delete job;
                                done->set_value();
                              }});
    future.wait();
  }

  std::map<std::string, int> finished_;
  FallibleBackend& backend_ = *new FallibleBackend;
  const std::unique_ptr<State> state_ =
      State::Create({.workspace_bytes = 4 << 20, .chunk_rows = kChunkRows},
                    std::unique_ptr<kernels::Backend>(&backend_))
          .value();
};

TEST_F(TurnsTest, OneCallAtATimeGetsEveryOtherTurnBesideManyCalls) {
  StartGreedy();
  CallInTurn(5, kChunkRows);
  EXPECT_EQ(order_, "aababababab");
}

TEST_F(TurnsTest, SoDoesALongCall) {
  StartGreedy();
  CallInTurn(1, 5 * kChunkRows);
  EXPECT_EQ(order_, "aababababab");
}

TEST_F(TurnsTest, ALossOnSequencesDoesNotWaitAgainForItsLastStep) {
  StartGreedy();
  CallInTurn(4, kChunkRows, kernels::SimPo{});
  EXPECT_LE(std::ranges::count(order_, 'a'), 2 + 4) << order_;
}

TEST_F(TurnsTest, SmallTurnsAreWorthMoreOfThem) {
  StartGreedy();
  for (int client = 0; client < 32; ++client) Start("b", kChunkRows / 4);
  for (int step = 0; step < 17; ++step) EndStep();
  EXPECT_EQ(order_, "aabbbbabbbbabbbba");
}

class AdmissionTest : public testing::Test {
 protected:
  absl::Status Enqueue(const std::string& tenant, int64_t bytes) {
    auto place = budget_.Enqueue(bytes, "it", [this, tenant] { granted_ += tenant; }, tenant);
    if (!place.ok()) return place.status();
    held_[tenant].push_back(*std::move(place));
    return absl::OkStatus();
  }

  void EndOldest(const std::string& tenant) {
    const Reservation oldest = std::move(held_[tenant].front());
    held_[tenant].pop_front();
  }

  MemoryBudget budget_{"the limit", 4, /*max_waiting=*/6};
  std::string granted_;
  std::map<std::string, std::deque<Reservation>> held_;
};

TEST_F(AdmissionTest, ANewcomerPassesAFullQueueAndGetsHalfOfTheMemory) {
  for (int call = 0; call < 4 + 6; ++call) ASSERT_EQ(Enqueue("a", 1), absl::OkStatus());
  EXPECT_TRUE(IsBusy(Enqueue("a", 1)));
  for (int call = 0; call < 3; ++call) ASSERT_EQ(Enqueue("b", 1), absl::OkStatus());
  EXPECT_TRUE(IsBusy(Enqueue("b", 1)));
  for (int call = 0; call < 4; ++call) EndOldest("a");
  EXPECT_EQ(granted_, "aaaabbaa");
}

TEST_F(AdmissionTest, ACallLargerThanAShareStillRuns) {
  ASSERT_EQ(Enqueue("a", 1), absl::OkStatus());
  ASSERT_EQ(Enqueue("b", 4), absl::OkStatus());
  ASSERT_EQ(Enqueue("a", 1), absl::OkStatus());
  EndOldest("a");
  EXPECT_EQ(granted_, "ab");
  EndOldest("b");
  EXPECT_EQ(granted_, "aba");
}

TEST_F(AdmissionTest, WhatIsNotQueuedForIsSharedToo) {
  const Reservation first = budget_.Reserve(2, "it", "a").value();
  const Reservation other = budget_.Reserve(1, "it", "b").value();
  EXPECT_TRUE(IsBusy(budget_.ReserveOrBusy(1, "it", "a").status()));
  EXPECT_TRUE(budget_.Reserve(1, "it", "b").ok());
}

// One teacher that all share. Sequence i is the token i, repeated, and the cache holds eight.
class TeacherSharesTest : public testing::Test {
 protected:
  static constexpr int kLength = 10;

  TeacherSharesTest() {
    Tenant& owner = state_->GetTenant("owner");
    UploadHead(owner, "head");
    const Teacher teacher = {
        .name = "t", .input_vocab = 1000, .head = owner.heads.Find({"head", "v"}).value()};
    worker_ = TeacherSession::Open(store_, teacher, [] {}).value();
  }

  std::vector<TeacherQuery> Queries(int first, int count) {
    std::vector<TeacherQuery> queries;
    for (int i = first; i < first + count; ++i) {
      queries.push_back({store_.Find("", "t", {}).value(), Tokens(kLength, i)});
    }
    return queries;
  }

  absl::StatusOr<TeacherStore::Ticket> Await(const std::string& tenant, int first, int count) {
    return store_.Await(tenant, Queries(first, count), [](const absl::Status&) {});
  }

  // Runs all that is queued, and returns it in its order.
  std::vector<int> Work() {
    std::vector<int> run;
    if (store_.List().front().queued_tokens == 0) return run;
    CHECK_OK(worker_->Pull(1000));
    const std::vector<TeacherQuery> work =
        worker_->TakeWork().value_or(std::vector<TeacherQuery>());
    for (const auto& [teacher, tokens, scored] : work) {
      CHECK_OK(worker_->Begin(tokens));
      CHECK_OK(worker_->Append(absl::Cord(std::string(kLength * kHead.hidden * 4, 0))));
      run.push_back(tokens.front());
    }
    return run;
  }

  // A whole call. Returns how many of its sequences were not cached.
  size_t Misses(const std::string& tenant, int first, int count) {
    const TeacherStore::Ticket ticket = Await(tenant, first, count).value();
    return Work().size();
  }

  const std::unique_ptr<State> state_ =
      State::Create({.workspace_bytes = 64 << 10, .teacher_cache_bytes = 7200},
                    kernels::OpenBackend({"cpu"}).value())
          .value();
  TeacherStore& store_ = state_->teachers;
  std::unique_ptr<TeacherSession> worker_;
};

TEST_F(TeacherSharesTest, TenantsTakeTurnsAndEachOnesCallsGoBeforeItsPrefetches) {
  store_.Prefetch("a", Queries(0, 2));
  const auto many = Await("a", 10, 3);
  store_.Prefetch("b", Queries(100, 1));
  const auto one = Await("b", 110, 1);
  EXPECT_EQ(Work(), (std::vector{10, 110, 11, 100, 12, 0, 1}));
}

TEST_F(TeacherSharesTest, ASequenceDeepInAnothersQueueIsMovedUp) {
  const auto many = Await("a", 0, 6);
  const auto one = Await("b", 5, 1);
  EXPECT_EQ(Work(), (std::vector{0, 5, 1, 2, 3, 4}));
}

TEST_F(TeacherSharesTest, AFloodEvictsOnlyWhatIsPastAnothersShare) {
  EXPECT_EQ(Misses("b", 0, 3), 3);
  for (int first = 100; first < 200; first += 2) Misses("a", first, 2);
  store_.Prefetch("a", Queries(200, 50));
  Work();
  EXPECT_EQ(Misses("b", 0, 3), 0);
  EXPECT_EQ(Misses("b", 3, 1), 1);
  EXPECT_EQ(Misses("b", 0, 4), 0);
}

TEST_F(TeacherSharesTest, WhatAFloodAskedForFirstIsKeptForAnotherWhoUsesIt) {
  Misses("a", 0, 6);
  EXPECT_EQ(Misses("b", 0, 2), 0);
  for (int first = 100; first < 200; first += 2) Misses("a", first, 2);
  EXPECT_EQ(Misses("b", 0, 2), 0);
}

TEST_F(TeacherSharesTest, ManyCallsKeepToAShareButOneLargerCallRuns) {
  const auto small = Await("b", 0, 1);
  {
    const auto first = Await("a", 100, 4);
    EXPECT_TRUE(IsBusy(Await("a", 104, 1).status()));
    Work();
  }
  Misses("c", 200, 2);
  EXPECT_EQ(Misses("a", 300, 7), 7);
}

}  // namespace
}  // namespace lossd::server
