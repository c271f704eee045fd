#ifndef LOSSD_BINDING_SPEC_H_
#define LOSSD_BINDING_SPEC_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/named_options.h"

namespace lossd::binding {

// The part of a call that is not arrays. It comes as text, which a compiled graph can hold and
// cache: words of the form NAME=VALUE, where the value begins with f, i or s for its type, and a
// string is percent-encoded. lossd/_base/spec.py writes it.
class Spec {
 public:
  static absl::StatusOr<Spec> Parse(std::string_view text);

  // That setting, if it is given.
  template <typename T>
  std::optional<T> Get(std::string_view name) const {
    const auto found = settings_.find(name);
    const T* value = found == settings_.end() ? nullptr : std::get_if<T>(&found->second);
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }

  bool Flag(std::string_view name) const { return Get<int64_t>(name).value_or(0) != 0; }
  std::optional<kernels::DType> DTypeOf(std::string_view name) const;

  // A setting that lists names, with commas.
  std::vector<std::string> Names(std::string_view name) const;

  std::string loss() const { return Get<std::string>("loss").value_or(""); }

  // Those whose names begin with "loss.", without that.
  const kernels::NamedOptions& options() const { return options_; }

  // The inputs that "inputs" lists, given their `values` end to end and the size of each. One named
  // "denominator.NAME" is that denominator.
  absl::StatusOr<kernels::Batch> MakeBatch(std::span<const double> values,
                                           std::span<const int64_t> sizes) const;

 private:
  kernels::NamedOptions settings_;
  kernels::NamedOptions options_;
};

inline constexpr std::string_view kDenominatorPrefix = "denominator.";

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_SPEC_H_
