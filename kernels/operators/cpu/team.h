// The Team of formulas/cell.h on the CPU: one thread, which widens a piece of a row to float32,
// walks it in SIMD lanes, and rounds the results.

#ifndef LOSSD_KERNELS_OPERATORS_CPU_TEAM_H_
#define LOSSD_KERNELS_OPERATORS_CPU_TEAM_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/operators/formulas/cell.h"
#include "lossd/kernels/operators/launch.h"
#include "xsimd/xsimd.hpp"

namespace lossd::operators::cpu {

using Lanes = xsimd::batch<float>;

// Sums start afresh with each piece, so that a large sum does not swallow small terms.
inline constexpr int kPiece = 1024;

class Team {
 public:
  static bool leads() { return true; }

  static float Get(View view, int64_t i) {
    float value;
    kernels::ToFloat(view.Skip(i).data, 1, view.dtype, &value);
    return value;
  }

  static void Set(View view, int64_t i, float value) {
    kernels::FromFloat(&value, 1, view.dtype, view.Skip(i).data);
  }

  template <typename Fn>
  static double Total(int64_t count, Fn fn) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += fn(i);
    return total;
  }

  // Here an input may be null too, and is then 0.
  template <Pass, size_t kIn, size_t kOut, typename Accumulator, typename Fn>
  static Accumulator Sweep(const Views<kIn>& in, const Views<kOut>& out, int count,
                           const Accumulator& empty, Fn fn) {
    if constexpr (std::is_empty_v<Accumulator>) {
      NoSum none;
      for (int begin = 0; begin < count; begin += kPiece) {
        SweepPiece(in, out, begin, std::min(kPiece, count - begin), none, none, fn);
      }
      return empty;
    } else {
      using Wide = typename Accumulator::template With<Lanes>;
      constexpr size_t kFields = sizeof(Accumulator) / sizeof(float);
      std::array<Lanes, kFields> fields;
      std::ranges::copy(std::bit_cast<std::array<float, kFields>>(empty), fields.begin());
      const auto wide_empty = std::bit_cast<Wide>(fields);
      Wide total = wide_empty;
      Accumulator merged = empty;
      for (int begin = 0; begin < count; begin += kPiece) {
        Wide piece = wide_empty;
        SweepPiece(in, out, begin, std::min(kPiece, count - begin), piece, merged, fn);
        total.Merge(piece);
      }
      fields = std::bit_cast<decltype(fields)>(total);
      for (size_t lane = 0; lane < Lanes::size; ++lane) {
        std::array<float, kFields> one;
        std::ranges::transform(fields, one.begin(), [&](Lanes field) { return field.get(lane); });
        merged.Merge(std::bit_cast<Accumulator>(one));
      }
      return merged;
    }
  }

 private:
  template <size_t kIn, size_t kOut, typename Wide, typename Narrow, typename Fn>
  [[gnu::flatten]] static void SweepPiece(const Views<kIn>& in, const Views<kOut>& out, int begin,
                                          int count, Wide& wide, Narrow& narrow, Fn fn) {
    std::array<std::array<float, kPiece>, kIn> inputs;
    std::array<std::array<float, kPiece>, kOut> outputs;
    for (size_t i = 0; i != kIn; ++i) {
      if (in[i].data == nullptr) {
        std::fill_n(inputs[i].begin(), count, 0.f);
      } else {
        kernels::ToFloat(in[i].Skip(begin).data, count, in[i].dtype, inputs[i].data());
      }
    }

    constexpr int kLanes = Lanes::size;
    const auto offsets = xsimd::detail::make_sequence_as_batch<Lanes>();
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) {
      Cell<Lanes, kIn> cell = {begin + at, offsets + static_cast<float>(begin + at)};
      for (size_t i = 0; i != kIn; ++i) cell.in[i] = Lanes::load_unaligned(&inputs[i][at]);
      const std::array<Lanes, kOut> results = fn(wide, cell);
      for (size_t i = 0; i != kOut; ++i) results[i].store_unaligned(&outputs[i][at]);
    }
    for (; at < count; ++at) {
      Cell<float, kIn> cell = {begin + at, static_cast<float>(begin + at)};
      for (size_t i = 0; i != kIn; ++i) cell.in[i] = inputs[i][at];
      const std::array<float, kOut> results = fn(narrow, cell);
      for (size_t i = 0; i != kOut; ++i) outputs[i][at] = results[i];
    }

    for (size_t i = 0; i != kOut; ++i) {
      if (out[i].data == nullptr) continue;
      kernels::FromFloat(outputs[i].data(), count, out[i].dtype, out[i].Skip(begin).data);
    }
  }
};

}  // namespace lossd::operators::cpu

#endif  // LOSSD_KERNELS_OPERATORS_CPU_TEAM_H_
