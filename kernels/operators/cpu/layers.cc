#include "lossd/kernels/operators/formulas/layers.h"

#include <algorithm>
#include <array>

#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/operators/cpu/team.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators::cpu {
namespace {

template <Gate kGate, size_t kIn>
void RunGlu(const GluLaunch<kIn>& launch) {
  const int64_t pieces = CeilDiv(launch.cols, kPiece);
#pragma omp parallel for
  for (int64_t i = 0; i < launch.rows * pieces; ++i) {
    const int64_t row = i / pieces, col = i % pieces * kPiece;
    Views<kIn> in = launch.in;
    Views<kIn - 1> out = launch.out;
    for (View& view : in) view = view.At(row, col);
    for (View& view : out) view = view.At(row, col);
    Team::Sweep<Pass::kOnly>(in, out, std::min<int64_t>(kPiece, launch.cols - col), NoSum{},
                             [](NoSum&, const auto& cell) { return GluFormula<kGate>{}(cell.in); });
  }
}

View Floats(float* values) { return {.data = reinterpret_cast<std::byte*>(values)}; }

// Writes grad_x for one group's rows, and the group's sums.
void RunDytGroup(const DytBackwardLaunch& launch, int64_t group) {
  const DytGroups& groups = launch.groups;
  const float alpha = Team::Get(launch.alpha, 0);
  float* gamma_sums = launch.workspace + group * launch.hidden;
  float* beta_sums = gamma_sums + groups.beta_offset();
  std::fill_n(gamma_sums, launch.hidden, 0.f);
  std::fill_n(beta_sums, launch.hidden, 0.f);
  double alpha_sum = 0;
  for (int64_t row = group; row < launch.rows; row += groups.count) {
    const Views<5> in = {launch.x.At(row), launch.gamma, launch.grad_y.At(row), Floats(gamma_sums),
                         Floats(beta_sums)};
    const auto of_row = Team::Sweep<Pass::kOnly>(
        in, Views<3>{launch.grad_x.At(row), in[3], in[4]}, launch.hidden, kernels::Sums<float, 1>{},
        [&](auto& sums, const auto& cell) {
          const auto& [x, gamma, grad_y, gamma_sum, beta_sum] = cell.in;
          const auto grad = DytGradients<LanesOf<decltype(cell)>>::At(x, alpha, gamma, grad_y);
          sums.values[0] += grad.alpha;
          return std::array{grad.x, gamma_sum + grad.gamma, beta_sum + grad_y};
        });
    alpha_sum += of_row.values[0];
  }
  launch.workspace[groups.alpha_offset() + group] = alpha_sum;
}

}  // namespace

void Run(const GluLaunch<2>& launch) {
  launch.gate == Gate::kSilu ? RunGlu<Gate::kSilu>(launch) : RunGlu<Gate::kGelu>(launch);
}

void Run(const GluLaunch<3>& launch) {
  launch.gate == Gate::kSilu ? RunGlu<Gate::kSilu>(launch) : RunGlu<Gate::kGelu>(launch);
}

void Run(const DytForwardLaunch& launch) {
  const float alpha = Team::Get(launch.alpha, 0);
#pragma omp parallel for
  for (int64_t row = 0; row < launch.rows; ++row) {
    Team::Sweep<Pass::kOnly>(Views<3>{launch.x.At(row), launch.gamma, launch.beta},
                             Views<1>{launch.y.At(row)}, launch.hidden, NoSum{},
                             [&](NoSum&, const auto& cell) {
                               return std::array{Dyt(cell.in[0], alpha, cell.in[1], cell.in[2])};
                             });
  }
}

void Run(const DytBackwardLaunch& launch) {
  const DytGroups& groups = launch.groups;
  const int count = launch.hidden == 0 ? 0 : groups.count;
#pragma omp parallel for
  for (int group = 0; group < count; ++group) RunDytGroup(launch, group);

  const auto total = [&](int64_t offset, int64_t stride) {
    return Team::Total(count, [&](int64_t i) { return launch.workspace[offset + i * stride]; });
  };
  Team::Set(launch.grad_alpha, 0, total(groups.alpha_offset(), 1));
  for (int col = 0; col < launch.hidden; ++col) {
    Team::Set(launch.grad_gamma, col, total(col, launch.hidden));
    if (launch.grad_beta.data == nullptr) continue;
    Team::Set(launch.grad_beta, col, total(groups.beta_offset() + col, launch.hidden));
  }
}

void Run(const RopeLaunch& launch) {
#pragma omp parallel for collapse(2)
  for (int batch = 0; batch < launch.batch; ++batch) {
    for (int position = 0; position < launch.positions; ++position) {
      const auto rotate = [&](const HeadsView& from, const HeadsView& to, int head) {
        const View x = from.At(batch, position, head), y = to.At(batch, position, head);
        const Views<4> in = {x, x.Skip(launch.half), launch.cos.At(batch, position),
                             launch.sin.At(batch, position)};
        Team::Sweep<Pass::kOnly>(in, Views<2>{y, y.Skip(launch.half)}, launch.half, NoSum{},
                                 [&](NoSum&, const auto& cell) {
                                   const auto& [x1, x2, cos, sin] = cell.in;
                                   return Rotate(x1, x2, cos, launch.direction * sin);
                                 });
      };
      for (int head = 0; head < launch.q_heads; ++head) rotate(launch.q, launch.q_out, head);
      for (int head = 0; head < launch.k_heads; ++head) rotate(launch.k, launch.k_out, head);
    }
  }
}

}  // namespace lossd::operators::cpu
