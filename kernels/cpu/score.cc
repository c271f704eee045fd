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
  CpuRow(const ScoreArgs& args, int64_t row)
      : args_(args),
        row_(row),
        student_(args.student + row * args.stride),
        teacher_(kHasTeacher ? args.teacher + row * args.stride : nullptr) {}

  template <Writes kWrites, typename Fn>
  void Visit(Fn fn) {
    VisitRange<kWrites>(0, args_.vocab, fn, fn);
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
    for (int begin = 0; begin < args_.vocab; begin += kBlock) {
      Wide block = wide_empty;
      VisitRange<kWrites>(
          begin, std::min(begin + kBlock, args_.vocab), [&](auto& column) { fn(block, column); },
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
  void Write(Fn fn) {
    Visit<Writes::kStudent>([&](auto& column) { column.student = fn(column); });
    std::fill(student_ + args_.vocab, student_ + args_.stride, 0.f);
    FromFloat(student_, args_.stride, args_.grad_dtype,
              static_cast<std::byte*>(args_.grad) + row_ * args_.stride * SizeOf(args_.grad_dtype));
  }

  void WriteSplit(float scale) {
    Visit<Writes::kStudent>([&](auto& column) { column.student *= scale; });
    std::fill(student_ + args_.vocab, student_ + args_.stride, 0.f);
    StoreSplitRow(student_, {args_.grad, args_.stride}, row_);
  }

 private:
  template <Writes kWrites, typename WideFn, typename TailFn>
  [[gnu::flatten]] void VisitRange(int begin, int end, WideFn wide, TailFn tail) {
    const auto offsets = xsimd::detail::make_sequence_as_batch<Lanes>();
    int first = begin;
    for (; first + kLanes <= end; first += kLanes) {
      Column<Lanes> column = {first, offsets + static_cast<float>(first),
                              Lanes::load_unaligned(student_ + first),
                              kHasTeacher ? Lanes::load_unaligned(teacher_ + first) : Lanes(0.f)};
      wide(column);
      if constexpr (kWrites == Writes::kStudent) column.student.store_unaligned(student_ + first);
      if constexpr (kWrites == Writes::kTeacher) column.teacher.store_unaligned(teacher_ + first);
    }
    for (; first < end; ++first) {
      Column<float> column = {first, static_cast<float>(first), student_[first],
                              kHasTeacher ? teacher_[first] : 0};
      tail(column);
      if constexpr (kWrites == Writes::kStudent) student_[first] = column.student;
      if constexpr (kWrites == Writes::kTeacher) teacher_[first] = column.teacher;
    }
  }

  const ScoreArgs& args_;
  int64_t row_;
  float* student_;
  float* teacher_;
};

template <typename Function>
void ScoreRows(const Function& function, const ScoreArgs& args) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t index = 0; index < args.rows; ++index) {
    CpuRow<Function::kUsesTeacher> row(args, index);
    args.stats[index] = ScoreRow(function, args, ReadRowInputs(args, index), row);
  }
}

}  // namespace

void CpuScore(const RowFunction& function, const ScoreArgs& args) {
  std::visit([&](const auto& chosen) { ScoreRows(chosen, args); }, function);
}

}  // namespace lossd::kernels
