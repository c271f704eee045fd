// Teachers by name, and the other sources of a teacher's probabilities.

#include <thread>

#include "absl/strings/escaping.h"
#include "lossd/tests/client/cpp/fixture.h"
#include "lossd/tests/client/cpp/worker.h"

namespace lossd::client {
namespace {

using absl::StatusCode;

// Three sequences of five: one padded on the left, one on the right, and one full.
class TeacherTest : public testing::Test {
 protected:
  TeacherTest() {
    for (int64_t row = 0; row < c_.rows; ++row) {
      if (mask_[row] == 0) c_.labels[row] = kIgnored;
    }
    c_.request.objective.mutable_kl();
    c_.request.teacher_tokens = {.teachers = {client_.GetTeacher("big", kTokenizer).value()},
                                 .input_ids = {ids_.data(), DType::kInt64, {3, 5}},
                                 .attention_mask = {{mask_.data(), DType::kInt64, {3, 5}}}};
  }

  Expected ExpectedOf(const Worker& worker) const {
    return KlOf(c_, worker.Reading(ids_, mask_, {5, 10}));
  }

  Server server_;
  const Client client_ = Connect(server_.address());
  std::optional<Worker> worker_{std::in_place, server_.address(), "big", 40};
  Case c_{client_, {.rows = 15, .ignored = 0}};
  std::vector<int64_t> ids_ = {-1, -1, 7, 8, 9, 4, 52, 0, 3, 99, 1, 1, 2, 3, 5};
  const std::vector<int64_t> mask_ = {0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1};
};

TEST_F(TeacherTest, DistilsFromATeacherByNameAndRunsEachSequenceOnce) {
  ASSERT_THAT(client_.Prefetch(*c_.request.teacher_tokens), Succeeds());
  worker_->WaitForSequences(3);
  c_.labels[7] = kIgnored;
  for (int epoch = 0; epoch < 2; ++epoch) {
    c_.ExpectAll(client_.Compute(c_.request), ExpectedOf(*worker_));
  }
  EXPECT_EQ(worker_->sequences(), 3);
}

TEST_F(TeacherTest, ItsHeadAndStatesGiveWhatItScoresAlone) {
  const TeacherTokens& tokens = *c_.request.teacher_tokens;
  const v1::HeadSpec& spec = tokens.teachers[0].info().head();
  const int64_t vocab = spec.weight().shape(0), width = spec.weight().shape(1);
  std::vector<float> weight(vocab * width), bias(vocab), states(c_.rows * width, NAN);
  TeacherHead head = {{weight.data(), DType::kFloat32, {vocab, width}}};
  if (spec.has_bias()) head.bias = {bias.data(), DType::kFloat32, {vocab}};
  const MutableTensorView rows = {states.data(), DType::kFloat32, {c_.rows, width}};
  ASSERT_THAT(client_.ReadTeacherHead(tokens.teachers[0], head), Succeeds());
  ASSERT_THAT(client_.ReadTeacherStates(tokens, rows), Succeeds());
  EXPECT_EQ(states[0], 0);  // Padding.

  Request alone = {.labels = View(c_.labels), .teacher_tokens = tokens, .teacher_alone = true};
  alone.objective.mutable_log_probs();
  const Request copied = {.objective = alone.objective,
                          .hidden = rows,
                          .head = client_.PutHead("copy", head.weight, {.bias = head.bias}).value(),
                          .labels = alone.labels};
  const Result scored = client_.Compute(alone).value();
  EXPECT_LT(scored.loss, 0);
  EXPECT_EQ(scored.per_row, client_.Compute(copied).value().per_row);

  head.weight.dtype = DType::kBFloat16;
  EXPECT_THAT(client_.ReadTeacherHead(tokens.teachers[0], head),
              FailsWith(StatusCode::kInvalidArgument, "must be float32"));
}

TEST_F(TeacherTest, OnlyScoredTokensHaveStatesWhichMayBeReadWithoutGaps) {
  const std::vector<int64_t> scored = {0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0};
  TeacherTokens& tokens = *c_.request.teacher_tokens;
  tokens.scored = {scored.data(), DType::kInt64, {3, 5}};
  EXPECT_THAT(client_.Compute(c_.request),
              FailsWith(StatusCode::kInvalidArgument, "one that is not scored"));
  const Problem whole = worker_->Reading(ids_, mask_, {5, 10});
  std::vector<float> expected;
  for (int64_t row = 0; row < c_.rows; ++row) {
    if (scored[row] == 0) c_.labels[row] = kIgnored;
    const auto first = whole.hidden.begin() + row * whole.width;
    expected.insert(expected.end(), first, first + scored[row] * whole.width);
  }
  c_.ExpectAll(client_.Compute(c_.request), ExpectedOf(*worker_));

  std::vector<float> states(expected.size());
  ASSERT_THAT(client_.ReadTeacherStates(tokens, {states.data(), DType::kFloat32, {4, whole.width}}),
              Succeeds());
  EXPECT_EQ(states, expected);
  EXPECT_EQ(worker_->sequences(), 2);
}

TEST_F(TeacherTest, AStopEndsTheWaitForATeacher) {
  std::jthread waiting([&](const std::stop_token& token) {
    const StopScope scope(token);
    EXPECT_THAT(client_.GetTeacher("absent", std::nullopt, {.wait = absl::Hours(1)}),
                FailsWith(StatusCode::kCancelled, "stopped"));
  });
}

TEST_F(TeacherTest, EachSampleMayNameItsOwnTeacher) {
  const Worker small(server_.address(), "small", 8);
  std::vector<Teacher>& teachers = c_.request.teacher_tokens->teachers;
  teachers = {teachers[0], client_.GetTeacher("small", std::nullopt).value(), teachers[0]};
  const auto result = client_.Compute(c_.request);
  ASSERT_THAT(result, Succeeds());
  EXPECT_EQ(small.sequences(), 1);

  const std::vector<int64_t> labels = c_.labels;
  Expected whole = {.grad_input = std::vector<double>(c_.hidden.size())};
  for (const bool of_small : {false, true}) {
    for (int64_t row = 0; row < c_.rows; ++row) {
      c_.labels[row] = (row / 5 == 1) == of_small ? labels[row] : kIgnored;
    }
    const Expected part = ExpectedOf(of_small ? small : *worker_);
    const double share = static_cast<double>(c_.live_rows()) / result->live_rows;
    whole.loss += share * part.loss;
    whole.Accumulate(part, share);
    for (size_t i = 0; i < c_.hidden.size(); ++i) whole.grad_input[i] += share * part.grad_input[i];
  }
  c_.ExpectAll(result, whole);
}

TEST_F(TeacherTest, RowsTakeTheirPositionsInPackedTokensAndUnusedSequencesAreNotRun) {
  const std::vector<int64_t> offsets = {0, 4, 4, 12, 15};
  std::vector<int64_t> positions(c_.rows, -1);
  const Problem all = worker_->Reading(ids_, mask_, offsets);
  Problem picked = all;
  for (int64_t row = 0; row < c_.rows; ++row) {
    if (mask_[row] == 0) continue;
    positions[row] = 8 - row % 7;
    std::copy_n(&all.hidden[positions[row] * all.width], all.width,
                &picked.hidden[row * all.width]);
  }
  c_.request.teacher_tokens->sequence_offsets = View(offsets);
  c_.request.teacher_positions = View(positions);
  c_.ExpectAll(client_.Compute(c_.request), KlOf(c_, picked));
  EXPECT_EQ(worker_->sequences(), 2);
}

TEST_F(TeacherTest, ACallWaitsForItsWorkerToComeBackAfterARestart) {
  worker_.reset();
  c_.request.timeout = absl::Milliseconds(300);
  EXPECT_THAT(client_.Compute(c_.request), FailsWith(StatusCode::kDeadlineExceeded, "\"big\""));
  server_.Restart();
  ASSERT_THAT(client_.PutHead("student", {c_.weight.data(), DType::kFloat32, {c_.vocab, c_.width}},
                              {.bias = View(c_.bias)}),
              Succeeds());
  const Client fresh = Connect(server_.address(), {.connections = 1});
  c_.request.timeout = absl::Seconds(1);
  EXPECT_THAT(fresh.Compute(c_.request), FailsWith(StatusCode::kNotFound, "no teacher \"big\""));
  c_.request.timeout.reset();
  auto call = client_.Submit(c_.request);
  worker_.emplace(server_.address(), "big", 40);
  c_.ExpectAll(call.get(), ExpectedOf(*worker_));
}

TEST_F(TeacherTest, MistakesAreNamed) {
  const auto expect_refused = [&](const char* words) {
    EXPECT_THAT(client_.Compute(c_.request), FailsWith(StatusCode::kInvalidArgument, words));
  };
  EXPECT_THAT(client_.GetTeacher("big", TokenizerFingerprint({{"a", 1}, {"b", 0}})),
              FailsWith(StatusCode::kInvalidArgument, "another tokenizer"));
  EXPECT_THAT(client_.GetTeacher("big", kTokenizer, {.version = "other"}),
              FailsWith(StatusCode::kFailedPrecondition, "other versions"));
  c_.labels[9] = 0;
  expect_refused("row 9 is at a padded position");
  const std::vector<int64_t> past_the_end(c_.rows, 15);
  c_.request.teacher_positions = View(past_the_end);
  expect_refused("teacher_positions has 15 in row 2");
  ids_[5] = 53;
  expect_refused("of sequence 1");
  c_.request.teacher_tokens->teachers.clear();
  expect_refused("0 teachers for 3 sequences");

  EXPECT_EQ(client_.ListTeachers().value().size(), 1);
  EXPECT_EQ(client_.DropTeacher("big").value(), 1);
  EXPECT_THAT(client_.GetTeacher("big", kTokenizer), FailsWith(StatusCode::kNotFound, "\"big\""));
}

TEST(TokenizerTest, TheFingerprintIsThatOfTheProtocol) {
  // The XXH3-128 of "1:1:a1:1:b2:1:z10:3:é:".
  EXPECT_EQ(
      absl::BytesToHexString(TokenizerFingerprint({{"b", 1}, {"é:", 10}, {"a", 1}, {"z", 2}})),
      "4ad66b40ca5c07dd4f3e97bbd82d1757");
}

class OtherSourcesTest : public ProxiedTest {
 protected:
  OtherSourcesTest() { c_.request.objective.mutable_kl(); }

