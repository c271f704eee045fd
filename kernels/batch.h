// What a loss takes besides hidden states, and what it returns besides gradients. All on the host.

#ifndef LOSSD_KERNELS_BATCH_H_
#define LOSSD_KERNELS_BATCH_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lossd::kernels {

using Values = std::variant<std::vector<float>, std::vector<int64_t>>;

// Whether the input of that name is int64, and not float32.
inline bool HoldsIntegers(std::string_view input) {
  return input.ends_with("labels") || input == "sequence_offsets" || input == "desirable" ||
         input == "teacher_top_ids";
}

struct Batch {
  // By the names in docs/losses.md: "labels", "row_weights", "sequence_offsets", ...
  std::map<std::string, Values, std::less<>> inputs;
  // "tokens", "sequences", "nll_tokens" or "label_weight"; "sole" for the only one that applies.
  std::map<std::string, double, std::less<>> denominators;
  int64_t ignore_index = -100;
};

// A mean, in a form that adds up over calls.
struct Metric {
  double sum = 0;
  double count = 0;

  void Add(double value) {
    sum += value;
    count += 1;
  }
};

struct LossResult {
  double loss = 0;
  int64_t live_rows = 0;
  std::map<std::string, Metric> metrics;
  std::map<std::string, Values> per_row;  // 0, or -1 among integers, in ignored rows.
  std::map<std::string, Values> per_sequence;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_BATCH_H_
