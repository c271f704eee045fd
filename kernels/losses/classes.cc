#include "lossd/kernels/losses/classes.h"

#include <algorithm>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/losses/batch_reader.h"

namespace lossd::kernels {
namespace {

// One model's classes, as given.
struct Table {
  std::span<const int64_t> classes;
  int64_t vocab = 0;

  int64_t ClassOf(int32_t token) const { return token < std::ssize(classes) ? classes[token] : 0; }
  int64_t tokens() const { return std::max(std::ssize(classes), vocab); }
};

// The tokens in each class.
absl::StatusOr<std::vector<int32_t>> Count(std::string_view name, const Table& table,
                                           int64_t classes) {
  std::vector<int32_t> sizes(classes);
  for (int32_t token = 0; token < table.vocab; ++token) {
    const int64_t own = table.ClassOf(token);
    if (own < 0 || own >= classes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has %d for token %d, but a class must be in [0, %d)", name, own, token, classes));
    }
    ++sizes[own];
  }
  return sizes;
}

// Lists those of the student's classes that have several of the table's tokens.
ClassLists List(const Table& table, std::span<const int32_t> sizes,
                std::span<const int32_t> student_sizes, std::vector<int32_t>& numbers) {
  std::vector<int32_t> listed;
  for (int32_t own = 0; own < std::ssize(sizes); ++own) {
    if (sizes[own] > 1 && student_sizes[own] > 0) listed.push_back(own);
  }
  std::ranges::stable_sort(listed, std::greater(), [&](int32_t own) { return sizes[own]; });

  ClassLists lists = {.count = static_cast<int>(listed.size())};
  std::vector<int32_t> next(sizes.size(), -1);  // Where each class's next token goes.
  for (const int32_t own : listed) {
    numbers.push_back(next[own] = lists.tokens);
    lists.tokens += sizes[own];
    lists.long_count += int{sizes[own] > ClassLists::kMaxInShort};
  }
  numbers.push_back(lists.tokens);
  numbers.resize(numbers.size() + lists.tokens);
  const std::span<int32_t> tokens = std::span(numbers).last(lists.tokens);
  for (int32_t token = 0; token < table.vocab; ++token) {
    if (int32_t& place = next[table.ClassOf(token)]; place >= 0) tokens[place++] = token;
  }
  return lists;
}

absl::StatusOr<Classes> Arrange(const Table& student, const Table& teacher) {
  const int64_t count = 1 + student.tokens() + teacher.tokens();
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> own, Count("classes", student, count));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> other, Count("teacher_classes", teacher, count));
  Classes classes;
  classes.teacher = List(teacher, other, own, classes.teacher_numbers);
  classes.student = List(student, own, own, classes.student_numbers);

  std::vector<int32_t> sources(count, Classes::kNoSource);
  for (auto token = static_cast<int32_t>(teacher.vocab - 1); token >= 0; --token) {
    const int64_t its = teacher.ClassOf(token);
    sources[its] = other[its] > 1 ? ~token : token;
  }
  for (int32_t token = 0; token < student.vocab; ++token) {
    const int64_t its = student.ClassOf(token);
    classes.sources.push_back(sources[its]);
    if (other[its] == 0) classes.not_taught = its;
  }
  if (std::ranges::count(classes.sources, Classes::kNoSource) == student.vocab) {
    return absl::InvalidArgumentError("classes and teacher_classes have no class in common");
  }

  classes.places.resize(PaddedVocab(student.vocab), Classes::kNoPlace);
  const auto listed = std::span(classes.student_numbers).last(classes.student.tokens);
  for (uint16_t at = 0; at < std::min<size_t>(listed.size(), Classes::kNoPlace); ++at) {
    classes.places[listed[at]] = at;
  }
  return classes;
}

// A trainer gives the same tables in each call, and arranging them would keep its GPU waiting for
// milliseconds. So the last ones are remembered, unless they would take more than about 20 MiB.
class LastClasses {
 public:
  absl::StatusOr<std::shared_ptr<const Classes>> Get(const Table& student, const Table& teacher) {
    if (const absl::MutexLock lock(mu_); student_.Equals(student) && teacher_.Equals(teacher)) {
      return classes_;
    }
    ABSL_ASSIGN_OR_RETURN(Classes arranged, Arrange(student, teacher));
    auto classes = std::make_shared<const Classes>(std::move(arranged));
    if (student.tokens() + teacher.tokens() > kMaxTokens) return classes;
    const absl::MutexLock lock(mu_);
    student_ = {{student.classes.begin(), student.classes.end()}, student.vocab};
    teacher_ = {{teacher.classes.begin(), teacher.classes.end()}, teacher.vocab};
    return classes_ = classes;
  }

 private:
  static constexpr int64_t kMaxTokens = 1 << 20;

  struct Copy {
    std::vector<int64_t> classes;
    int64_t vocab = -1;

    bool Equals(const Table& table) const {
      return vocab == table.vocab &&
             std::equal(classes.begin(), classes.end(), table.classes.begin(), table.classes.end());
    }
  };

  absl::Mutex mu_;
  Copy student_ ABSL_GUARDED_BY(mu_);
  Copy teacher_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const Classes> classes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Classes>> TakeClasses(BatchReader& batch) {
  ABSL_ASSIGN_OR_RETURN(const auto own, batch.TakeAnySize<int64_t>("classes"));
  ABSL_ASSIGN_OR_RETURN(const auto other, batch.TakeAnySize<int64_t>("teacher_classes"));
  if (!own && !other) return nullptr;
  if (!own || !other || batch.teacher_vocab() == 0) {
    return absl::InvalidArgumentError(
        "classes and teacher_classes must be given together, and with a teacher's hidden states");
  }
  static absl::NoDestructor<LastClasses> last;
  return last->Get({*own, batch.vocab()}, {*other, batch.teacher_vocab()});
}

}  // namespace lossd::kernels
