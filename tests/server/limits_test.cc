// The limits that take too many requests to reach over the wire. tests/faults has the others.

#include "lossd/server/base/limits.h"

#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "lossd/kernels/api/protocol.h"
#include "lossd/server/teachers/teacher_session.h"
#include "lossd/tests/server/fixture.h"

namespace lossd::server {
namespace {

class LimitsTest : public testing::Test {
 protected:
  // `add` must take that many names, and refuse the next for good.
  static void ExpectLimit(int64_t limit, absl::FunctionRef<absl::Status(std::string)> add) {
    for (int64_t i = 0; i < limit; ++i) ASSERT_EQ(add(absl::StrCat(i)), absl::OkStatus());
    const absl::Status refused = add(absl::StrCat(limit));
    EXPECT_TRUE(absl::IsResourceExhausted(refused) && !refused.GetPayload(kRetryAfterMs))
        << refused;
  }

  absl::Status Contribute(const std::string& name, const std::string& id) {
    const auto sum = tenant_.accumulators.Open(name, {.vocab = 1, .hidden = 1});
    return sum.ok() ? tenant_.accumulators.Record(name, *sum, id, [] {}) : sum.status();
  }

  const std::unique_ptr<State> state_ =
      State::Create({.workspace_bytes = 64 << 10}, kernels::OpenBackend({"cpu"}).value()).value();
  Tenant& tenant_ = state_->GetTenant("");
};

TEST_F(LimitsTest, HeadsCountEvenWhileTheyAreUploaded) {
  std::vector<absl::StatusOr<std::unique_ptr<HeadStore::Upload>>> uploads;
  ExpectLimit(kMaxHeads, [&](const std::string& name) {
    return uploads.emplace_back(tenant_.heads.BeginUpload({name, "v"}, kHead, 0, 1)).status();
  });
}

TEST_F(LimitsTest, Accumulators) {
  ExpectLimit(kMaxAccumulators, [&](const std::string& name) { return Contribute(name, "id"); });
}

TEST_F(LimitsTest, AFullAccumulatorStillTakesARetry) {
  ExpectLimit(kMaxContributions, [&](const std::string& id) { return Contribute("sum", id); });
  EXPECT_EQ(Contribute("sum", "0"), absl::OkStatus());
}

TEST_F(LimitsTest, Teachers) {
  UploadHead(tenant_, "head");
  ExpectLimit(kMaxTeachers, [&](const std::string& name) {
    const Teacher teacher = {.name = name, .head = tenant_.heads.Find({"head", "v"}).value()};
    return TeacherSession::Open(state_->teachers, teacher, [] {}).status();
  });
}

TEST_F(LimitsTest, GapsBetweenPiecesAreCountedAndPaidFor) {
  UploadHead(tenant_, "head");
  Caller caller(*state_, CrossEntropySpec(tenant_, 5000));
  caller.Send("labels", "");
  const int64_t before = state_->host.reserved_bytes();
  int64_t offset = 0;
  ExpectLimit(kMaxGaps, [&](const std::string&) {
    return caller.call().Receive("hidden", offset += 2, absl::Cord("x"));
  });
  EXPECT_GT(state_->host.reserved_bytes() - before, kMaxGaps * 64);
}

}  // namespace
}  // namespace lossd::server
