// Checks of a loss's options. Each names the option, its value and what is allowed.

#ifndef LOSSD_KERNELS_LOSSES_OPTIONS_H_
#define LOSSD_KERNELS_LOSSES_OPTIONS_H_

#include <cmath>
#include <initializer_list>
#include <span>
#include <string_view>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace lossd::kernels {

inline absl::Status FirstError(std::initializer_list<absl::Status> checks) {
  for (const absl::Status& check : checks) {
    if (!check.ok()) return check;
  }
  return absl::OkStatus();
}

inline absl::Status CheckNumber(std::string_view name, double value, bool ok,
                                std::string_view allowed) {
  if (ok && std::isfinite(static_cast<float>(value))) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %g, but must be %s", name, value, allowed));
}

inline absl::Status CheckFinite(std::string_view name, double value) {
  return CheckNumber(name, value, true, "finite");
}

inline absl::Status CheckPositive(std::string_view name, double value) {
  return CheckNumber(name, value, value > 0, "finite and above 0");
}

inline absl::Status CheckNotNegative(std::string_view name, double value) {
  return CheckNumber(name, value, value >= 0, "finite and at least 0");
}

inline absl::Status CheckFraction(std::string_view name, double value) {
  return CheckNumber(name, value, value >= 0 && value <= 1, "in [0, 1]");
}

inline absl::Status CheckTemperature(double value) {
  return CheckNumber("temperature", value, value >= 1e-6 && value <= 1e6, "in [1e-6, 1e6]");
}

template <typename Choices = std::initializer_list<std::string_view>>
absl::Status CheckChoice(std::string_view name, std::string_view value, const Choices& choices) {
  if (absl::c_linear_search(choices, value)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s is \"%s\", but must be one of: %s", name,
                                                    absl::CHexEscape(value.substr(0, 64)),
                                                    absl::StrJoin(choices, ", ")));
}

// Refuses an option that is `given` where the loss type has no use for it.
inline absl::Status CheckApplies(std::string_view name, bool given, bool applies,
                                 std::string_view loss_type) {
  if (!given || applies) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has no meaning with loss_type \"%s\"", name, loss_type));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_OPTIONS_H_
