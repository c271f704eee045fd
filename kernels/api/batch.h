// What a loss takes besides hidden states, and what it returns besides gradients. All on the host.

#ifndef LOSSD_KERNELS_API_BATCH_H_
#define LOSSD_KERNELS_API_BATCH_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace lossd::kernels {

using Values = std::variant<std::vector<float>, std::vector<int64_t>>;

// Whether the input of that name is int64, and not float32.
inline bool HoldsIntegers(std::string_view input) {
  return input.ends_with("labels") || input == "sequence_offsets" || input == "desirable" ||
         input == "teacher_top_ids" || input.ends_with("classes") || input == "span_positions";
}

struct Batch {
  // By the names in docs/losses.md: "labels", "row_weights", "sequence_offsets", ...
  std::map<std::string, Values, std::less<>> inputs;
  // "tokens", "sequences", "nll_tokens" or "label_weight"; "sole" for the only one that applies.
  std::map<std::string, double, std::less<>> denominators;
  int64_t ignore_index = -100;

  // That input, or null if it is not given in that type.
  template <typename T>
  std::vector<T>* Find(std::string_view name) {
    const auto found = inputs.find(name);
    return found == inputs.end() ? nullptr : std::get_if<std::vector<T>>(&found->second);
  }

  // Fills in what a caller may leave to be understood in a loss on sequences: that `rows` are that
  // many equal `sequences`, unless there are offsets; and that one kl_baseline is for all.
  void ImplySequences(int64_t rows, std::optional<int64_t> sequences) {
    if (sequences && !inputs.contains("sequence_offsets")) {
      std::vector<int64_t> offsets = {0};
      for (int64_t i = 1; i <= *sequences; ++i) offsets.push_back(rows / *sequences * i);
      inputs["sequence_offsets"] = std::move(offsets);
    }
    std::vector<float>* baseline = Find<float>("kl_baseline");
    const std::vector<int64_t>* offsets = Find<int64_t>("sequence_offsets");
    if (baseline == nullptr || offsets == nullptr || baseline->size() != 1) return;
    baseline->resize(std::max<size_t>(offsets->size(), 1) - 1, float{baseline->front()});
  }
};

// A mean, in a form that adds up over calls.
struct Metric {
  double sum = 0;
  double count = 0;

  void Add(double value) {
    sum += value;
    count += 1;
  }

  double mean() const { return count == 0 ? 0 : sum / count; }
};

struct LossResult {
  double loss = 0;
  int64_t live_rows = 0;
  std::map<std::string, Metric> metrics;
  std::map<std::string, Values> per_row;  // 0, or -1 among integers, in ignored rows.
  std::map<std::string, Values> per_sequence;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_API_BATCH_H_
