#include "lossd/client/teachers/lookup.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

constexpr absl::Duration kTeacherPause = absl::Milliseconds(100);

absl::Status Missing(const std::string& address, const std::string& name,
                     const v1::ListTeachersResponse& listed) {
  std::set<std::string> names;
  for (const v1::TeacherInfo& info : listed.teachers()) names.insert(info.spec().name());
  if (names.contains(name)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has only other versions of the teacher \"%s\"; ask for the teacher again to take the "
        "current one",
        address, name));
  }
  const std::string others =
      names.empty() ? "" : absl::StrFormat(" (it has \"%s\")", absl::StrJoin(names, "\", \""));
  return absl::NotFoundError(absl::StrFormat(
      "%s has no teacher \"%s\"%s; start its worker with `lossd teacher`", address, name, others));
}

absl::StatusOr<v1::TeacherInfo> Find(Connections& connections, const v1::TeacherRef& ref,
                                     absl::Time until, const Deadline& deadline,
                                     bool even_if_dropped) {
  // The last request gets some time, so that the failure is the teacher's and not its own.
  const Deadline asking = deadline.At(std::max(deadline.time, until + absl::Seconds(1)));
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const auto listed, CallUnary(connections, &Stub::ListTeachers,
                                                       v1::ListTeachersRequest(), asking));
    for (const v1::TeacherInfo& info : listed.teachers()) {
      const v1::TeacherSpec& spec = info.spec();
      if (spec.name() != ref.name()) continue;
      if (!ref.has_version() || spec.version() == ref.version()) return info;
    }
    for (const v1::TeacherRef& dropped : listed.dropped()) {
      if (even_if_dropped || dropped.name() != ref.name() || dropped.version() != ref.version())
        continue;
      return absl::NotFoundError(absl::StrFormat(
          "the teacher \"%s\" was dropped from %s; once it is there again, ask for it again",
          ref.name(), connections.options().address));
    }
    if (!deadline.At(until).Pause(kTeacherPause) && !deadline.stopped()) {
      const absl::Status missing = Missing(connections.options().address, ref.name(), listed);
      if (until < deadline.time) return missing;
      return Appended(missing, "; " + deadline.GaveUpOn(connections.Name()));
    }
  }
}

}  // namespace

v1::TeacherRef RefOf(const v1::TeacherSpec& spec) {
  v1::TeacherRef ref;
  ref.set_name(spec.name());
  ref.set_version(spec.version());
  ref.set_head_version(spec.head().version());
  if (!spec.tokenizer().empty()) ref.set_tokenizer(spec.tokenizer());
  return ref;
}

absl::StatusOr<v1::TeacherInfo> FindTeacher(Connections& connections, const v1::TeacherRef& ref,
                                            absl::Time until, const Deadline& deadline) {
  return Find(connections, ref, until, deadline, /*even_if_dropped=*/true);
}

absl::Status AwaitTeachers(Connections& connections, const v1::TeacherTokens& tokens,
                           const Deadline& deadline) {
  for (const v1::TeacherRef& teacher : tokens.teachers()) {
    ABSL_RETURN_IF_ERROR(
        Find(connections, teacher, deadline.time, deadline, /*even_if_dropped=*/false).status());
  }
  return absl::OkStatus();
}

absl::Status WhileWaitingFor(const v1::TeacherTokens& tokens, absl::Status status) {
  if (!absl::IsDeadlineExceeded(status)) return status;
  for (const v1::TeacherRef& teacher : tokens.teachers()) {
    status = absl::DeadlineExceededError(absl::StrFormat(
        "%s; the call was waiting for the teacher \"%s\"", status.message(), teacher.name()));
  }
  return status;
}

}  // namespace lossd::client::internal
