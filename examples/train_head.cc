// Trains a head by gradient descent with lossd::client. Each step's micro-batches run at once, and
// their gradients add up on the server.
//
//   train_head HOST:PORT

#include <cstdint>
#include <cstdio>
#include <future>
#include <random>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/client/client.h"

namespace {

using lossd::client::DType;

constexpr int64_t kVocab = 100;
constexpr int64_t kHidden = 64;
constexpr int64_t kRows = 256;  // Of each micro-batch.
constexpr int64_t kMicroBatches = 4;
constexpr int kSteps = 10;
constexpr float kLearningRate = 2;

struct MicroBatch {
  std::vector<float> hidden;  // [kRows, kHidden]
  std::vector<int32_t> labels;
};

// Stands in for a model: a row is its label's embedding, with noise.
std::vector<MicroBatch> MakeBatches() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<float> embeddings(kVocab * kHidden);
  for (float& value : embeddings) value = normal(random);
  std::vector<MicroBatch> batches(kMicroBatches);
  for (MicroBatch& batch : batches) {
    for (int64_t row = 0; row < kRows; ++row) {
      const auto label = static_cast<int32_t>(random() % kVocab);
      batch.labels.push_back(label);
      for (int64_t i = 0; i < kHidden; ++i) {
        batch.hidden.push_back(embeddings[label * kHidden + i] + normal(random));
      }
    }
  }
  return batches;
}

absl::Status Train(const char* address) {
  ABSL_ASSIGN_OR_RETURN(const auto client, lossd::client::Client::Create({.address = address}));
  const std::vector<MicroBatch> batches = MakeBatches();
  std::vector<float> weight(kVocab * kHidden);
  std::vector<float> gradient(weight.size());
  const lossd::client::Accumulator sum = client.NewAccumulator();

  for (int step = 0; step < kSteps; ++step) {
    ABSL_ASSIGN_OR_RETURN(
        const auto head,
        client.PutHead("example", {weight.data(), DType::kFloat32, {kVocab, kHidden}}));

    lossd::client::Request request = {.head = head, .accumulator = sum};
    request.objective.mutable_cross_entropy();
    request.denominators.set_tokens(kMicroBatches * kRows);  // So that the calls add up to a mean.
    std::vector<std::future<absl::StatusOr<lossd::client::Result>>> calls;
    for (const MicroBatch& batch : batches) {
      // A model below the head would also set request.grad_input.
      request.hidden = {batch.hidden.data(), DType::kFloat32, {kRows, kHidden}};
      request.labels = {batch.labels.data(), DType::kInt32, {kRows}};
      calls.push_back(client.Submit(request));
    }
    double loss = 0;
    for (auto& call : calls) {
      ABSL_ASSIGN_OR_RETURN(const lossd::client::Result result, call.get());
      loss += result.loss;
    }
    std::printf("step %d: loss %.5f\n", step, loss);

    ABSL_RETURN_IF_ERROR(
        sum.Read({.grad_weight = {{gradient.data(), DType::kFloat32, {kVocab, kHidden}}}}));
    ABSL_RETURN_IF_ERROR(head.Release());
    for (size_t i = 0; i < weight.size(); ++i) weight[i] -= kLearningRate * gradient[i];
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s HOST:PORT\n", argv[0]);
    return 2;
  }
  const absl::Status status = Train(argv[1]);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
