#include "lossd/kernels/losses/classes.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {
namespace {

// One model's tokens.
struct Side {
  std::span<const int64_t> table;
  int32_t vocab = 0;
  std::vector<int32_t> sizes;  // By class.

  int64_t ClassOf(int32_t token) const { return token < std::ssize(table) ? table[token] : 0; }
};

absl::StatusOr<Side> Count(std::string_view name, std::span<const int64_t> table, int64_t vocab,
                           int64_t classes) {
  Side side = {table, static_cast<int32_t>(vocab), std::vector<int32_t>(classes)};
  for (int32_t token = 0; token < vocab; ++token) {
    const int64_t own = side.ClassOf(token);
    if (own < 0 || own >= classes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has %d for token %d, but a class must be in [0, %d)", name, own, token, classes));
    }
    ++side.sizes[own];
  }
  return side;
}

// Appends the side's lists for the classes of those homes.
ClassLists List(const Side& side, const Side& student, std::vector<int32_t> homes,
                std::vector<int32_t>& numbers) {
  const auto is_short = [&](int32_t home) {
    return side.sizes[student.ClassOf(home)] <= ClassLists::kMaxInShort;
  };
  const ClassLists lists = {
      .offset = std::ssize(numbers),
      .count = static_cast<int>(homes.size()),
      .short_count =
          static_cast<int>(std::ranges::stable_partition(homes, is_short).begin() - homes.begin())};
  numbers.insert(numbers.end(), homes.begin(), homes.end());

  std::vector<int32_t> next(side.sizes.size(), -1);  // Where each class's next token goes.
  int32_t listed = 0;
  for (const int32_t home : homes) {
    numbers.push_back(next[student.ClassOf(home)] = listed);
    listed += side.sizes[student.ClassOf(home)];
  }
  numbers.push_back(listed);
  numbers.resize(numbers.size() + listed);
  const std::span<int32_t> tokens = std::span(numbers).last(listed);
  for (int32_t token = 0; token < side.vocab; ++token) {
    if (int32_t& place = next[side.ClassOf(token)]; place >= 0) tokens[place++] = token;
  }
  return lists;
}

}  // namespace

absl::StatusOr<std::optional<Classes>> TakeClasses(BatchReader& batch) {
  ABSL_ASSIGN_OR_RETURN(const auto own, batch.TakeAnySize<int64_t>("classes"));
  ABSL_ASSIGN_OR_RETURN(const auto other, batch.TakeAnySize<int64_t>("teacher_classes"));
  if (!own && !other) return std::nullopt;
  if (!own || !other || batch.teacher_vocab() == 0) {
    return absl::InvalidArgumentError(
        "classes and teacher_classes must be given together, and with a teacher's hidden states");
  }
  const int64_t count = 1 + std::max(std::ssize(*own), batch.vocab()) +
                        std::max(std::ssize(*other), batch.teacher_vocab());
  ABSL_ASSIGN_OR_RETURN(const Side student, Count("classes", *own, batch.vocab(), count));
  ABSL_ASSIGN_OR_RETURN(const Side teacher,
                        Count("teacher_classes", *other, batch.teacher_vocab(), count));

  Classes classes;
  std::vector<int32_t> homes, shared_homes;
  std::vector<bool> has_home(count);
  bool any_taught = false;
  for (int32_t token = 0; token < student.vocab; ++token) {
    const int64_t its = student.ClassOf(token);
    if (has_home[its]) continue;
    has_home[its] = true;
    homes.push_back(token);
    if (student.sizes[its] > 1) shared_homes.push_back(token);
    if (teacher.sizes[its] == 0) classes.not_taught = its;
    any_taught |= teacher.sizes[its] > 0;
  }
  if (!any_taught) {
    return absl::InvalidArgumentError("classes and teacher_classes have no class in common");
  }
  classes.teacher = List(teacher, student, std::move(homes), classes.numbers);
  classes.student = List(student, student, std::move(shared_homes), classes.numbers);
  return classes;
}

}  // namespace lossd::kernels
