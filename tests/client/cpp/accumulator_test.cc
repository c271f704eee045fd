#include <future>

#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

using absl::StatusCode;

class AccumulatorTest : public ProxiedTest {
 protected:
  const Accumulator sum_ = client_.NewAccumulator();
};

TEST_F(AccumulatorTest, EachStepSumsItsOwnCallsAndLeavesNothingBehind) {
  Case first(client_);
  const Case second(client_, {.seed = 2});
  const int64_t resident = ReservedBytes(client_, "resident");
  for (const double scale : {0.5, -3.0}) {
    Request scaled = first.Into(sum_);
    scaled.upstream_scale = scale;
    ASSERT_THAT(client_.Compute(scaled), Succeeds());
    second.ExpectForward(client_.Compute(second.Into(sum_)), CrossEntropyOf(second));
    EXPECT_EQ(sum_.contributions(), 2);
    ASSERT_THAT(sum_.Read(first.Sums()), Succeeds());
    Expected expected = CrossEntropyOf(second);
    expected.Accumulate(CrossEntropyOf(first), scale);
    first.ExpectHeadGradient(expected);
    EXPECT_EQ(sum_.contributions(), 0);
  }
  EXPECT_THAT(sum_.Read(first.Sums()), FailsWith(StatusCode::kFailedPrecondition, "nothing"));
  ExpectReservedToFall(client_, "resident", resident);
}

TEST_F(AccumulatorTest, ReadWaitsForSubmittedCalls) {
  const Case c(client_, kLarge);
  Request request = c.Into(sum_);
  request.grad_input.reset();
  auto first = client_.Submit(request);
  auto second = client_.Submit(request);
  ASSERT_THAT(sum_.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c), 2);
  EXPECT_THAT(first.get(), Succeeds());
  EXPECT_THAT(second.get(), Succeeds());
}

TEST_F(AccumulatorTest, DiscardedAndRefusedCallsAreNotInTheSum) {
  const Case c(client_);
  ASSERT_THAT(client_.Compute(c.Into(sum_)), Succeeds());
  ASSERT_THAT(sum_.Discard(), Succeeds());
  Request refused = c.Into(sum_);
  refused.objective.mutable_cross_entropy()->set_label_smoothing(2);
  EXPECT_THAT(client_.Compute(refused), FailsWith(StatusCode::kInvalidArgument, "label_smoothing"));
  ASSERT_THAT(client_.Compute(c.Into(sum_)), Succeeds());

  ReadOptions transposed = c.Sums();
  transposed.grad_weight->shape = {c.width, c.vocab};
  EXPECT_THAT(sum_.Read(transposed), FailsWith(StatusCode::kInvalidArgument, "[53, 24]"));
  ASSERT_THAT(sum_.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c));
}

TEST_F(AccumulatorTest, ClientsShareANamedSumAndAMissingRankLosesTheStep) {
  const Client other = Connect(server_.address());
  const Case mine(client_);
  const Case theirs(other, {.seed = 2});
  const Accumulator my_sum = client_.NewAccumulator("run");
  const Accumulator their_sum = other.NewAccumulator("run");
  ReadOptions both = mine.Sums();
  both.expected = 2;

  ASSERT_THAT(client_.Compute(mine.Into(my_sum)), Succeeds());
  EXPECT_THAT(my_sum.Read(both), FailsWith(StatusCode::kDataLoss, "lost"));
  ASSERT_THAT(their_sum.NextStep(), Succeeds());

  ASSERT_THAT(client_.Compute(mine.Into(my_sum)), Succeeds());
  ASSERT_THAT(other.Compute(theirs.Into(their_sum)), Succeeds());
  ASSERT_THAT(my_sum.Read(both), Succeeds());
  Expected expected = CrossEntropyOf(mine);
  expected.Accumulate(CrossEntropyOf(theirs));
  mine.ExpectHeadGradient(expected);
}

TEST_F(AccumulatorTest, CallsCutAtAnyPointCountOnce) {
  const Case c(client_, kLarge);
  const Expected expected = CrossEntropyOf(c);
  const int64_t bytes = c.live_rows() * c.width * 4;
  int calls = 0;
  // The last cut swallows the end of grad_input, so the server has had all the rows by then.
  for (const Proxy::Direction direction : {Proxy::kUp, Proxy::kDown}) {
    for (const int64_t after : {int64_t{1}, bytes / 3, bytes}) {
      proxy_.CutAfter(direction, after);
      c.ExpectForward(client_.Compute(c.Into(sum_)), expected);
      ASSERT_EQ(proxy_.cuts(), ++calls);
    }
  }
  ASSERT_THAT(sum_.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(expected, calls);
}

TEST_F(AccumulatorTest, LargeUploadAndReadSurviveACut) {
  proxy_.CutAfter(Proxy::kUp, 9 << 20);
  const Case c(client_, kLargeHead);
  ASSERT_THAT(client_.Compute(c.Into(sum_)), Succeeds());
  proxy_.CutAfter(Proxy::kDown, 9 << 20);
  ASSERT_THAT(sum_.Read(c.Sums()), Succeeds());
  EXPECT_EQ(proxy_.cuts(), 2);
  c.ExpectHeadGradient(CrossEntropyOf(c));
}

TEST(AccumulatorRestartTest, RestartCostsNoStep) {
  Server server;
  const Client client = Connect(server.address());
  const Accumulator sum = client.NewAccumulator();
  Case c(client, kLarge);
  const Expected expected = CrossEntropyOf(c);
  const std::vector<float> hidden = c.hidden;
  for (const bool calls_after_restart : {false, true}) {
    std::ranges::copy(hidden, c.hidden.begin());
    ASSERT_THAT(client.Compute(c.Into(sum)), Succeeds());
    server.Restart();
    if (calls_after_restart) ASSERT_THAT(client.Compute(c.Into(sum)), Succeeds());
    std::ranges::fill(c.hidden, NAN);
    std::ranges::fill(c.weight, NAN);
    ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
    c.ExpectHeadGradient(expected, calls_after_restart ? 2 : 1);
  }
}

TEST(AccumulatorRestartTest, AStepThatWasNotKeptIsLostLoudly) {
  Server server;
  const Client client = Connect(server.address(), {.replay_bytes = 0});
  const Accumulator sum = client.NewAccumulator();
  const Case c(client);
  ASSERT_THAT(client.Compute(c.Into(sum)), Succeeds());
  server.Restart();
  EXPECT_THAT(sum.Read(c.Sums()), FailsWith(StatusCode::kDataLoss, "cannot be sent again"));
  ASSERT_THAT(client.Compute(c.Into(sum)), Succeeds());
  ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c));
}

}  // namespace
}  // namespace lossd::client
