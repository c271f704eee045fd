// The C++ code in the manual runs as it is written. CMakeLists.txt makes the .inc files.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "absl/status/status_macros.h"
#include "lossd/kernels/operators/losses.h"
#include "lossd/tests/client/cpp/fixture.h"
#include "lossd/tests/client/cpp/worker.h"

static_assert(BLOCKS_IN_cpp == 4 && BLOCKS_IN_operators == 1, "each block needs a test here");

namespace lossd::client {
namespace {

absl::Status FollowTheClientsPage(const Worker& worker) {
  const int64_t batch = 3;
  const int64_t length = 5;
  const Problem problem({.rows = batch * length, .ignored = 0});
  const int64_t rows = problem.rows;
  const int64_t width = problem.width;
  const int64_t vocab = problem.vocab;
  const float* w = problem.weight.data();
  const float* x = problem.hidden.data();
  const int64_t* y = problem.labels.data();
  std::vector<float> grad_input(problem.hidden.size(), NAN);
  std::vector<float> grad_weight(problem.weight.size(), NAN);
  float* dx = grad_input.data();
  float* dw = grad_weight.data();
#include "cpp_0.inc"
  EXPECT_GT(result.loss, 0);
  EXPECT_TRUE(std::isfinite(grad_input.back()));

  const std::vector<std::pair<std::string, int64_t>> tokens_and_ids = {{"a", 0}, {"b", 1}};
  const std::vector<int64_t> ones(rows, 1);
  const int64_t* ids = y;
  const int64_t* mask = ones.data();
#include "cpp_1.inc"
  worker.WaitForSequences(batch);

  const std::vector<TensorView> micro_batches = {request.hidden, request.hidden};
  const auto tokens_in_step = static_cast<double>(2 * rows);
  request.grad_input.reset();  // Each micro-batch would have its own.
#include "cpp_2.inc"
  const std::vector<double> of_both(grad_weight.begin(), grad_weight.end());
  std::ranges::fill(grad_weight, NAN);

  const double scale = 4;
  const std::vector<float> halves(rows, 0.5);
  const TensorView row_scales = View(halves);
  {  // Abseil's macros name their variables by the line.
#include "cpp_3.inc"
  }
  EXPECT_LT(RelativeError(grad_weight, of_both), kFloat32Bound);
  return absl::OkStatus();
}

TEST(ManualTest, TheClientsPageRunsAsOneProgram) {
  const Server server;
  setenv("LOSSD_ADDRESS", server.address().c_str(), 1);
  const Worker worker(server.address(), "qwen3-8b", 40);
  EXPECT_THAT(FollowTheClientsPage(worker), Succeeds());
}

TEST(ManualTest, TheOperatorsExampleGivesAJsd) {
  const int64_t rows = 1;
  const int64_t vocab = 2;
  const float log_q[] = {0, -INFINITY};
  const float log_p[] = {-INFINITY, 0};
  float grad[] = {NAN, NAN};
  operators::RowLoss per_row[1];
  operators::LossTotals totals[1];
  const auto device = operators::Device::Cpu();
#include "operators_0.inc"
  ASSERT_THAT(status, Succeeds());
  EXPECT_NEAR(totals->loss, std::log(2), 1e-6);
  EXPECT_NEAR(grad[0], std::log(2) / 2, 1e-6);
}

}  // namespace
}  // namespace lossd::client
