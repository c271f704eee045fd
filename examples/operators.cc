// Trains the parameters of a DyT layer against cross-entropy, with the operators called in process.
// On a GPU the calls are the same, with device pointers and Device::Cuda(stream).

#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "lossd/kernels/operators/layers.h"
#include "lossd/kernels/operators/losses.h"

namespace {

namespace ops = lossd::operators;

constexpr int64_t kRows = 64;
constexpr int64_t kClasses = 10;
constexpr float kLearningRate = 2;

// Some float32 values and their gradient.
struct Variable {
  ops::Shape shape;
  std::vector<float> values;
  std::vector<float> gradient = values;

  ops::Output value() { return {values.data(), ops::DType::kFloat32, shape}; }
  ops::Output grad() { return {gradient.data(), ops::DType::kFloat32, shape}; }

  void Step() {
    for (size_t i = 0; i < values.size(); ++i) values[i] -= kLearningRate * gradient[i];
  }
};

absl::Status Train() {
  Variable x = {{kRows, kClasses}, std::vector<float>(kRows * kClasses)};
  Variable logits = x;
  Variable alpha = {{}, {0.5}};
  Variable gamma = {{kClasses}, std::vector<float>(kClasses, 0)};
  Variable beta = gamma;

  // Noise, in which each row's label stands out.
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<int64_t> labels(kRows);
  for (float& value : x.values) value = normal(random) - 3;
  for (int64_t row = 0; row < kRows; ++row) {
    labels[row] = row % kClasses;
    x.values[row * kClasses + labels[row]] += 6;
  }

  const ops::Device device = ops::Device::Cpu();
  std::vector<ops::RowLoss> per_row(kRows);
  std::vector<float> workspace(ops::DytWorkspaceSize(kRows, kClasses));
  ops::LossTotals totals;
  for (int step = 0; step < 10; ++step) {
    ABSL_RETURN_IF_ERROR(ops::DytForward({.x = x.value(),
                                          .alpha = alpha.value(),
                                          .gamma = gamma.value(),
                                          .beta = beta.value(),
                                          .y = logits.value()},
                                         device));
    ABSL_RETURN_IF_ERROR(ops::CrossEntropy({.logits = logits.value(),
                                            .labels = labels,
                                            .grad = logits.grad(),
                                            .per_row = per_row,
                                            .totals = &totals},
                                           device));
    ABSL_RETURN_IF_ERROR(ops::DytBackward({.x = x.value(),
                                           .alpha = alpha.value(),
                                           .gamma = gamma.value(),
                                           .grad_y = logits.grad(),
                                           .grad_x = x.grad(),
                                           .grad_alpha = alpha.grad(),
                                           .grad_gamma = gamma.grad(),
                                           .grad_beta = beta.grad(),
                                           .workspace = workspace},
                                          device));
    for (Variable* parameter : {&alpha, &gamma, &beta}) parameter->Step();
    std::cout << "step " << step << ": loss " << totals.loss << "\n";
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
