// Seeded problems, and their losses and gradients in float64, straight from the definitions.

#ifndef LOSSD_TESTS_CLIENT_CPP_REFERENCE_H_
#define LOSSD_TESTS_CLIENT_CPP_REFERENCE_H_

#include <cstdint>
#include <span>
#include <vector>

namespace lossd::client {

inline constexpr int64_t kIgnored = -100;

struct Sizes {
  int64_t rows = 37;
  int64_t hidden = 24;
  int64_t vocab = 53;
  double ignored = 0.3;  // The share of rows.
  uint32_t seed = 1;     // Of the batch. The head depends on its shape alone.
};

// All its numbers are exact in bfloat16 and float16.
struct Problem {
  explicit Problem(const Sizes& sizes = {});

  int64_t live_rows() const;

  int64_t rows, width, vocab;
  std::vector<float> hidden;  // [rows, width]
  std::vector<float> weight;  // [vocab, width]
  std::vector<float> bias;    // [vocab]
  std::vector<int64_t> labels;
};

struct Expected {
  double loss = 0;
  std::vector<double> log_probs;  // Of each row's label; 0 in ignored rows.
  std::vector<double> grad_input, grad_weight, grad_bias;

  // Adds `scale` times another's grad_weight and grad_bias.
  void Accumulate(const Expected& other, double scale = 1);
};

// The softmax of a row's logits.
std::vector<double> Probabilities(const Problem& problem, int64_t row);

// The mean over live rows of -log p(label), each times its weight if there are any.
Expected CrossEntropyOf(const Problem& problem, std::span<const float> row_weights = {});

// The mean over live rows of KL(teacher || student). The labels are the student's.
Expected KlOf(const Problem& student, const Problem& teacher);

// The mean over pairs of -log sigmoid(beta (chosen - rejected)), of sequences' log-probabilities
// less their references.
Expected DpoOf(const Problem& problem, std::span<const int64_t> offsets,
               std::span<const float> row_references, double beta);

// |actual - scale expected| / |scale expected|; infinite if the sizes differ.
double RelativeError(std::span<const float> actual, std::span<const double> expected,
                     double scale = 1);

}  // namespace lossd::client

#endif  // LOSSD_TESTS_CLIENT_CPP_REFERENCE_H_
