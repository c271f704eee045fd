#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <future>
#include <optional>

#include "lossd/client/transport/retry.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

using absl::StatusCode;

class FailureTest : public testing::Test {
 protected:
  Server server_;
  const Client client_ = Connect(server_.address());
};

TEST_F(FailureTest, BothHeadsGoUpAgainAfterARestart) {
  Case c(client_, kLarge);
  const Case teacher(client_, {.rows = c.rows, .vocab = c.vocab}, "teacher");
  c.request.objective.mutable_kl();
  c.request.teacher_hidden = teacher.request.hidden;
  c.request.teacher_head = teacher.request.head;
  server_.Kill();
  auto first = client_.Submit(c.request);
  auto second = client_.Submit(teacher.request);
  server_.Restart();
  c.ExpectAll(first.get(), KlOf(c, teacher));
  teacher.ExpectAll(second.get(), CrossEntropyOf(teacher));
  EXPECT_EQ(client_.ListHeads().value().size(), 2);
}

TEST_F(FailureTest, HeadGoesUpAgainBesideAnotherVersion) {
  const Case c(client_);
  const Case other(client_, {.vocab = 7});
  EXPECT_EQ(client_.DropHead("student", c.request.head->spec().ref().version()).value(), 1);
  c.ExpectAll(client_.Compute(c.request), CrossEntropyOf(c));
}

TEST_F(FailureTest, ChangedWeightIsNotUploadedUnderItsOldVersion) {
  Case c(client_);
  EXPECT_EQ(client_.DropHead("student").value(), 1);
  c.weight.back() += 1;
  EXPECT_THAT(client_.Compute(c.request),
              FailsWith(StatusCode::kFailedPrecondition, "changed since it was put"));
  EXPECT_TRUE(client_.ListHeads().value().empty());
}

TEST_F(FailureTest, VersionsFollowContentsAndOptionsAndEndWithRelease) {
  Case c(client_, kLargeHead);
  const TensorView weight = {c.weight.data(), DType::kFloat32, {c.vocab, c.width}};
  const auto versions_after = [&](const HeadOptions& options) {
    EXPECT_THAT(client_.PutHead("student", weight, options), Succeeds());
    return client_.ListHeads().value().size();
  };
  EXPECT_EQ(versions_after({.bias = View(c.bias)}), 1);
  EXPECT_EQ(versions_after({}), 2);
  EXPECT_EQ(versions_after({.logit_scale = 2}), 3);
  EXPECT_EQ(versions_after({.softcap = 30}), 4);
  c.bias.back() += 1;
  EXPECT_EQ(versions_after({.bias = View(c.bias)}), 5);
  c.weight.back() += 1;
  EXPECT_EQ(versions_after({}), 6);

  ASSERT_THAT(c.request.head->Release(), Succeeds());
  EXPECT_THAT(client_.Compute(c.request), FailsWith(StatusCode::kFailedPrecondition, "released"));
  EXPECT_EQ(client_.DropHead("student").value(), 5);
}

TEST_F(FailureTest, BadRequestsNameWhatIsWrong) {
  Case c(client_, kLarge);
  const auto expect_refused = [&](const char* words, const std::function<void(Request&)>& spoil) {
    Request request = c.request;
    spoil(request);
    EXPECT_THAT(client_.Submit(request).get(), FailsWith(StatusCode::kInvalidArgument, words));
  };
  std::vector<int64_t> labels = c.labels;
  labels[2900] = c.vocab;
  const std::vector<int64_t> offsets = {0, 7};
  expect_refused("11 in row 2900", [&](Request& r) { r.labels = View(labels); });
  expect_refused("needs 3000", [&](Request& r) { r.row_weights = View(c.bias); });
  expect_refused("int32 or int64", [&](Request& r) { r.labels = View(c.bias); });
  expect_refused("rows, 3000", [&](Request& r) { r.sequence_offsets = View(offsets); });
  expect_refused("no head", [](Request& r) { r.head.reset(); });
  expect_refused("together", [](Request& r) { r.teacher_head = r.head; });
  expect_refused("no data", [](Request& r) { r.hidden.data = nullptr; });
  expect_refused("negative", [](Request& r) { r.hidden.shape[0] = -1; });
  expect_refused("no memory", [](Request& r) { r.hidden.shape[0] = int64_t{1} << 62; });
  expect_refused("row_stride", [](Request& r) { r.hidden.row_stride = 5; });
  expect_refused("grad_input has shape", [](Request& r) { --r.grad_input->shape[0]; });
  expect_refused("grad_bias has shape", [](Request& r) { --r.grad_bias->shape[0]; });
  expect_refused("accumulator", [&](Request& r) { r.accumulator = client_.NewAccumulator(); });
  // These are the server's: one from the header, and one while the lanes are at work.
  expect_refused("bfloat16", [](Request& r) { r.hidden.dtype = DType::kBFloat16; });
  expect_refused("advantages", [&](Request& r) { r.advantages = View(c.bias); });
  c.ExpectAll(client_.Compute(c.request), CrossEntropyOf(c));

  EXPECT_THAT(client_.PutHead("flat", View(c.weight)),
              FailsWith(StatusCode::kInvalidArgument, "[vocab, hidden]"));
  EXPECT_THAT(client_.PutHead("capped", c.request.hidden, {.softcap = -1}),
              FailsWith(StatusCode::kInvalidArgument, "softcap"));
  EXPECT_THAT(Client::Create({.address = server_.address(), .connections = 17}),
              FailsWith(StatusCode::kInvalidArgument, "from 1 to 16"));
}

