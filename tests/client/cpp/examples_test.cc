#include <cmath>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "lossd/tests/client/cpp/child.h"

namespace lossd::client {
namespace {

// The number that ends each line of a program's output.
std::vector<double> NumbersFrom(const char* program) {
  const Server server;
  Child example({program, server.address()});
  std::vector<double> numbers;
  for (std::string line; !(line = example.ReadLine()).empty();) {
    numbers.push_back(std::stod(line.substr(line.rfind(' '))));
  }
  EXPECT_EQ(example.Wait(), 0);
  return numbers;
}

TEST(ExamplesTest, TrainHeadLearns) {
  const std::vector<double> losses = NumbersFrom(LOSSD_TRAIN_HEAD);
  ASSERT_EQ(losses.size(), 10);
  EXPECT_NEAR(losses[0], std::log(100), 1e-4);  // Its weight starts at zero.
  for (size_t step = 1; step < losses.size(); ++step) EXPECT_LT(losses[step], losses[step - 1]);
  EXPECT_LT(losses.back(), losses[0] / 4);
}

TEST(ExamplesTest, RawCallGivesCrossEntropyAndItsGradient) {
  const std::vector<double> numbers = NumbersFrom(LOSSD_RAW_CALL);
  ASSERT_EQ(numbers.size(), 3);
  // The logits are 1, 2 and 3, and the label is the last.
  const double sum = std::exp(1) + std::exp(2) + std::exp(3);
  EXPECT_NEAR(numbers[0], std::log(sum) - 3, 1e-5);
  EXPECT_NEAR(numbers[1], -std::exp(2) / sum, 1e-5);
  EXPECT_NEAR(numbers[2], -std::exp(1) / sum, 1e-5);
}

}  // namespace
}  // namespace lossd::client
