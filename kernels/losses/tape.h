// Any row function, on a part of the vocabulary alone.
//
// A column of G depends on the rest of its row only through the function's merges. Once those are
// on a tape, the same function can make any columns of G from just their logits. So a head's
// gradient can be formed a few of its rows at a time, with no room for all of G or for a float32
// sum.

#ifndef LOSSD_KERNELS_LOSSES_TAPE_H_
#define LOSSD_KERNELS_LOSSES_TAPE_H_

#include <cstdint>
#include <cstring>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

struct RowTape {
  RowInputs in;
  float merges[20];  // One accumulator after another. The cosine in fp16 takes the most, 17.
};

// Returns where the next one goes.
template <typename Accumulator>
LOSSD_INLINE float* Record(const Accumulator& merged, float* cursor) {
  memcpy(cursor, &merged, sizeof(merged));
  return cursor + sizeof(merged) / sizeof(float);
}

// Makes some columns of G again. Pointers are on the device.
struct ReplayArgs {
  // Its logits and G hold only those columns, and its stride is theirs. Of its stats, only the
  // grad_factor counts. Not for Precision::kFast.
  ScoreArgs score;
  Range columns;  // They begin at a multiple of 64.
};

// Passes everything on to a back end's row, and writes each merge at `cursor` unless that is null.
template <typename Row>
struct RecordingRow {
  Row& row;
  float* cursor;

  template <Writes kWrites, typename Fn>
  LOSSD_INLINE void Visit(Fn fn) {
    row.template Visit<kWrites>(fn);
  }

  template <Writes kWrites, typename Accumulator, typename Fn>
  LOSSD_INLINE Accumulator Reduce(const Accumulator& empty, Fn fn) {
    const Accumulator merged = row.template Reduce<kWrites>(empty, fn);
    if (cursor != nullptr) cursor = Record(merged, cursor);
    return merged;
  }

  template <typename Fn>
  LOSSD_INLINE float Write(Fn fn, bool sums_to_zero) {
    return row.Write(fn, sums_to_zero);
  }

  LOSSD_INLINE float WriteSplit(float scale) { return row.WriteSplit(scale); }

  template <Writes>
  LOSSD_INLINE void Pin(const Softmax& /*softmax*/) {}
};

// Visits some columns of a row, and reads each merge from `cursor`.
template <typename Row>
struct ReplayingRow : RecordingRow<Row> {
  template <Writes kWrites, typename Accumulator, typename Fn>
  LOSSD_INLINE Accumulator Reduce(Accumulator merged, Fn fn) {
    if constexpr (kWrites != Writes::kNothing) {
      this->template Visit<kWrites>([&](auto& column) {
        typename Accumulator::template With<LanesOf<decltype(column)>> unused = {};
        fn(unused, column);
      });
    }
    memcpy(static_cast<void*>(&merged), this->cursor, sizeof(merged));
    this->cursor += sizeof(merged) / sizeof(float);
    return merged;
  }

  // A logit that is projected again may differ by a rounding. The largest must not, since the tape
  // knows its probability to far less than that when it is near 1.
  template <Writes kWrites>
  LOSSD_INLINE void Pin(const Softmax& softmax) {
    this->template Visit<kWrites>([&](auto& column) {
      using F = LanesOf<decltype(column)>;
      F& logit = kWrites == Writes::kStudent ? column.student : column.teacher;
      logit =
          Select((column.index == softmax.argmax) | (logit > softmax.max), F(softmax.max), logit);
    });
  }
};

// Scores row `index` of args. One of the threads that share the row `leads`, and writes the
// results.
template <typename Function, typename Row>
LOSSD_INLINE void ScoreRow(const Function& function, const ScoreArgs& args, int64_t index,
                           const RowInputs& in, Row& row, bool leads) {
  RecordingRow<Row> recording = {row, nullptr};
  if (leads && args.tapes != nullptr) {
    args.tapes[index].in = in;
    recording.cursor = args.tapes[index].merges;
  }
  const RowStats stats = MapAndScore(function, args, in, recording);
  if (leads) args.stats[index] = stats;
}

// Likewise, for the columns that `row` has.
template <typename Function, typename Row>
LOSSD_INLINE void ReplayRow(const Function& function, const ScoreArgs& args, int64_t index,
                            Row& row, bool leads) {
  ReplayingRow<Row> replaying = {{row, args.tapes[index].merges}};
  const RowInputs in = args.tapes[index].in;
  const float factor = MapAndScore(function, args, in, replaying).grad_factor;
  if (leads) args.stats[index].grad_factor = factor;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_TAPE_H_
