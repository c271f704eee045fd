// A teacher with another vocabulary, whose tokens and the student's fall into shared classes.
//
// A divergence over the classes has the value, and the gradient, of the one over the student's
// vocabulary in which the teacher spreads each class in proportion to the student. So the engine
// makes up that row of teacher logits, and the row functions need not know. It takes two steps, so
// that the two models' own logits can take turns in one place:
//
// 1. Gather: each class's logit under the teacher goes to the class's home, which is the student's
//    first token in it.
// 2. Spread: where the student has more tokens in a class, they share that logit.

#ifndef LOSSD_KERNELS_LOSSES_CLASSES_H_
#define LOSSD_KERNELS_LOSSES_CLASSES_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

class BatchReader;

// One model's tokens in some of the classes, as a part of Classes::numbers.
struct ClassLists {
  static constexpr int kMaxInShort = 32;

  int64_t offset = 0;  // Of homes [count], starts [count + 1] and the tokens, end to end.
  int count = 0;
  int short_count = 0;  // These come first. Each kind is in the order of its homes.
};

struct Classes {
  std::vector<int32_t> numbers;
  ClassLists teacher;  // For each class that the student has.
  ClassLists student;  // For each in which it has several tokens.
  // One that the student has and the teacher lacks, if there is any.
  std::optional<int64_t> not_taught;
};

// Takes classes and teacher_classes, if given.
absl::StatusOr<std::optional<Classes>> TakeClasses(BatchReader& batch);

// One of the two steps. Pointers are on the device.
struct ClassArgs {
  bool spreads = false;
  ClassLists lists;
  const int32_t* numbers = nullptr;
  int64_t rows = 0;
  const float* logits = nullptr;  // The teacher's to gather, and the student's to spread.
  int64_t logit_stride = 0;
  LogitMap map;
  float sharpness = 1;       // 1 / temperature
  float* made_up = nullptr;  // [rows, stride]
  int64_t stride = 0;

  // Does one class of one row, as one of `lanes` threads. `merge` joins their ExpSums, and is a
  // barrier.
  template <typename Merge>
  LOSSD_INLINE void Run(int64_t row, int list, int lane, int lanes, Merge merge) const {
    const int32_t* const homes = numbers + lists.offset;
    const int32_t* const starts = homes + lists.count;
    const int32_t* const tokens = starts + lists.count + 1;
    const int begin = starts[list] + lane, end = starts[list + 1];
    float* const out = made_up + row * stride;
    const auto logit = [&](int at) {
      return map.Apply(logits[row * logit_stride + tokens[at]], Column<float>{tokens[at], 0, 0, 0});
    };

    const float gathered = spreads ? out[homes[list]] : 0;  // Before another lane overwrites it.
    const ExpSum<float> sum = merge(ExpSumOver(begin, end, lanes, sharpness, logit));
    const float above_max = sum.rest == 0 ? 0 : Log1p(sum.rest) / sharpness;
    if (!spreads) {
      if (lane == 0) out[homes[list]] = begin < end ? sum.max + above_max : kMaskedLogit;
      return;
    }
    for (int at = begin; at < end; at += lanes) {
      out[tokens[at]] = gathered + ((logit(at) - sum.max) - above_max);
    }
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_CLASSES_H_
