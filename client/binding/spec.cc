#include "lossd/binding/spec.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lossd::binding {
namespace {

using Value = kernels::NamedOptions::mapped_type;

std::optional<Value> ParseValue(std::string_view text) {
  if (absl::ConsumePrefix(&text, "f")) {
    if (double real = 0; absl::SimpleAtod(text, &real)) return real;
  } else if (absl::ConsumePrefix(&text, "i")) {
    if (int64_t integer = 0; absl::SimpleAtoi(text, &integer)) return integer;
  } else if (absl::ConsumePrefix(&text, "s")) {
    std::string plain;
    for (size_t at = 0; at < text.size(); at += text[at] == '%' ? 3 : 1) {
      std::string byte(1, text[at]);
      if (text[at] == '%' && !absl::HexStringToBytes(text.substr(at + 1, 2), &byte)) return {};
      plain += byte;
    }
    return plain;
  }
  return std::nullopt;
}

// Beyond 2^53 an integer has been rounded on its way here, and so `ignored` must be too.
absl::StatusOr<kernels::Values> ToValues(std::string_view name, std::span<const double> values,
                                         int64_t ignored) {
  if (!kernels::HoldsIntegers(name)) return std::vector<float>(values.begin(), values.end());
  std::vector<int64_t> integers(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    // Only this one input may come as reals.
    if (values[i] != std::trunc(values[i])) {
      return absl::InvalidArgumentError("desirable must hold only 0 and 1");
    }
    integers[i] = values[i] == static_cast<double>(ignored)
                      ? ignored
                      : static_cast<int64_t>(std::clamp(values[i], -0x1p63, 0x1p63 - 1024));
  }
  return integers;
}

}  // namespace

absl::StatusOr<Spec> Spec::Parse(std::string_view text) {
  Spec spec;
  for (const std::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    auto [name, written] = std::pair<std::string_view, std::string_view>(
        absl::StrSplit(word, absl::MaxSplits('=', 1)));
    const std::optional<Value> value = ParseValue(written);
    if (!value) return absl::InvalidArgumentError(absl::StrCat("cannot read the setting ", name));
    kernels::NamedOptions& into =
        absl::ConsumePrefix(&name, "loss.") ? spec.options_ : spec.settings_;
    into.emplace(name, *value);
  }
  return spec;
}

std::optional<kernels::DType> Spec::DTypeOf(std::string_view name) const {
  using enum kernels::DType;
  const std::optional<std::string> given = Get<std::string>(name);
  for (const kernels::DType dtype : {kBFloat16, kFloat16, kFloat32}) {
    if (given == NameOf(dtype)) return dtype;
  }
  return std::nullopt;
}

std::vector<std::string> Spec::Names(std::string_view name) const {
  return absl::StrSplit(Get<std::string>(name).value_or(""), ',', absl::SkipEmpty());
}

absl::StatusOr<kernels::Batch> Spec::MakeBatch(std::span<const double> values,
                                               std::span<const int64_t> sizes) const {
  const std::vector<std::string> names = Names("inputs");
  if (names.size() != sizes.size() || std::ranges::any_of(sizes, [](int64_t n) { return n < 0; }) ||
      std::reduce(sizes.begin(), sizes.end()) != std::ssize(values)) {
    return absl::InvalidArgumentError("the inputs are not those that the call names");
  }
  kernels::Batch batch;
  batch.ignore_index = Get<int64_t>("ignore_index").value_or(batch.ignore_index);
  for (size_t i = 0; i < names.size(); ++i) {
    const std::span<const double> own =
        std::exchange(values, values.subspan(sizes[i])).first(sizes[i]);
    if (std::string_view name = names[i]; !absl::ConsumePrefix(&name, kDenominatorPrefix)) {
      ABSL_ASSIGN_OR_RETURN(batch.inputs[names[i]], ToValues(name, own, batch.ignore_index));
    } else {
      batch.denominators.emplace(name, own.size() == 1 ? own[0] : NAN);
    }
  }
  return batch;
}

}  // namespace lossd::binding
