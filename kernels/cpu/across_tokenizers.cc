#include "lossd/kernels/cpu/across_tokenizers.h"

#include <algorithm>
#include <functional>
#include <variant>

namespace lossd::kernels {

void CpuGatherClasses(const GatherClassesArgs& args) {
  constexpr int64_t kColumns = 64;  // Whose sources stay in the cache from row to row.
  const Matrix& out = args.made_up;
#pragma omp parallel for schedule(dynamic, 16)
  for (int list = 0; list < args.lists.count; ++list) {
    for (int64_t row = 0; row < out.rows; ++row) args.Sum(row, list, 0, 1, std::identity());
  }
#pragma omp parallel for
  for (int64_t first = 0; first < out.cols; first += kColumns) {
    for (int64_t row = 0; row < out.rows; ++row) {
      auto* const made_up = static_cast<float*>(out.Rows(row, 1).data);
      for (int64_t col = first; col < std::min(first + kColumns, out.cols); ++col) {
        made_up[col] = args.ClassLogit(args.LogitsOf(args.sources[col])[row], args.sources[col]);
      }
    }
  }
}

void CpuSpreadClasses(const RowFunction& function, const AcrossArgs& args) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < args.score.rows; ++row) {
    for (int list = 0; list < args.classes.lists.count; ++list) {
      args.classes.Spread(args.score, row, {}, list, 0, 1, std::identity());
    }
    if (args.spans[row].rows > 0) args.KeepLogProb(row, args.Untempered(row, 0, 1));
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
