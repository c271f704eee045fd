#include "lossd/kernels/operators/cpu/team.h"
#include "lossd/kernels/operators/formulas/cross_entropy.h"
#include "lossd/kernels/operators/formulas/divergence.h"
#include "lossd/kernels/operators/formulas/totals.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators::cpu {
namespace {

template <typename Row, typename Launch>
void RunLoss(const Row& score, const Launch& launch) {
  Team team;
  CountRows(launch, team);
#pragma omp parallel for schedule(guided) if (launch.rows > 1)
  for (int64_t row = 0; row < launch.rows; ++row) launch.per_row[row] = score(launch, row, team);
  SumRows(launch, Row::kHasPredictions, team);
}

}  // namespace

void Run(const DivergenceLaunch& launch, const Measure& measure) {
  WithRowOf(measure, [&](const auto& score) { RunLoss(score, launch); });
}

void Run(const CrossEntropyLaunch& launch) {
  WithRowOf(launch, [&](const auto& score) { RunLoss(score, launch); });
}

}  // namespace lossd::operators::cpu