  Case c_{client_};
  Problem teacher_{{.hidden = 16}};
  const TensorView weight_ = {teacher_.weight.data(), DType::kFloat32, {teacher_.vocab, 16}};
};

TEST_F(OtherSourcesTest, ATopKOfTheWholeVocabularyGivesTheExactLoss) {
  std::vector<int32_t> ids;
  std::vector<float> log_probs;
  for (int64_t row = 0; row < c_.rows; ++row) {
    const std::vector<double> p = Probabilities(teacher_, row);
    for (auto token = static_cast<int32_t>(c_.vocab) - 1; token >= -1; --token) {
      ids.push_back(token);
      log_probs.push_back(token < 0 ? 0 : static_cast<float>(std::log(p[token])));
    }
  }
  c_.request.teacher_top_ids = {{ids.data(), DType::kInt32, {c_.rows, c_.vocab + 1}}};
  c_.request.teacher_top_log_probs = {{log_probs.data(), DType::kFloat32, {c_.rows, c_.vocab + 1}}};
  c_.ExpectAll(client_.Compute(c_.request), KlOf(c_, teacher_));
  --c_.request.teacher_top_ids->shape[0];
  EXPECT_THAT(client_.Compute(c_.request), FailsWith(StatusCode::kInvalidArgument, "37 rows"));
}

TEST_F(OtherSourcesTest, AHeadAppliesItsFinalNormForWhoeverGetsItByName) {
  const Problem gains({.hidden = 16, .seed = 2});
  const std::vector<float> g(&gains.hidden[0], &gains.hidden[16]);
  const std::vector<float> b(&gains.hidden[16], &gains.hidden[32]);
  HeadOptions options = {.bias = View(teacher_.bias),
                         .norm = {{v1::NORM_KIND_DYT, View(g), View(b), std::nullopt, 0.5}}};
  ASSERT_THAT(client_.PutHead("normed", weight_, options), Succeeds());
  c_.request.teacher_head = Connect(server_.address()).GetHead("normed").value();
  c_.request.teacher_hidden = {{teacher_.hidden.data(), DType::kFloat32, {c_.rows, 16}}};
  Problem after = teacher_;
  for (size_t i = 0; i < after.hidden.size(); ++i) {
    after.hidden[i] = g[i % 16] * std::tanh(0.5 * after.hidden[i]) + b[i % 16];
  }
  c_.ExpectAll(client_.Compute(c_.request), KlOf(c_, after));

  options.norm->bias = View(g);
  ASSERT_THAT(client_.PutHead("normed", weight_, options), Succeeds());
  EXPECT_THAT(client_.GetHead("normed"),
              FailsWith(StatusCode::kFailedPrecondition, "name one of these"));
  EXPECT_THAT(client_.GetHead("normed", std::string(16, 'v')),
              FailsWith(StatusCode::kFailedPrecondition, "name one of these"));
  EXPECT_EQ(client_.DropHead("normed").value(), 2);
  EXPECT_THAT(client_.Compute(c_.request), FailsWith(StatusCode::kNotFound, "only its owner"));
}

TEST_F(OtherSourcesTest, ClientsThatPutOneHeadAtOnceSendItOnce) {
  const Problem large(kLargeHead);
  const TensorView weight = {large.weight.data(), DType::kFloat32, {large.vocab, large.width}};
  {
    std::vector<std::jthread> ranks(4);
    for (std::jthread& rank : ranks) {
      rank = std::jthread(
          [&] { EXPECT_THAT(Connect(proxy_.address()).PutHead("large", weight), Succeeds()); });
    }
  }
  EXPECT_LT(proxy_.Bytes(Proxy::kUp), 1.02 * sizeof(float) * large.weight.size());
}

TEST(KeepTest, AKeptHeadOutlastsTheLease) {
  const Server server({"--lease=1ms"});
  const Client client = Connect(server.address());
  const Problem p;
  const TensorView weight = {p.weight.data(), DType::kFloat32, {p.vocab, p.width}};
  ASSERT_THAT(client.PutHead("kept", weight, {.keep = true}), Succeeds());
  const int64_t one_head = ReservedBytes(client, "resident");
  ASSERT_THAT(client.PutHead("brief", weight), Succeeds());
  ExpectReservedToFall(client, "resident", one_head);
  EXPECT_THAT(client.GetHead("kept"), Succeeds());
}

}  // namespace
}  // namespace lossd::client