TEST_F(FailureTest, DeadServerIsGivenUpOn) {
  Case c(client_);
  server_.Kill();
  c.request.timeout = absl::Milliseconds(100);
  EXPECT_THAT(client_.Compute(c.request).status().code(),
              testing::AnyOf(StatusCode::kUnavailable, StatusCode::kDeadlineExceeded));

  // This one has never reached it, and so does not wait for its deadline.
  const Client fresh = Connect(server_.address(), {.timeout = absl::InfiniteDuration(),
                                                   .connect_timeout = absl::Milliseconds(100)});
  EXPECT_THAT(fresh.ServerInfo(),
              FailsWith(StatusCode::kUnavailable, "answers at " + server_.address()));
}

TEST_F(FailureTest, ForkedChildGetsErrorsAndLeavesTheParentAlone) {
  const Case c(client_);
  std::optional<Client> client = Connect(server_.address());
  auto call = client->Forward(c.request);
  ASSERT_THAT(call, Succeeds());
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const auto is_refused = testing::Matches(FailsWith(StatusCode::kFailedPrecondition, "forked"));
    const bool refused = is_refused(client->Compute(c.request)) && is_refused(call->Backward()) &&
                         is_refused(client->NewAccumulator().Discard()) &&
                         is_refused(Connect(server_.address()).ListHeads());
    call->Close();
    client.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  ASSERT_THAT(call->Backward(), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c));
}

TEST(RetryTest, CallsThatFindTheQueueFullComeBack) {
  const Server server({"--call_memory=16MiB", "--max_queued_calls=1"});  // Room for one such call.
  const Client client = Connect(server.address());
  const Accumulator sum = client.NewAccumulator();
  const Case c(client, kLarge);
  Request request = c.Into(sum);
  request.grad_input.reset();
  std::vector<std::future<absl::StatusOr<Result>>> calls(6);
  for (auto& call : calls) call = client.Submit(request);
  for (auto& call : calls) EXPECT_THAT(call.get(), Succeeds());
  ASSERT_THAT(sum.Read(c.Sums()), Succeeds());
  c.ExpectHeadGradient(CrossEntropyOf(c), 6);
  EXPECT_THAT(client.Compute(c.request), FailsWith(StatusCode::kResourceExhausted, "call_memory"));
}

TEST(RetryTest, RepeatsOnlyWhatMayPass) {
  const auto attempts_after = [](const absl::Status& first) {
    int attempts = 0;
    const absl::Status status =
        internal::Retry({}, [&] { return ++attempts == 1 ? first : absl::OkStatus(); });
    EXPECT_EQ(status, attempts == 1 ? first : absl::OkStatus());
    return attempts;
  };
  absl::Status full = absl::ResourceExhaustedError("full");
  EXPECT_EQ(attempts_after(full), 1);
  full.SetPayload(kRetryAfterMs, absl::Cord("1"));
  EXPECT_EQ(attempts_after(full), 2);
  EXPECT_EQ(attempts_after(absl::UnavailableError("")), 2);
  EXPECT_EQ(attempts_after(absl::AbortedError("")), 2);
  EXPECT_EQ(attempts_after(absl::InternalError("")), 1);
  EXPECT_EQ(attempts_after(absl::DeadlineExceededError("")), 1);
}

}  // namespace
}  // namespace lossd::client
