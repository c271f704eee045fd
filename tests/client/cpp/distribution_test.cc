#include "lossd/client/distribution.h"

#include <cmath>
#include <random>
#include <vector>

#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

// Log-probabilities in rows with gaps, of which every third is ignored. There are enough for four
// streams of several blocks. Results start as NaN, so that whatever is not written shows.
struct Distributions {
  static constexpr int64_t kRows = 50, kVocab = 50'257, kStride = kVocab + 3, kLiveRows = 33;

  Distributions() {
    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform(-14, -10);
    for (float& value : student) value = uniform(random);
    for (float& value : teacher) value = uniform(random);
    for (int64_t row = 0; row < kRows; ++row) labels.push_back(row % 3 == 0 ? -100 : row * 1000);
  }

  std::vector<float> student = std::vector<float>(kRows * kStride), teacher = student;
  std::vector<float> grad = std::vector<float>(kRows * kVocab, NAN), elements = grad;
  std::vector<int64_t> labels;

  DistributionRequest Request() {
    return {.student = {student.data(), DType::kFloat32, {kRows, kVocab}, kStride},
            .labels = View(labels),
            .grad = {{grad.data(), DType::kFloat32, {kRows, kVocab}}}};
  }

  DistributionRequest KlRequest() {
    DistributionRequest request = Request();
    request.objective.mutable_kl()->set_log_target(true);
    request.teacher = {teacher.data(), DType::kFloat32, {kRows, kVocab}, kStride};
    request.elements = {elements.data(), DType::kFloat32, {kRows, kVocab}};
    return request;
  }

  void ExpectKl(const absl::StatusOr<Result>& result) const {
    ASSERT_THAT(result, Succeeds());
    std::vector<double> terms(kRows * kVocab), slopes = terms, of_rows(kRows);
    double loss = 0;
    for (int64_t i = 0; i < kRows * kVocab; ++i) {
      const int64_t row = i / kVocab, at = row * kStride + i % kVocab;
      if (labels[row] < 0) continue;
      terms[i] = std::exp(double{teacher[at]}) * (teacher[at] - student[at]);
      slopes[i] = -std::exp(double{teacher[at]}) / kLiveRows;
      of_rows[row] += terms[i];
      loss += terms[i] / kLiveRows;
    }
    EXPECT_NEAR(result->loss, loss, kFloat32Bound * loss);
    EXPECT_EQ(result->live_rows, kLiveRows);
    EXPECT_LT(RelativeError(grad, slopes), kFloat32Bound);
    EXPECT_LT(RelativeError(elements, terms), kFloat32Bound);
    EXPECT_LT(RelativeError(std::get<0>(result->per_row.at("loss")), of_rows), kFloat32Bound);
  }
};

class DistributionTest : public ProxiedTest, public Distributions {};

TEST_F(DistributionTest, KlMatchesFloat64OverSeveralConnections) {
  ExpectKl(client_.ComputeDistribution(KlRequest()));
}

TEST_F(DistributionTest, ARangeWhoseConnectionIsCutIsSentAgain) {
  proxy_.CutAfter(Proxy::kDown, 3 << 20);
  ExpectKl(client_.ComputeDistribution(KlRequest()));
  EXPECT_EQ(proxy_.cuts(), 1);
}

TEST_F(DistributionTest, CrossEntropyMatchesFloat64) {
  student[kStride + labels[1]] = 0;
  DistributionRequest request = Request();
  request.objective.mutable_cross_entropy();
  request.denominators.set_tokens(100);
  request.upstream_scale = 3;
  const absl::StatusOr<Result> result = client_.ComputeDistribution(request);
  ASSERT_THAT(result, Succeeds());

  std::vector<double> slopes(kRows * kVocab);
  double loss = 0;
  for (int64_t row = 0; row < kRows; ++row) {
    if (labels[row] < 0) continue;
    const float* logits = &student[row * kStride];
    double sum = 0;
    for (int64_t col = 0; col < kVocab; ++col) sum += std::exp(double{logits[col]});
    for (int64_t col = 0; col < kVocab; ++col) {
      slopes[row * kVocab + col] = std::exp(double{logits[col]}) / sum - (col == labels[row]);
    }
    loss += (std::log(sum) - logits[labels[row]]) / 100;
  }
  EXPECT_NEAR(result->loss, loss, kFloat32Bound * loss);
  EXPECT_LT(RelativeError(grad, slopes, 3.0 / 100), kFloat32Bound);
  EXPECT_DOUBLE_EQ(result->metrics.at("accuracy").mean(), 1.0 / kLiveRows);
  const auto& predictions = std::get<std::vector<int64_t>>(result->per_row.at("prediction"));
  EXPECT_EQ(predictions[0], -1);
  EXPECT_EQ(predictions[1], labels[1]);
}

TEST_F(DistributionTest, NoLiveRowsGiveZero) {
  labels.assign(kRows, -100);
  const absl::StatusOr<Result> result = client_.ComputeDistribution(KlRequest());
  ASSERT_THAT(result, Succeeds());
  EXPECT_EQ(result->loss, 0);
  EXPECT_EQ(std::ranges::count(grad, 0), std::ssize(grad));
}

TEST_F(DistributionTest, WhatDoesNotFitIsNamed) {
  const auto expect_refusal = [&](const DistributionRequest& request, std::string_view words) {
    EXPECT_THAT(client_.ComputeDistribution(request),
                FailsWith(absl::StatusCode::kInvalidArgument, words));
  };
  DistributionRequest request = KlRequest();
  request.objective.mutable_jsd()->set_beta(2);
  expect_refusal(request, "beta is 2");
  request.teacher->shape = {kRows, 7};
  expect_refusal(request, "teacher has shape [50, 7]");
  request.objective.mutable_cross_entropy();
  labels[4] = kVocab;
  expect_refusal(request, "labels has 50257 in row 4");
}

}  // namespace
}  // namespace lossd::client
