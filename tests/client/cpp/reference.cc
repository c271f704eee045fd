#include "lossd/tests/client/cpp/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <random>

namespace lossd::client {
namespace {

// Multiples of `step` up to 64 of them either side of 0.
std::vector<float> RandomFloats(int64_t count, float step, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) value = step * (static_cast<float>(random() % 129) - 64);
  return values;
}

// The gradients of the sum over live rows of -weight(row) sum_v target(row)[v] log p[v], where each
// target adds up to 1. With respect to a row's logits that is weight (p - target).
Expected Differentiate(const Problem& problem, const std::function<double(int64_t)>& weight,
                       const std::function<std::vector<double>(int64_t)>& target) {
  Expected out = {.log_probs = std::vector<double>(problem.rows),
                  .grad_input = std::vector<double>(problem.hidden.size()),
                  .grad_weight = std::vector<double>(problem.weight.size()),
                  .grad_bias = std::vector<double>(problem.vocab)};
  for (int64_t row = 0; row < problem.rows; ++row) {
    if (problem.labels[row] == kIgnored) continue;
    const std::vector<double> p = Probabilities(problem, row);
    const std::vector<double> q = target(row);
    const double w = weight(row);
    out.log_probs[row] = std::log(p[problem.labels[row]]);
    for (int64_t v = 0; v < problem.vocab; ++v) {
      if (q[v] > 0) out.loss += w * q[v] * std::log(q[v] / p[v]);
      const double g = w * (p[v] - q[v]);
      out.grad_bias[v] += g;
      for (int64_t h = 0; h < problem.width; ++h) {
        out.grad_input[row * problem.width + h] += g * problem.weight[v * problem.width + h];
        out.grad_weight[v * problem.width + h] += g * problem.hidden[row * problem.width + h];
      }
    }
  }
  return out;
}

Expected DifferentiateLabels(const Problem& problem, const std::function<double(int64_t)>& weight) {
  return Differentiate(problem, weight, [&](int64_t row) {
    std::vector<double> one_hot(problem.vocab);
    one_hot[problem.labels[row]] = 1;
    return one_hot;
  });
}

}  // namespace

Problem::Problem(const Sizes& sizes) : rows(sizes.rows), width(sizes.hidden), vocab(sizes.vocab) {
  std::mt19937 random(width * 1000 + vocab);
  weight = RandomFloats(vocab * width, 0x1p-8f, random);
  bias = RandomFloats(vocab, 0x1p-6f, random);
  random.seed(sizes.seed);
  hidden = RandomFloats(rows * width, 0x1p-6f, random);
  for (int64_t row = 0; row < rows; ++row) {
    const bool ignored = static_cast<double>(random() % 1000) < sizes.ignored * 1000;
    labels.push_back(ignored ? kIgnored : static_cast<int64_t>(random() % vocab));
  }
}

int64_t Problem::live_rows() const { return rows - std::ranges::count(labels, kIgnored); }

void Expected::Accumulate(const Expected& other, double scale) {
  grad_weight.resize(other.grad_weight.size());
  grad_bias.resize(other.grad_bias.size());
  for (size_t i = 0; i < grad_weight.size(); ++i) grad_weight[i] += scale * other.grad_weight[i];
  for (size_t i = 0; i < grad_bias.size(); ++i) grad_bias[i] += scale * other.grad_bias[i];
}

std::vector<double> Probabilities(const Problem& problem, int64_t row) {
  std::vector<double> p(problem.vocab);
  double sum = 0;
  for (int64_t v = 0; v < problem.vocab; ++v) {
    double logit = problem.bias[v];
    for (int64_t h = 0; h < problem.width; ++h) {
      logit +=
          double{problem.hidden[row * problem.width + h]} * problem.weight[v * problem.width + h];
    }
    sum += p[v] = std::exp(logit);
  }
  for (double& each : p) each /= sum;
  return p;
}

Expected CrossEntropyOf(const Problem& problem, std::span<const float> row_weights) {
  const auto live = static_cast<double>(problem.live_rows());
  return DifferentiateLabels(
      problem, [&](int64_t row) { return (row_weights.empty() ? 1 : row_weights[row]) / live; });
}

Expected KlOf(const Problem& student, const Problem& teacher) {
  const auto live = static_cast<double>(student.live_rows());
  return Differentiate(
      student, [&](int64_t) { return 1 / live; },
      [&](int64_t row) { return Probabilities(teacher, row); });
}

Expected DpoOf(const Problem& problem, std::span<const int64_t> offsets,
               std::span<const float> row_references, double beta) {
  const std::vector<double> log_probs = CrossEntropyOf(problem).log_probs;
  const auto score = [&](size_t sequence) {
    double sum = 0;
    for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; ++row) {
      if (problem.labels[row] != kIgnored) sum += log_probs[row] - row_references[row];
    }
    return sum;
  };
  const size_t pairs = offsets.size() / 2;
  double loss = 0;
  std::vector<double> weights(problem.rows);  // -d loss / d log_prob
  for (size_t chosen = 0; chosen < pairs; ++chosen) {
    const size_t rejected = chosen + pairs;
    const double margin = beta * (score(chosen) - score(rejected));
    loss += std::log1p(std::exp(-margin)) / static_cast<double>(pairs);
    const double slope = beta / (1 + std::exp(margin)) / static_cast<double>(pairs);
    std::fill(weights.begin() + offsets[chosen], weights.begin() + offsets[chosen + 1], slope);
    std::fill(weights.begin() + offsets[rejected], weights.begin() + offsets[rejected + 1], -slope);
  }
  Expected out = DifferentiateLabels(problem, [&](int64_t row) { return weights[row]; });
  out.loss = loss;
  return out;
}

double RelativeError(std::span<const float> actual, std::span<const double> expected,
                     double scale) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = scale * expected[i];
    error += (actual[i] - wanted) * (actual[i] - wanted);
    norm += wanted * wanted;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace lossd::client
