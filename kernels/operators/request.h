#ifndef LOSSD_KERNELS_OPERATORS_REQUEST_H_
#define LOSSD_KERNELS_OPERATORS_REQUEST_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/named_options.h"
#include "lossd/kernels/operators/losses.h"

namespace lossd::operators {

// A loss with its options, and no tensors yet.
using DistributionLoss = std::variant<DivergenceArgs, CrossEntropyArgs>;

// From "jsd", "kl", "tvd" or "cross_entropy"; see kernels::MakeObjective.
absl::StatusOr<DistributionLoss> MakeDistributionLoss(std::string_view name,
                                                      kernels::NamedOptions options);

// A loss on full distributions as a client asks for it, through a server or in process.
struct DistributionRequest {
  DistributionLoss loss;
  // The whole batch's shapes; their data is not looked at.
  kernels::Matrix student;
  std::optional<kernels::Matrix> teacher;
  std::optional<std::vector<int64_t>> labels;
  int64_t ignore_index = -100;
  std::optional<std::vector<float>> class_weights;
  std::map<std::string, double, std::less<>> denominators;  // By their names in the protocol.
  std::optional<DType> grad;
  std::optional<DType> elements;
  std::optional<float> upstream_scale;

  // Checks everything, and gives `loss` the denominators of the whole batch, so that it may be run
  // on a part.
  absl::Status Resolve();

  bool is_cross_entropy() const { return std::holds_alternative<CrossEntropyArgs>(loss); }
};

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_REQUEST_H_
