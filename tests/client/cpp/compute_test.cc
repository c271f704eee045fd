#include <algorithm>
#include <bit>
#include <deque>
#include <future>

#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

using ComputeTest = ProxiedTest;
using testing::Each;

int64_t CountBusy(const std::vector<int64_t>& bytes_by_connection) {
  return std::ranges::count_if(bytes_by_connection, [](int64_t bytes) { return bytes > 1 << 19; });
}

TEST_F(ComputeTest, CrossEntropyAndItsSeriesLandInTheCallersRows) {
  Case c(client_);
  const Expected expected = CrossEntropyOf(c);
  for (int64_t row = 0; row < c.rows; ++row) {
    if (c.labels[row] == kIgnored) c.hidden[row * c.width] = NAN;
  }
  const auto result = client_.Compute(c.request);
  ASSERT_THAT(result, Succeeds());
  c.ExpectAll(result, expected);
  EXPECT_EQ(result->live_rows, c.live_rows());
  EXPECT_EQ(result->metrics.at("accuracy").count, c.live_rows());
  const auto& log_probs = std::get<std::vector<float>>(result->per_row.at("log_prob"));
  EXPECT_LT(RelativeError(log_probs, expected.log_probs), kFloat32Bound);
  const auto& predictions = std::get<std::vector<int64_t>>(result->per_row.at("prediction"));
  for (int64_t row = 0; row < c.rows; ++row) {
    EXPECT_EQ(predictions.at(row) == -1, c.labels[row] == kIgnored);
  }
}

TEST_F(ComputeTest, NoLiveRowsGiveZeros) {
  for (const int64_t rows : {0, 9}) {
    const Case c(client_, {.rows = rows, .ignored = 1});
    const auto result = client_.Compute(c.request);
    ASSERT_THAT(result, Succeeds());
    EXPECT_EQ(result->loss, 0);
    EXPECT_THAT(c.grad_input, Each(0.f));
    EXPECT_THAT(c.grad_weight, Each(0.f));
  }
}

TEST_F(ComputeTest, LargeCallUsesLanesAndSendsOnlyLiveRows) {
  Case c(client_, kLarge);
  const Case teacher(client_, {.rows = c.rows, .hidden = 300, .vocab = c.vocab}, "teacher");
  c.request.objective.mutable_kl();
  c.request.teacher_hidden = teacher.request.hidden;
  c.request.teacher_head = teacher.request.head;
  c.ExpectAll(client_.Compute(c.request), KlOf(c, teacher));

  const int64_t live_bytes = c.live_rows() * (c.width + teacher.width) * 4;
  EXPECT_LT(proxy_.Bytes(Proxy::kUp), live_bytes + live_bytes / 50);
  EXPECT_EQ(CountBusy(proxy_.BytesByConnection(Proxy::kUp)), 5);
  EXPECT_GT(CountBusy(proxy_.BytesByConnection(Proxy::kDown)), 1);
}

TEST_F(ComputeTest, LargeHeadGoesUpInParallelAndItsGradientComesBack) {
  const Case c(client_, kLargeHead);
  EXPECT_EQ(CountBusy(proxy_.BytesByConnection(Proxy::kUp)), 4);
  c.ExpectAll(client_.Compute(c.request), CrossEntropyOf(c));
}

