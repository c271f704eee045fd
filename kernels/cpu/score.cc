#include "lossd/kernels/cpu/score.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <variant>

#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/cpu/split_gemm.h"
#include "xsimd/xsimd.hpp"

namespace lossd::kernels {
namespace {

using Lanes = xsimd::batch<float>;
constexpr int kLanes = Lanes::size;

// Sums start afresh after this many columns, so that a large sum does not swallow small terms.
constexpr int kBlock = 1024;

// The Row of losses/row.h.
template <bool kHasTeacher>
class CpuRow {
 public:
  // args holds those columns alone.
  CpuRow(const ScoreArgs& args, int64_t row, Range columns)
      : args_(args),
        row_(row),
        first_(static_cast<int>(columns.begin)),
        count_(static_cast<int>(columns.size())),
        student_(args.student + row * args.stride),
        teacher_(kHasTeacher ? args.teacher + row * args.stride : nullptr) {}

  template <Writes kWrites, typename Fn>
  void Visit(Fn fn) {
    VisitRange<kWrites>(0, count_, fn, fn);
  }

  template <Writes kWrites, typename Accumulator, typename Fn>
  Accumulator Reduce(const Accumulator& empty, Fn fn) {
    using Wide = typename Accumulator::template With<Lanes>;
    constexpr size_t kFields = sizeof(Accumulator) / sizeof(float);
    using Fields = std::array<float, kFields>;
    using WideFields = std::array<Lanes, kFields>;

    WideFields fields;
    std::ranges::copy(std::bit_cast<Fields>(empty), fields.begin());
    const auto wide_empty = std::bit_cast<Wide>(fields);
    Wide total = wide_empty;
    Accumulator tail = empty;
    for (int begin = 0; begin < count_; begin += kBlock) {
      Wide block = wide_empty;
      VisitRange<kWrites>(
          begin, std::min(begin + kBlock, count_), [&](auto& column) { fn(block, column); },
          [&](auto& column) { fn(tail, column); });
      total.Merge(block);
    }

    fields = std::bit_cast<WideFields>(total);
    for (int lane = 0; lane < kLanes; ++lane) {
      Fields one;
      std::ranges::transform(fields, one.begin(), [&](Lanes field) { return field.get(lane); });
      tail.Merge(std::bit_cast<Accumulator>(one));
    }
    return tail;
  }

  template <typename Fn>
  float Write(Fn fn, bool sums_to_zero) {
    Visit<Writes::kStudent>([&](auto& column) { column.student = fn(column); });
    std::fill(student_ + count_, student_ + args_.stride, 0.f);
    const int64_t size = SizeOf(args_.grad_dtype);
    std::byte* const out = static_cast<std::byte*>(args_.grad) + row_ * args_.stride * size;
    FromFloat(student_, args_.stride, args_.grad_dtype, out);
    const float share = sums_to_zero ? 0 : 1;
    double excess = 0;
    std::array<float, kBlock> rounded;
    for (int begin = 0; begin < args_.stride; begin += kBlock) {
      const int count = std::min(kBlock, args_.stride - begin);
      ToFloat(out + begin * size, count, args_.grad_dtype, rounded.data());
      Lanes block = 0.f;
      for (int at = 0; at < count; at += kLanes) {
        block += Lanes::load_unaligned(&rounded[at]) -
                 share * Lanes::load_unaligned(student_ + begin + at);
      }
      excess += xsimd::reduce_add(block);
    }
    return static_cast<float>(excess);
  }

  float WriteSplit(float scale) {
    Visit<Writes::kStudent>([&](auto& column) { column.student *= scale; });
    std::fill(student_ + count_, student_ + args_.stride, 0.f);
    return -StoreSplitRow(student_, {args_.grad, args_.stride}, row_);
  }

 private:
  template <Writes kWrites, typename WideFn, typename TailFn>
  [[gnu::flatten]] void VisitRange(int begin, int end, WideFn wide, TailFn tail) {
    const auto offsets = xsimd::detail::make_sequence_as_batch<Lanes>();
    int at = begin;
    for (; at + kLanes <= end; at += kLanes) {
      Column<Lanes> column = {first_ + at, offsets + static_cast<float>(first_ + at),
                              Lanes::load_unaligned(student_ + at),
                              kHasTeacher ? Lanes::load_unaligned(teacher_ + at) : Lanes(0.f)};
      wide(column);
      if constexpr (kWrites == Writes::kStudent) column.student.store_unaligned(student_ + at);
      if constexpr (kWrites == Writes::kTeacher) column.teacher.store_unaligned(teacher_ + at);
    }
    for (; at < end; ++at) {
      Column<float> column = {first_ + at, static_cast<float>(first_ + at), student_[at],
                              kHasTeacher ? teacher_[at] : 0};
      tail(column);
      if constexpr (kWrites == Writes::kStudent) student_[at] = column.student;
      if constexpr (kWrites == Writes::kTeacher) teacher_[at] = column.teacher;
    }
  }

  const ScoreArgs& args_;
  int64_t row_;
  int first_;
  int count_;
  float* student_;
  float* teacher_;
};

template <typename Function>
void ScoreRows(const Function& function, const ScoreArgs& args) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t index = 0; index < args.rows; ++index) {
    CpuRow<Function::kUsesTeacher> row(args, index, {0, args.vocab});
    ScoreRow(function, args, index, ReadRowInputs(args, index), row, /*leads=*/true);
  }
}

template <typename Function>
void ReplayRows(const Function& function, const ReplayArgs& args) {
#pragma omp parallel for
  for (int64_t index = 0; index < args.score.rows; ++index) {
    CpuRow<Function::kUsesTeacher> row(args.score, index, args.columns);
    ReplayRow(function, args.score, index, row, /*leads=*/true);
  }
}

}  // namespace

void CpuScore(const RowFunction& function, const ScoreArgs& args) {
  std::visit([&](const auto& chosen) { ScoreRows(chosen, args); }, function);
}

void CpuReplay(const RowFunction& function, const ReplayArgs& args) {
  std::visit([&](const auto& chosen) { ReplayRows(chosen, args); }, function);
}

}  // namespace lossd::kernels
