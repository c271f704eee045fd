#ifndef LOSSD_SERVER_DISTRIBUTION_SPEC_H_
#define LOSSD_SERVER_DISTRIBUTION_SPEC_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/operators/losses.h"

namespace lossd::server {

// So that the labels and class weights fit one message, and so does a row.
inline constexpr int64_t kMaxDistributionLength = 1 << 20;
inline constexpr int64_t kMaxBlockRows = 1 << 16;
inline constexpr int64_t kMaxBlockBytes = 15 << 20;

// What the header of a call on full distributions asks for.
struct DistributionSpec {
  // The loss with its options, and no tensors yet.
  std::variant<operators::DivergenceArgs, operators::CrossEntropyArgs> loss;
  // The whole batch's shapes; their data is null.
  kernels::Matrix student;
  std::optional<kernels::Matrix> teacher;
  std::optional<std::vector<int64_t>> labels;
  int64_t ignore_index = -100;
  std::optional<std::vector<float>> class_weights;
  std::map<std::string, double, std::less<>> denominators;  // By their names in the protocol.
  int64_t first_row = 0;
  int64_t end_row = 0;
  int64_t block_rows = 0;
  std::optional<kernels::DType> grad;
  std::optional<kernels::DType> elements;
  std::optional<float> upstream_scale;
  int64_t piece_bytes = 0;

  // Checks everything, and gives `loss` the denominators of the whole batch, since it will see only
  // a block at a time.
  absl::Status Resolve();

  bool is_cross_entropy() const {
    return std::holds_alternative<operators::CrossEntropyArgs>(loss);
  }
  int64_t input_row_bytes() const {
    return student.row_bytes() + (teacher ? teacher->row_bytes() : 0);
  }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DISTRIBUTION_SPEC_H_