TEST_F(ComputeTest, SeriesLongerThanOneMessageAreJoined) {
  const Case c(client_, {.rows = 400'000, .hidden = 1, .vocab = 3, .ignored = 0.1});
  const auto result = client_.Compute(c.request);
  ASSERT_THAT(result, Succeeds());
  EXPECT_LT(RelativeError(std::get<std::vector<float>>(result->per_row.at("log_prob")),
                          CrossEntropyOf(c).log_probs),
            kFloat32Bound);
}

TEST_F(ComputeTest, RowStridesAreFollowedAndGapsLeftAlone) {
  Case c(client_, {.rows = 40, .hidden = 200});
  const int64_t stride = c.width + 3;
  const auto spread = [&](const std::vector<float>& dense) {
    std::vector<float> wide(dense.size() / c.width * stride, 7);
    for (size_t i = 0; i < dense.size(); ++i) wide[i / c.width * stride + i % c.width] = dense[i];
    return wide;
  };
  const std::vector<float> weight = spread(c.weight);
  const auto head = client_.PutHead(
      "wide", {weight.data(), DType::kFloat32, {c.vocab, c.width}, stride}, {.bias = View(c.bias)});
  ASSERT_THAT(head, Succeeds());
  EXPECT_EQ(head->spec().ref().version(), c.request.head->spec().ref().version());

  // Labels as a trainer has them: int32 tokens [4, 11], shifted by one.
  std::vector<int32_t> tokens(44, 9999);
  for (int i = 0; i < 40; ++i) tokens[i / 10 * 11 + i % 10 + 1] = static_cast<int32_t>(c.labels[i]);
  const std::vector<float> hidden = spread(c.hidden);
  std::vector<float> grad_input = spread(c.grad_input);
  c.request.head = *head;
  c.request.labels = {&tokens[1], DType::kInt32, {4, 10}, 11};
  c.request.hidden = {hidden.data(), DType::kFloat32, {4, 10, c.width}, stride};
  c.request.grad_input = {grad_input.data(), DType::kFloat32, {4, 10, c.width}, stride};
  const auto result = client_.Compute(c.request);
  for (int64_t i = 0; i < c.rows * c.width; ++i) {
    c.grad_input[i] = grad_input[i / c.width * stride + i % c.width];
  }
  c.ExpectAll(result, CrossEntropyOf(c));
  EXPECT_EQ(grad_input, spread(c.grad_input));
}

// Only for 0 and for normal numbers that the type holds exactly.
std::vector<uint16_t> Narrow(const std::vector<float>& values, DType dtype) {
  std::vector<uint16_t> narrow(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    const uint32_t half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
    narrow[i] = dtype == DType::kBFloat16 || values[i] == 0 ? bits >> 16 : half;
  }
  return narrow;
}

TEST_F(ComputeTest, SixteenBitInputsGiveFloat32Gradients) {
  for (const auto& [dtype, bound] :
       {std::pair(DType::kBFloat16, kBFloat16Bound), std::pair(DType::kFloat16, kFloat16Bound)}) {
    Case c(client_);
    const auto weight = Narrow(c.weight, dtype);
    const auto bias = Narrow(c.bias, dtype);
    const auto hidden = Narrow(c.hidden, dtype);
    const auto head = client_.PutHead("narrow", {weight.data(), dtype, {c.vocab, c.width}},
                                      {.bias = {{bias.data(), dtype, {c.vocab}}}});
    ASSERT_THAT(head, Succeeds());
    c.request.head = *head;
    c.request.hidden = {hidden.data(), dtype, {c.rows, c.width}};
    const auto result = client_.Compute(c.request);
    ASSERT_THAT(result, Succeeds());
    const Expected expected = CrossEntropyOf(c);
    EXPECT_NEAR(result->loss, expected.loss, kFloat32Bound * expected.loss);
    EXPECT_LT(RelativeError(c.grad_input, expected.grad_input), bound);
    EXPECT_LT(RelativeError(c.grad_weight, expected.grad_weight), bound);
  }
}

TEST_F(ComputeTest, SequencesSurviveTheDroppingOfRows) {
  Case c(client_, {.rows = 36});
  std::fill_n(c.labels.begin() + 9, 9, kIgnored);  // All of the second sequence.
  std::vector<float> references(c.rows);
  for (int64_t row = 0; row < c.rows; ++row) references[row] = -3 - static_cast<float>(row) / 16;
  c.request.objective.mutable_dpo()->set_beta(0.5);
  c.request.reference_log_probs = View(references);

  const std::vector<int64_t> packed = {0, 5, 20, 23, 36};
  c.request.sequence_offsets = View(packed);
  c.ExpectAll(client_.Compute(c.request), DpoOf(c, packed, references, 0.5));

  c.request.sequence_offsets.reset();
  c.request.hidden.shape = c.request.grad_input->shape = {4, 9, c.width};
  const auto result = client_.Compute(c.request);
  ASSERT_THAT(result, Succeeds());
  c.ExpectAll(result, DpoOf(c, std::vector<int64_t>{0, 9, 18, 27, 36}, references, 0.5));
  EXPECT_EQ(std::get<std::vector<float>>(result->per_sequence.at("log_prob")).size(), 4);
}

TEST_F(ComputeTest, RowThatOnlyTheNllScoresIsSent) {
  Case c(client_, {.rows = 8, .ignored = 0});
  c.request.objective.mutable_orpo();
  c.request.hidden.shape = c.request.grad_input->shape = {2, 4, c.width};
  const std::vector<int64_t> nll_labels = c.labels;
  c.request.nll_labels = View(nll_labels);
  c.labels[0] = kIgnored;
  const auto result = client_.Compute(c.request);
  ASSERT_THAT(result, Succeeds());
  EXPECT_EQ(result->live_rows, 8);
}

TEST_F(ComputeTest, WeightsDenominatorAndIgnoreIndexReachTheServer) {
  Case c(client_);
  std::vector<float> weights(c.hidden.begin(), c.hidden.begin() + c.rows);
  c.request.row_weights = View(weights);
  const Expected expected = CrossEntropyOf(c, weights);
  c.request.denominators.set_tokens(4.0 * static_cast<double>(c.live_rows()));
  std::ranges::replace(c.labels, kIgnored, int64_t{-1});
  c.request.ignore_index = -1;
  ASSERT_THAT(client_.Compute(c.request), Succeeds());
  c.ExpectHeadGradient(expected, 0.25);
}

TEST_F(ComputeTest, SubmittedCallsRunTogetherAndKeepTheirOwnResults) {
  std::deque<Case> cases;
  std::vector<std::future<absl::StatusOr<Result>>> futures;
  for (uint32_t seed = 0; seed < 12; ++seed) {
    Sizes sizes = seed % 4 == 0 ? kLarge : Sizes();
    sizes.seed = seed;
    cases.emplace_back(client_, sizes);
  }
  for (const Case& c : cases) futures.push_back(client_.Submit(c.request));
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i].ExpectAll(futures[i].get(), CrossEntropyOf(cases[i]));
  }
}

}  // namespace
}  // namespace lossd::client
