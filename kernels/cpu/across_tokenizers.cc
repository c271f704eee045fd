#include "lossd/kernels/cpu/across_tokenizers.h"

#include <functional>
#include <variant>

namespace lossd::kernels {

void CpuSumClasses(const ClassArgs& args) {
#pragma omp parallel for
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int list = 0; list < args.lists.count; ++list) args.Run(row, list, 0, 1, std::identity());
  }
}

void CpuMatchSpans(const RowFunction& function, const SpanArgs& args) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < args.score.rows; ++row) {
    if (args.spans[row].rows > 0) args.FindLogProb(row, 0, 1, std::identity());
  }
  const auto find_terms = [&]<typename Function>(const Function& chosen) {
    if constexpr (MatchesSpans<Function>) {
      for (int64_t row = 0; row < args.score.rows; ++row)
        args.FindTerm(chosen.measure.formula, row);
    }
  };
  std::visit(find_terms, function);
}

}  // namespace lossd::kernels
