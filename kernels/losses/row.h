// What a row function is given and what it returns.
//
// A row function scores one row of logits in a few passes over a `Row`, which each back end
// implements. A pass visits every column once, as a Column<F>:
//
// - row.Visit<kWrites>(fn) calls fn(column), and keeps the changes that kWrites names.
// - row.Reduce<kWrites>(accumulator, fn) calls fn(accumulator, column), and merges over the row.
// - row.Write(fn, sums_to_zero) stores fn(column) as the row of G, whose true sum may be known.
// - row.WriteSplit(scale) stores scale * column.student as a row of SplitRows.
//   Either is the last pass, and returns RowStats::grad_excess to the thread that leads.
// - row.Pin<kWrites>(softmax) is told each softmax that the function has found; see tape.h.
//
// An accumulator is a struct of F's alone, with Merge(other) and the alias With<OtherF>.

#ifndef LOSSD_KERNELS_LOSSES_ROW_H_
#define LOSSD_KERNELS_LOSSES_ROW_H_

#include <cstdint>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {

enum class Writes : uint8_t { kNothing, kStudent, kTeacher };

// One column on the GPU; consecutive columns on the CPU.
template <typename F>
struct Column {
  using Lanes = F;

  int first;
  F index;  // Exact, since a vocabulary is smaller than 2^24.
  F student;
  F teacher;

  // These columns' entries of a [vocab] array.
  LOSSD_INLINE F Load(const float* values) const {
    if constexpr (std::is_same_v<F, float>) {
      return values[first];
    } else {
      return F::load_unaligned(values + first);
    }
  }
};

template <typename ColumnReference>
using LanesOf = typename std::remove_cvref_t<ColumnReference>::Lanes;

// Stands for a logit of -inf. It is finite, which keeps 0 * log 0 at its limit, 0.
inline constexpr float kMaskedLogit = -1e30f;

// What a head does after its projection: u = softcap(scale * (z + bias)).
struct LogitMap {
  const float* bias = nullptr;  // [vocab], or null.
  float scale = 1;
  float softcap = 0;  // 0 for none.

  constexpr bool has_unit_slope() const { return scale == 1 && softcap == 0; }
  constexpr bool is_identity() const { return bias == nullptr && has_unit_slope(); }

  template <typename F>
  LOSSD_INLINE F Apply(F z, const Column<F>& column) const {
    return AfterBias(bias != nullptr ? z + column.Load(bias) : z);
  }

  template <typename F>
  LOSSD_INLINE F AfterBias(F biased) const {
    const F u = biased * scale;
    if (softcap != 0) return softcap * Tanh(u * (1 / softcap));
    return Select(u < float{kMaskedLogit}, F(float{kMaskedLogit}), u);  // After a bias of -inf.
  }

  // du/dz, from u.
  template <typename F>
  LOSSD_INLINE F Slope(F u) const {
    if (softcap == 0) return F(scale);
    const F tanh = u * (1 / softcap);
    return scale * (1.f - tanh * tanh);
  }
};

// What a row function found. Entropy is at the function's temperature.
struct RowStats {
  float value = 0;     // The divergence, the cross-entropy or the log-probability.
  float log_prob = 0;  // Of the label.
  float log_sum_exp = 0;
  float entropy = 0;
  float mean_logit = 0;
  float prediction = 0;  // The argmax; the lowest index wins a tie.
  float teacher_prediction = 0;
  float grad_factor = 1;  // The stored row of G, times this, is the true one.
  // How many times too often the stored row's product with the head has the head's mean row.
  float grad_excess = 0;
};

// A row's ExpSum at the function's temperature, where the projection has found it already.
struct KnownSoftmax {
  float max = 0;
  float argmax = 0;
  float rest = 0;
};

// What its span (spans.h) makes of a row's value: of_divergence * divergence + value.
struct SpanTerm {
  float of_divergence = 1;
  float value = 0;
  float slope = 0;  // Of the span's value, by this row's label's log-probability.
};

struct RowTape;

// Rows of logits to score. Pointers are on the device.
struct ScoreArgs {
  int64_t rows = 0;
  int vocab = 0;
  int stride = 0;            // A multiple of 8. Columns from vocab on take no part; G is 0 there.
  float* student = nullptr;  // [rows, stride]; overwritten.
  float* teacher = nullptr;  // [rows, stride], or null; overwritten.
  LogitMap student_map;
  LogitMap teacher_map;
  const int32_t* labels = nullptr;       // [rows], each in [0, vocab), or null.
  const float* class_weights = nullptr;  // [vocab], or null.
  // Both [rows] or both null. If given, G = d(value_weight value + entropy_weight entropy) / dz.
  const float* value_weights = nullptr;
  const float* entropy_weights = nullptr;
  void* grad = nullptr;  // G, [rows, stride], or null for no gradient.
  DType grad_dtype = DType::kFloat32;
  RowStats* stats = nullptr;                // [rows]
  Precision precision = Precision::kExact;  // With kFast, G is SplitRows.

  // [rows] for each side that has logits, or null for all. If given, the logits are mapped already.
  const KnownSoftmax* student_softmax = nullptr;
  const KnownSoftmax* teacher_softmax = nullptr;

  RowTape* tapes = nullptr;              // [rows], or null. Only with `grad`.
  const SpanTerm* span_terms = nullptr;  // [rows], or null.

  constexpr bool is_mapped() const { return student_softmax != nullptr; }

  // Before any pass changes the row.
  LOSSD_INLINE float StudentLogit(int64_t row, int col) const {
    const float z = student[row * stride + col];
    return is_mapped() ? z : student_map.Apply(z, Column<float>{col, 0, 0, 0});
  }
};

// The part of ScoreArgs that is one row's own.
struct RowInputs {
  int label = -1;
  float label_logit = 0;
  float value_weight = 1;
  float entropy_weight = 0;
  bool knows_softmaxes = false;
  KnownSoftmax student_softmax;
  KnownSoftmax teacher_softmax;
  SpanTerm span;
};

// Call before any pass changes the row.
LOSSD_INLINE RowInputs ReadRowInputs(const ScoreArgs& args, int64_t row) {
  RowInputs in;
  if (args.labels != nullptr) {
    in.label = args.labels[row];
    in.label_logit = args.StudentLogit(row, in.label);
  }
  if (args.span_terms != nullptr) in.span = args.span_terms[row];
  if (args.entropy_weights != nullptr) {
    in.value_weight = args.value_weights[row];
    in.entropy_weight = args.entropy_weights[row];
  }
  if (args.student_softmax != nullptr) {
    in.knows_softmaxes = true;
    in.student_softmax = args.student_softmax[row];
    if (args.teacher_softmax != nullptr) in.teacher_softmax = args.teacher_softmax[row];
  }
  return in;
}

// Applies the heads' maps and then `function`.
template <typename Function, typename Row>
LOSSD_INLINE RowStats MapAndScore(const Function& function, const ScoreArgs& args,
                                  const RowInputs& in, Row& row) {
  if (!args.is_mapped() && !args.student_map.is_identity()) {
    row.template Visit<Writes::kStudent>(
        [&](auto& column) { column.student = args.student_map.Apply(column.student, column); });
  }
  if constexpr (Function::kUsesTeacher) {
    if (!args.is_mapped() && !args.teacher_map.is_identity()) {
      row.template Visit<Writes::kTeacher>(
          [&](auto& column) { column.teacher = args.teacher_map.Apply(column.teacher, column); });
    }
  }
  return function(args, in, row);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_ROW_H_
