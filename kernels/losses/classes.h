// A teacher with another vocabulary, whose tokens and the student's fall into shared classes.
//
// A divergence over the classes has the value, and the gradient, of the one over the student's
// vocabulary in which the teacher spreads each class in proportion to the student. So the engine
// makes up that row of teacher logits, and the row functions need not know. It takes two steps, so
// that the two models' own logits can take turns in one place:
//
// 1. Gather: each of the student's tokens gets its class's logit under the teacher.
// 2. Spread: where the student has several tokens in a class, each adds the log of its share.

#ifndef LOSSD_KERNELS_LOSSES_CLASSES_H_
#define LOSSD_KERNELS_LOSSES_CLASSES_H_

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

class BatchReader;

// One model's tokens in the student's classes in which it has several. Their numbers are
// starts [count + 1] and then the tokens, end to end.
struct ClassLists {
  static constexpr int kMaxInShort = 32;

  int count = 0;
  int long_count = 0;  // These come first, and then the others from the longest to the shortest.
  int tokens = 0;
};

struct Classes {
  static constexpr int32_t kNoSource = std::numeric_limits<int32_t>::min();
  static constexpr uint16_t kNoPlace = std::numeric_limits<uint16_t>::max();

  ClassLists teacher;
  ClassLists student;
  std::vector<int32_t> teacher_numbers;
  std::vector<int32_t> student_numbers;
  // For each of the student's tokens, the teacher's only token in its class; or the complement of
  // the first, if there are several; or kNoSource.
  std::vector<int32_t> sources;
  // For each of the student's padded columns, its place among the listed tokens, if that is less
  // than kNoPlace.
  std::vector<uint16_t> places;
  // One that the student has and the teacher lacks, if there is any.
  std::optional<int64_t> not_taught;
};

// Takes classes and teacher_classes. Null unless they are given.
absl::StatusOr<std::shared_ptr<const Classes>> TakeClasses(BatchReader& batch);

// How far the logit of a class is above that of its best token.
LOSSD_INLINE float AboveBest(const ExpSum<float>& sum) { return Log1p(sum.rest) / sum.sharpness; }

// Pointers are on the device in both steps. A method that takes `merge` does one list as one of
// `lanes` threads, whose ExpSums that joins.

// The teacher's logits are transposed, so that tokens which lie in no order are still read in whole
// runs of memory.
struct GatherClassesArgs {
  static constexpr int64_t kRowMultiple = 8;

  ClassLists lists;
  const int32_t* numbers = nullptr;
  const int32_t* sources = nullptr;
  float* logits = nullptr;  // [the teacher's vocabulary, pitch()]; overwritten.
  LogitMap map;
  float sharpness = 1;  // 1 / temperature
  Matrix made_up;

  constexpr int64_t pitch() const { return RoundUp(made_up.rows, kRowMultiple); }
  constexpr const int32_t* tokens() const { return numbers + lists.count + 1; }

  LOSSD_INLINE float Mapped(float logit, int token) const {
    return map.Apply(logit, Column<float>{token, 0, 0, 0});
  }

  // First, for each list: puts the class's logit in the place of its first token's.
  template <typename Merge>
  LOSSD_INLINE void Sum(int64_t row, int list, int lane, int lanes, Merge merge) const {
    const auto place = [&](int at) -> float& { return logits[tokens()[at] * pitch() + row]; };
    const auto logit = [&](int at) { return Mapped(place(at), tokens()[at]); };
    const ExpSum<float> sum =
        merge(ExpSumOver(numbers[list] + lane, numbers[list + 1], lanes, sharpness, logit));
    if (lane == 0) place(numbers[list]) = sum.max + AboveBest(sum);
  }

  // Then, for each of the student's tokens: where its source's logits are, and what to make of one.
  LOSSD_INLINE const float* LogitsOf(int32_t source) const {
    return logits + (source >= 0 ? source : source == Classes::kNoSource ? 0 : ~source) * pitch();
  }
  LOSSD_INLINE float ClassLogit(float logit, int32_t source) const {
    if (source >= 0) return Mapped(logit, source);
    return source == Classes::kNoSource ? float{kMaskedLogit} : logit;
  }
};

struct SpreadClassesArgs {
  ClassLists lists;
  const int32_t* numbers = nullptr;
  const uint16_t* places = nullptr;
  float sharpness = 1;

  // Adds to the row of score.teacher. The caller may have put the first listed tokens' logits in
  // `staged`, where it then finds what is still to be added.
  template <typename Merge>
  LOSSD_INLINE void Spread(const ScoreArgs& score, int64_t row, std::span<float> staged, int list,
                           int lane, int lanes, Merge merge) const {
    const int32_t* const tokens = numbers + lists.count + 1;
    const int begin = numbers[list] + lane, end = numbers[list + 1];
    const auto is_staged = [&](int at) { return at < static_cast<int>(staged.size()); };
    const auto logit = [&](int at) {
      return is_staged(at) ? staged[at] : score.StudentLogit(row, tokens[at]);
    };
    const ExpSum<float> sum = merge(ExpSumOver(begin, end, lanes, sharpness, logit));
    const float above_best = AboveBest(sum);
    for (int at = begin; at < end; at += lanes) {
      const float share = (logit(at) - sum.max) - above_best;
      if (is_staged(at)) {
        staged[at] = share;
      } else {
        score.teacher[row * score.stride + tokens[at]] += share;
      }
    }
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_CLASSES_H_
