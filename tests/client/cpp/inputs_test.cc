// Each loss's own inputs reach the server, in cases that reduce to plain cross-entropy.

#include <bit>
#include <cstring>
#include <numeric>

#include "absl/strings/escaping.h"
#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

class InputsTest : public ProxiedTest {
 protected:
  void ExpectLossAndScaledGradient(double loss, double scale) {
    const auto result = client_.Compute(c_.request);
    ASSERT_THAT(result, Succeeds());
    EXPECT_NEAR(result->loss, loss, kFloat32Bound * std::abs(loss));
    EXPECT_LT(RelativeError(c_.grad_input, plain_.grad_input, scale), kFloat32Bound);
    c_.ExpectHeadGradient(plain_, scale);
  }

  Case c_{client_};
  const Expected plain_ = CrossEntropyOf(c_);
  const std::vector<int64_t> one_sequence_ = {0, c_.rows};
};

// tests/e2e/test_client.py has the same head.
TEST_F(InputsTest, AHeadHasTheVersionThatPythonGivesIt) {
  std::vector<float> weight(6000);
  std::iota(weight.begin(), weight.end(), 0);
  const auto head = client_.PutHead("same", {weight.data(), DType::kFloat32, {2000, 3}});
  ASSERT_THAT(head, Succeeds());
  EXPECT_EQ(absl::BytesToHexString(head->spec().ref().version()),
            "4cb1626088d4c0f864daaeae026fe3c7");
}

// As a GPU's tensor is: the host's bytes come only when awaited, and results go on as they arrive.
class Relay final : public Storage {
 public:
  explicit Relay(std::vector<float>& far) : far_(far), near_(far.size(), NAN) {}

  float* data() { return near_.data(); }

  absl::Status Await(std::span<const char> bytes) override { return Copy(bytes, far_, near_); }
  absl::Status Written(std::span<const char> bytes) override { return Copy(bytes, near_, far_); }

 private:
  absl::Status Copy(std::span<const char> bytes, const std::vector<float>& from,
                    std::vector<float>& to) {
    const int64_t at = bytes.data() - reinterpret_cast<const char*>(near_.data());
    std::memcpy(reinterpret_cast<char*>(to.data()) + at,
                reinterpret_cast<const char*>(from.data()) + at, bytes.size());
    return absl::OkStatus();
  }

  std::vector<float>& far_;
  std::vector<float> near_;
};

TEST_F(InputsTest, AStorageIsAskedForEveryByteThatIsSentAndToldOfEveryOneThatIsWritten) {
  for (const double ignored : {0.0, 0.2, 0.99}) {
    Sizes sizes = kLarge;
    sizes.ignored = ignored;
    Case c(client_, sizes);
    const auto in = std::make_shared<Relay>(c.hidden), out = std::make_shared<Relay>(c.grad_input);
    c.request.hidden = {in->data(), DType::kFloat32, {c.rows, c.width}, 0, in};
    c.request.grad_input = {out->data(), DType::kFloat32, {c.rows, c.width}, 0, out};
    c.ExpectAll(client_.Compute(c.request), CrossEntropyOf(c));
  }
}

TEST_F(InputsTest, Grpo) {
  const std::vector<float> old(plain_.log_probs.begin(), plain_.log_probs.end());
  const std::vector<float> row_ratios(c_.rows, 2), ratios = {3}, advantages = {5};
  c_.request.objective.mutable_grpo();
  c_.request.sequence_offsets = View(one_sequence_);
  c_.request.old_log_probs = View(old);
  c_.request.sampling_ratios = View(row_ratios);
  c_.request.sequence_sampling_ratios = View(ratios);
  c_.request.advantages = View(advantages);
  ExpectLossAndScaledGradient(-30, 30);
}

TEST_F(InputsTest, Kto) {
  const double log_prob = std::reduce(plain_.log_probs.begin(), plain_.log_probs.end());
  const std::vector<float> reference = {static_cast<float>(log_prob - 2)}, baseline = {2};
  const std::vector<int64_t> desirable = {1};
  c_.request.objective.mutable_kto()->set_beta(0.1);
  c_.request.sequence_offsets = View(one_sequence_);
  c_.request.reference_sequence_log_probs = View(reference);
  c_.request.kl_baseline = View(baseline);
  c_.request.desirable = View(desirable);
  ExpectLossAndScaledGradient(0.5, 0.1 / 4 * c_.live_rows());
}

TEST_F(InputsTest, ClassWeightsAndTheirDenominator) {
  const std::vector<float> weights(c_.vocab, 3);
  c_.request.class_weights = View(weights);
  c_.request.denominators.set_label_weight(c_.live_rows());
  ExpectLossAndScaledGradient(3 * plain_.loss, 3);
}

TEST_F(InputsTest, EntropyWeights) {
  const std::vector<float> zeros(c_.rows, 0), twos(c_.rows, 2);
  c_.request.objective.mutable_log_probs();
  c_.request.row_weights = View(zeros);
  c_.request.entropy_weights = View(twos);
  const auto result = client_.Compute(c_.request);
  ASSERT_THAT(result, Succeeds());
  EXPECT_DOUBLE_EQ(result->loss, 2 * result->metrics.at("entropy").sum);
}

TEST_F(InputsTest, ALargerVocabularyIsRefusedOrCut) {
  std::vector<float> weight = c_.weight, bias = c_.bias;
  weight.resize(weight.size() + c_.width, 1);
  bias.push_back(1);
  c_.request.objective.mutable_kl()->set_hard_weight(1);
  c_.request.teacher_hidden = c_.request.hidden;
  c_.request.teacher_head =
      client_
          .PutHead("teacher", {weight.data(), DType::kFloat32, {c_.vocab + 1, c_.width}},
                   {.bias = View(bias)})
          .value();
  EXPECT_THAT(client_.Compute(c_.request),
              FailsWith(absl::StatusCode::kInvalidArgument, "cut_vocab"));
  c_.request.cut_vocab = true;
  ExpectLossAndScaledGradient(plain_.loss, 1);
}

TEST_F(InputsTest, ATransposedWeightIsNotBlamedOnTheLabels) {
  c_.labels[0] = c_.vocab - 1;
  const Head head =
      client_.PutHead("turned", {c_.weight.data(), DType::kFloat32, {c_.width, c_.vocab}}).value();
  EXPECT_THAT(client_.Compute({.objective = c_.request.objective,
                               .hidden = c_.request.hidden,
                               .head = head,
                               .labels = View(c_.labels)}),
              FailsWith(absl::StatusCode::kInvalidArgument, "transpose it"));
}

TEST_F(InputsTest, AGradientIsRoundedToItsViewsDtype) {
  std::vector<uint16_t> bits(c_.hidden.size());
  c_.request.grad_input = {{bits.data(), DType::kBFloat16, {c_.rows, c_.width}}};
  ASSERT_THAT(client_.Compute(c_.request), Succeeds());
  for (size_t i = 0; i < bits.size(); ++i) {
    c_.grad_input[i] = std::bit_cast<float>(uint32_t{bits[i]} << 16);
  }
  EXPECT_LT(RelativeError(c_.grad_input, plain_.grad_input), 4e-3);
}

}  // namespace
}  // namespace lossd::client
