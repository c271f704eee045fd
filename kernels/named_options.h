#ifndef LOSSD_KERNELS_NAMED_OPTIONS_H_
#define LOSSD_KERNELS_NAMED_OPTIONS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace lossd::kernels {

// A loss's options by name, as a message or the binding gives them. A bool is an integer.
using NamedOptions = std::map<std::string, std::variant<double, int64_t, std::string>, std::less<>>;

// Moves that option into `member`, if it is given and has the member's type.
template <typename Member>
void TakeOption(std::string_view name, NamedOptions& given, Member& member) {
  const auto found = given.find(name);
  if (found == given.end()) return;
  using Plain = std::remove_cvref_t<decltype(*std::optional(member))>;
  using Given = std::conditional_t<std::is_same_v<Plain, bool>, int64_t, Plain>;
  if (const Given* value = std::get_if<Given>(&found->second)) {
    member = static_cast<Plain>(*value);
    given.erase(found);
  }
}

// Refuses what is left, so that no option can be dropped unseen.
inline absl::Status CheckAllTaken(std::string_view owner, const NamedOptions& left) {
  if (left.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has no option %s of that type", owner, left.begin()->first));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_NAMED_OPTIONS_H_
