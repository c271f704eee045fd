#include <functional>

#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

using absl::StatusCode;

class OpenCallTest : public ProxiedTest {
 protected:
  using ProxiedTest::ProxiedTest;

  // Takes a weighted call through Forward, `between` and a Backward with row scales, checks all its
  // results, and says whether the rows went up a second time.
  bool SendsRowsAgain(const std::function<void()>& between) {
    Case c(client_, kLarge);
    const std::vector<float> weights(c.hidden.begin(), c.hidden.begin() + c.rows);
    const std::vector<float> scales(c.hidden.end() - c.rows, c.hidden.end());
    c.request.row_weights = View(weights);
    auto call = client_.Forward(c.request);
    EXPECT_THAT(call, Succeeds());
    const Expected forward = CrossEntropyOf(c, weights);
    c.ExpectForward(call.value().result(), forward);

    between();
    const int64_t sent = proxy_.Bytes(Proxy::kUp);
    EXPECT_THAT(call->Backward(0.25, View(scales)), Succeeds());
    std::vector<float> products = weights;
    for (int64_t row = 0; row < c.rows; ++row) products[row] *= scales[row];
    c.ExpectHeadGradient(CrossEntropyOf(c, products), 0.25);
    EXPECT_LT(RelativeError(c.grad_input, forward.grad_input), kFloat32Bound);
    return proxy_.Bytes(Proxy::kUp) - sent >= c.live_rows() * c.width * 4;
  }
};

TEST_F(OpenCallTest, BackwardSendsOnlyTheScales) {
  EXPECT_FALSE(SendsRowsAgain([] {}));
}

TEST_F(OpenCallTest, BrokenCallIsSentAgain) {
  EXPECT_TRUE(SendsRowsAgain([&] { proxy_.CutNow(); }));
}

class NoRoomTest : public OpenCallTest {
 protected:
  NoRoomTest() : OpenCallTest({"--open_call_memory=1MiB"}) {}
};

TEST_F(NoRoomTest, RefusedCallIsSentAgain) {
  EXPECT_TRUE(SendsRowsAgain([] {}));
}

class ShortLeaseTest : public OpenCallTest {
 protected:
  ShortLeaseTest() : OpenCallTest({"--open_call_timeout=1s"}) {}
};

TEST_F(ShortLeaseTest, ExpiredCallIsSentAgain) {
  EXPECT_TRUE(SendsRowsAgain([&] { ExpectReservedToFall(client_, "open_calls"); }));
}

TEST_F(OpenCallTest, BackwardWhoseAnswerIsLostCountsOnce) {
  const Case c(client_);
  const Accumulator sum = client_.NewAccumulator();
  auto call = client_.Forward(c.Into(sum));
  ASSERT_THAT(call, Succeeds());
  EXPECT_EQ(sum.contributions(), 0);
  proxy_.CutAfter(Proxy::kDown, 1);
  ASSERT_THAT(call->Backward(3), Succeeds());
  EXPECT_EQ(proxy_.cuts(), 1);
  ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c), 3);
}

TEST_F(OpenCallTest, BackwardGoesToTheStepInWhichItIsMade) {
  const Case c(client_);
  const Accumulator sum = client_.NewAccumulator();
  auto early = client_.Forward(c.Into(sum));
  auto late = client_.Forward(c.Into(sum));
  for (const auto& [call, scale] : {std::pair(&early.value(), 2), std::pair(&late.value(), 5)}) {
    ASSERT_THAT(call->Backward(scale), Succeeds());
    ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
    c.ExpectHeadGradient(CrossEntropyOf(c), scale);
  }
}

TEST_F(OpenCallTest, ClosingFreesTheServerAndAddsNothing) {
  const Case c(client_, kLarge);
  const Accumulator sum = client_.NewAccumulator();
  auto call = client_.Forward(c.Into(sum));
  ASSERT_THAT(call, Succeeds());
  EXPECT_GT(ReservedBytes(client_, "open_calls"), 0);
  call->Close();
  ExpectReservedToFall(client_, "open_calls");
  EXPECT_THAT(call->Backward(), FailsWith(StatusCode::kFailedPrecondition, "closed"));
  ASSERT_THAT(client_.Compute(c.Into(sum)), Succeeds());
  ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c));
}

TEST_F(OpenCallTest, FrozenHeadKeepsNothingOpen) {
  Case c(client_);
  c.request.grad_weight.reset();
  c.request.grad_bias.reset();
  auto call = client_.Forward(c.request);
  ASSERT_THAT(call, Succeeds());
  c.ExpectForward(call->result(), CrossEntropyOf(c));
  EXPECT_EQ(ReservedBytes(client_, "open_calls"), 0);
  EXPECT_THAT(call->Backward(2), Succeeds());
}

TEST_F(OpenCallTest, MisuseIsRefused) {
  Case c(client_);
  auto call = client_.Forward(c.request);
  ASSERT_THAT(call, Succeeds());
  EXPECT_THAT(call->Backward(1, View(c.bias)), FailsWith(StatusCode::kInvalidArgument, "needs 37"));
  EXPECT_THAT(call->Backward(), Succeeds());
  EXPECT_THAT(call->Backward(), FailsWith(StatusCode::kFailedPrecondition, "has had its Backward"));

  c.request.objective.mutable_cross_entropy()->set_z_loss(-1);
  EXPECT_THAT(client_.Forward(c.request), FailsWith(StatusCode::kInvalidArgument, "z_loss"));
  c.request.upstream_scale = 2;
  EXPECT_THAT(client_.Forward(c.request),
              FailsWith(StatusCode::kInvalidArgument, "to the backward pass"));
}

}  // namespace
}  // namespace lossd::client
