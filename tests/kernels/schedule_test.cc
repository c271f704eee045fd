// A schedule needs no device, so these plan calls of real sizes for a Hopper card.

#include "lossd/kernels/engine/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "lossd/kernels/fusion.h"

namespace lossd::kernels {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kVocab = 128256;
constexpr int64_t kHidden = 4096;
constexpr int64_t kSumBytes = kVocab * kHidden * 4;

// A divergence in bf16, as under autograd.
Shapes Distillation(int64_t rows, bool trainable = true, Arrival upstream = Arrival::kNumber) {
  Shapes shapes = {.wanted = {.grad_input = DType::kBFloat16, .upstream = upstream},
                   .head = {kVocab, kHidden},
                   .input_rows = rows,
                   .rows = rows,
                   .vocab = kVocab,
                   .teacher_hidden = kHidden,
                   .needs_teacher = true,
                   .can_replay = true,
                   .is_cuda = true,
                   .logit_sides = 2,
                   .tile_row_bytes = TileRowBytes(kVocab, true)};
  if (trainable) shapes.wanted.grad_weight = DType::kBFloat16;
  return shapes;
}

int64_t InputBytes(const Shapes& shapes) { return shapes.input_rows * kHidden * 2; }

int64_t GradientBytes(const Shapes& shapes) {
  return InputBytes(shapes) + (shapes.wanted.head() ? kSumBytes / 2 : 0);
}

// With the gradients, which exist only in the backward pass.
int64_t PeakBytes(const Shapes& shapes, const EngineOptions& options = {}) {
  const Schedule schedule = MakeSchedule(shapes, options).value();
  EXPECT_TRUE(options.lends_gradients || !schedule.borrows);
  return schedule.SavedBytes(shapes) +
         std::max(schedule.ForwardBytes(shapes),
                  schedule.BackwardBytes(shapes) + GradientBytes(shapes));
}

TEST(ScheduleTest, TheDefaultKeepsGAndLittleElse) {
  EXPECT_EQ(MakeSchedule(Distillation(8192), {})->route, HeadRoute::kKeep);
  EXPECT_LE(PeakBytes(Distillation(8192)), 3300 * kMiB);
  EXPECT_LE(PeakBytes(Distillation(8192, /*trainable=*/false)), 800 * kMiB);
}

TEST(ScheduleTest, TenTimesTheRowsTakeOnlyGradInputAndOneSumMore) {
  for (const Arrival upstream : {Arrival::kNumber, Arrival::kPerRow}) {
    const Shapes once = Distillation(8192, true, upstream);
    const Shapes tenfold = Distillation(81920, true, upstream);
    EXPECT_LE(PeakBytes(tenfold) - InputBytes(tenfold),
              PeakBytes(once) - InputBytes(once) + kSumBytes);
  }
  const Shapes once = Distillation(8192, false);
  const Shapes tenfold = Distillation(81920, false);
  EXPECT_LE(PeakBytes(tenfold) - InputBytes(tenfold), PeakBytes(once) - InputBytes(once));
}

TEST(ScheduleTest, ACallTakesNoMoreThanItCanUse) {
  EXPECT_LE(PeakBytes(Distillation(16), {1 << 30}) - GradientBytes(Distillation(16)), 16 * kMiB);
  EXPECT_EQ(PeakBytes(Distillation(8192), {int64_t{1} << 34}),
            PeakBytes(Distillation(8192), {int64_t{1} << 40}));
}

TEST(ScheduleTest, EveryWorkspaceIsKeptTo) {
  for (const int64_t rows : {1, 300, 8192, 81920}) {
    for (const Arrival upstream : {Arrival::kNumber, Arrival::kPerRow}) {
      for (const bool trainable : {false, true}) {
        const Shapes shapes = Distillation(rows, trainable, upstream);
        for (int64_t bytes = 32 * kMiB; bytes < 16384 * kMiB; bytes += bytes / 2) {
          EXPECT_LE(PeakBytes(shapes, {bytes}), GradientBytes(shapes) + bytes) << rows << " rows";
          EXPECT_LE(PeakBytes(shapes, {.workspace_bytes = bytes, .lends_gradients = true}),
                    GradientBytes(shapes) + bytes);
        }
      }
    }
  }
}

TEST(ScheduleTest, WithoutRoomForGOrASumItGoesByColumns) {
  EXPECT_EQ(MakeSchedule(Distillation(8192), {372 * kMiB})->route, HeadRoute::kAgainByColumns);
}

TEST(ScheduleTest, LentGradientsSaveAQuarterOfTheSecondProjection) {
  const Schedule schedule =
      MakeSchedule(Distillation(8192), {.workspace_bytes = 372 * kMiB, .lends_gradients = true})
          .value();
  EXPECT_GE(schedule.borrowed_columns + schedule.saved_columns, kVocab / 4);
}

TEST(ScheduleTest, ARefusalNamesAWorkspaceThatDoes) {
  const absl::Status refusal = MakeSchedule(Distillation(8192), {1000}).status();
  ASSERT_TRUE(absl::IsResourceExhausted(refusal));
  int64_t named = 0;
  ASSERT_TRUE(absl::SimpleAtoi(refusal.message().substr(refusal.message().rfind(' ')), &named));
  EXPECT_TRUE(MakeSchedule(Distillation(8192), {named}).ok());
  EXPECT_FALSE(MakeSchedule(Distillation(8192), {named / 2}).ok());
}

}  // namespace
}  // namespace lossd::kernels
