#include "lossd/kernels/cpu/teacher_rows.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "lossd/kernels/cpu/convert.h"

namespace lossd::kernels {

void CpuNormalize(const NormalizeArgs& args) {
  const int64_t cols = args.rows.cols;
#pragma omp parallel for
  for (int64_t row = 0; row < args.rows.rows; ++row) {
    void* const data = args.rows.Rows(row, 1).data;
    std::vector<float> x(cols);
    ToFloat(data, cols, args.rows.dtype, x.data());
    const auto mean = [&](double sum) {
      return static_cast<float>(sum / static_cast<double>(cols));
    };
    const float center = args.Center(mean(std::accumulate(x.begin(), x.end(), 0.0)));
    for (float& value : x) value -= center;
    const float scale = args.Scale(mean(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)));
    for (int64_t col = 0; col < cols; ++col) x[col] = args.Finish(x[col] * scale, col);
    FromFloat(x.data(), cols, args.rows.dtype, data);
  }
}

void CpuSpreadTail(const SpreadTailArgs& args) {
#pragma omp parallel for
  for (int64_t row = 0; row < args.score.rows; ++row) {
    const std::span<float> out(args.score.teacher + row * args.score.stride, args.score.vocab);
    const auto set_top = [&](auto logit) {
      for (int64_t i = row * args.k; i < (row + 1) * args.k; ++i) {
        if (args.ids[i] >= 0) out[args.ids[i]] = logit(i);
      }
    };
    for (int col = 0; col < args.score.vocab; ++col) out[col] = args.score.StudentLogit(row, col);
    set_top([](int64_t) { return -INFINITY; });
    float max = -FLT_MAX;
    for (const float logit : out) max = std::max(max, logit);
    double sum = 0;
    for (const float logit : out) sum += std::exp((logit - max) / args.temperature);
    const float shift = args.TailShift(row, static_cast<float>(sum));
    for (float& logit : out) logit = (logit - max) + shift;
    set_top([&](int64_t i) { return args.logits[i]; });
  }
}

}  // namespace lossd::kernels
