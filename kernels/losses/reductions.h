// Sums, maxima and softmax normalisers over a row.

#ifndef LOSSD_KERNELS_LOSSES_REDUCTIONS_H_
#define LOSSD_KERNELS_LOSSES_REDUCTIONS_H_

#include <array>
#include <cfloat>
#include <cstddef>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

template <typename F, size_t kCount>
struct Sums {
  template <typename G>
  using With = Sums<G, kCount>;

  std::array<F, kCount> values;

  LOSSD_INLINE void Merge(const Sums& other) {
    for (size_t i = 0; i < kCount; ++i) values[i] += other.values[i];
  }
};

// The sums over the row of the kCount terms that terms(column) returns as a std::array.
template <size_t kCount, Writes kWrites = Writes::kNothing, typename Row, typename Terms>
LOSSD_INLINE std::array<float, kCount> Sum(Row& row, Terms terms) {
  const auto add = [&](auto& sums, auto& column) { sums.Merge({terms(column)}); };
  return row.template Reduce<kWrites>(Sums<float, kCount>{}, add).values;
}

template <typename F>
struct Largest {
  template <typename G>
  using With = Largest<G>;

  F value;

  LOSSD_INLINE void Merge(const Largest& other) { value = Max(other.value, value); }
};

template <typename Row, typename Term>
LOSSD_INLINE float MaxAbs(Row& row, Term term) {
  const auto add = [&](auto& largest, auto& column) { largest.Merge({Abs(term(column))}); };
  return row.template Reduce<Writes::kNothing>(Largest<float>{0}, add).value;
}

// Finds the maximum, its place and the sum of exponentials in one pass. The maximum's own term, 1,
// is kept out of the sum, so that a probability near 1 still knows how far from 1 it is.
template <typename F>
struct ExpSum {
  template <typename G>
  using With = ExpSum<G>;

  F sharpness;  // 1 / temperature
  F max = F(-FLT_MAX);
  F argmax = F(0.f);
  F rest = F(0.f);  // The sum of exp((u - max) * sharpness) over all the other columns.

  // Columns must come in rising order.
  LOSSD_INLINE void Add(F logit, F index) {
    const auto higher = logit > max;
    const F ratio = Exp(-Abs(logit - max), sharpness);
    rest = Select(higher, ratio, F(1.f)) * rest + ratio;
    argmax = Select(higher, index, argmax);
    max = Max(logit, max);
  }

  LOSSD_INLINE void Merge(const ExpSum& other) {
    const auto higher = (other.max > max) | ((other.max == max) & (other.argmax < argmax));
    const F ratio = Exp(-Abs(other.max - max), sharpness);
    rest = Select(higher, other.rest, rest) + (1.f + Select(higher, rest, other.rest)) * ratio;
    argmax = Select(higher, other.argmax, argmax);
    max = Max(other.max, max);
  }
};

// Of logit(at) for at = begin, begin + step and so on, below end. A part starts afresh every few
// terms, so that a large sum does not swallow small ones.
template <typename Logit>
LOSSD_INLINE ExpSum<float> ExpSumOver(int begin, int end, int step, float sharpness, Logit logit) {
  constexpr int kTermsInPart = 256;
  ExpSum<float> sum = {sharpness};
  for (int first = begin; first < end; first += kTermsInPart * step) {
    ExpSum<float> part = {sharpness, logit(first), static_cast<float>(first)};
    for (int at = first + step; at < end && at < first + kTermsInPart * step; at += step) {
      part.Add(logit(at), static_cast<float>(at));
    }
    if (first > begin) part.Merge(sum);
    sum = part;
  }
  return sum;
}

// softmax(u * sharpness) of one row.
struct Softmax {
  float sharpness;
  float max;
  float argmax;
  float log_sum;

  LOSSD_INLINE explicit Softmax(const ExpSum<float>& sum)
      : sharpness(sum.sharpness), max(sum.max), argmax(sum.argmax), log_sum(Log1p(sum.rest)) {}

  template <typename F>
  LOSSD_INLINE F LogProb(F logit) const {
    return (logit - max) * sharpness - log_sum;
  }

  // The label's logit was mapped apart from the row's, so it may differ from max by a rounding.
  LOSSD_INLINE float LabelLogProb(const RowInputs& in) const {
    return static_cast<float>(in.label) == argmax ? -log_sum : LogProb(in.label_logit);
  }

  LOSSD_INLINE float LogSumExp() const { return max * sharpness + log_sum; }
};

template <typename Row>
LOSSD_INLINE Softmax StudentSoftmax(Row& row, float sharpness) {
  const auto add = [](auto& sum, auto& column) { sum.Add(column.student, column.index); };
  const Softmax softmax(row.template Reduce<Writes::kNothing>(ExpSum<float>{sharpness}, add));
  row.template Pin<Writes::kStudent>(softmax);
  return softmax;
}

LOSSD_INLINE ExpSum<float> SumOf(const KnownSoftmax& known, float sharpness) {
  return {sharpness, known.max, known.argmax, known.rest};
}

// At the function's own temperature, where the projection may have found it.
template <typename Row>
LOSSD_INLINE Softmax StudentSoftmax(const RowInputs& in, Row& row, float sharpness) {
  if (!in.knows_softmaxes) return StudentSoftmax(row, sharpness);
  const Softmax softmax(SumOf(in.student_softmax, sharpness));
  row.template Pin<Writes::kStudent>(softmax);
  return softmax;
}

template <typename F>
struct ExpSumPair {
  template <typename G>
  using With = ExpSumPair<G>;

  ExpSum<F> student;
  ExpSum<F> teacher;

  LOSSD_INLINE void Merge(const ExpSumPair& other) {
    student.Merge(other.student);
    teacher.Merge(other.teacher);
  }
};

struct SoftmaxPair {
  Softmax student;
  Softmax teacher;
};

template <typename Row>
LOSSD_INLINE SoftmaxPair BothSoftmaxes(const RowInputs& in, Row& row, float sharpness) {
  const auto add = [](auto& sums, auto& column) {
    sums.student.Add(column.student, column.index);
    sums.teacher.Add(column.teacher, column.index);
  };
  const ExpSumPair<float> sums =
      in.knows_softmaxes
          ? ExpSumPair<float>{SumOf(in.student_softmax, sharpness),
                              SumOf(in.teacher_softmax, sharpness)}
          : row.template Reduce<Writes::kNothing>(ExpSumPair<float>{{sharpness}, {sharpness}}, add);
  const SoftmaxPair both = {Softmax(sums.student), Softmax(sums.teacher)};
  row.template Pin<Writes::kStudent>(both.student);
  row.template Pin<Writes::kTeacher>(both.teacher);
  return both;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_REDUCTIONS_H_
