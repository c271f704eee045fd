#include "lossd/server/rpc/messages/decode_teachers.h"

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/messages/decode.h"

namespace lossd::server {

absl::StatusOr<TeacherPtr> FindTeacher(const v1::TeacherRef& ref, State& state,
                                       const Tenant& tenant) {
  ABSL_RETURN_IF_ERROR(CheckName("the name of the teacher", ref.name()));
  ABSL_ASSIGN_OR_RETURN(
      TeacherPtr teacher,
      state.teachers.Find(state.access.OwnerOfTeacher(tenant.name, ref.name()), ref.name(),
                          ref.has_version() ? std::optional(ref.version()) : std::nullopt));
  if (ref.has_tokenizer()) ABSL_RETURN_IF_ERROR(teacher->CheckTokenizer(ref.tokenizer()));
  if (ref.has_head_version() && ref.head_version() != teacher->head_key.version) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "that version of the teacher %s has been made anew with another head; ask for it again",
        Quote(ref.name())));
  }
  return teacher;
}

absl::StatusOr<std::vector<TeacherPtr>> FindTeachers(const v1::TeacherTokens& tokens, State& state,
                                                     const Tenant& tenant) {
  if (tokens.teachers().empty() || tokens.teachers_size() > kMaxTeachersInCall) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d teachers are named, but there must be from 1 to %d",
                        tokens.teachers_size(), kMaxTeachersInCall));
  }
  std::vector<TeacherPtr> teachers;
  for (const v1::TeacherRef& ref : tokens.teachers()) {
    ABSL_ASSIGN_OR_RETURN(teachers.emplace_back(), FindTeacher(ref, state, tenant));
  }
  return teachers;
}

absl::StatusOr<std::vector<TeacherQuery>> DecodeQueries(const v1::TeacherTokens& tokens,
                                                        const std::vector<TeacherPtr>& teachers) {
  int64_t total = 0;
  for (const v1::TeacherSequence& sequence : tokens.sequences()) total += sequence.token_ids_size();
  if (total > kMaxTokens || tokens.sequences_size() > kMaxSequences) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the teacher is given %d tokens in %d sequences, past the limit of %d in "
                        "%d; split the batch",
                        total, tokens.sequences_size(), kMaxTokens, kMaxSequences));
  }
  std::vector<TeacherQuery> queries;
  for (const v1::TeacherSequence& sequence : tokens.sequences()) {
    if (sequence.teacher() < 0 || sequence.teacher() >= std::ssize(teachers)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "a sequence is for teacher %d, but %d are named", sequence.teacher(), teachers.size()));
    }
    const TeacherPtr& teacher = teachers[sequence.teacher()];
    const auto& ids = sequence.token_ids();
    ABSL_RETURN_IF_ERROR(teacher->CheckSequence(ids));
    ABSL_ASSIGN_OR_RETURN(ScoredTokens scored, ScoredTokens::Create(sequence.scored(), ids.size()));
    queries.push_back({teacher, {ids.begin(), ids.end()}, std::move(scored)});
  }
  return queries;
}

absl::StatusOr<Teacher> DecodeTeacherSpec(const v1::TeacherSpec& spec, State& state,
                                          Tenant& tenant) {
  ABSL_RETURN_IF_ERROR(CheckName("the name of the teacher", spec.name()));
  ABSL_RETURN_IF_ERROR(state.access.CheckOwnsTeacher(tenant.name, spec.name()));
  ABSL_RETURN_IF_ERROR(CheckFingerprint("the version of the teacher", spec.version()));
  if (!spec.tokenizer().empty()) {
    ABSL_RETURN_IF_ERROR(CheckFingerprint("the tokenizer's fingerprint", spec.tokenizer()));
  }
  Teacher teacher = {.owner = tenant.name,
                     .name = spec.name(),
                     .version = spec.version(),
                     .tokenizer = spec.tokenizer(),
                     .stored = spec.stored()};
  ABSL_ASSIGN_OR_RETURN(teacher.head_key, DecodeHeadRef("teacher's head", spec.head()));
  ABSL_ASSIGN_OR_RETURN(teacher.head, tenant.heads.Find(teacher.head_key));
  teacher.input_vocab = spec.has_input_vocab() ? spec.input_vocab() : teacher.head->spec().vocab;
  if (spec.has_max_length()) teacher.max_length = std::min(spec.max_length(), kMaxTokens);
  if (teacher.input_vocab < 1 || teacher.max_length < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("input_vocab is %d and max_length %d, but both must be at least 1",
                        teacher.input_vocab, teacher.max_length));
  }
  return teacher;
}

absl::Status DecodeTeacherStates(const v1::TeacherStates& states, State& state,
                                 const Tenant& tenant, CallSpec& spec) {
  if (states.positions_size() > kernels::kMaxRows) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("there are %d positions, past the limit of %d; split the batch",
                        states.positions_size(), kernels::kMaxRows));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<TeacherPtr> teachers,
                        FindTeachers(states.tokens(), state, tenant));
  ABSL_ASSIGN_OR_RETURN(spec.queries, DecodeQueries(states.tokens(), teachers));
  const auto count = spec.scores_teacher ? std::nullopt : std::optional(spec.request.hidden.rows);
  ABSL_ASSIGN_OR_RETURN(TeacherRows rows, TeacherRows::Create(spec.queries, states.positions(),
                                                              count, *teachers.front()));
  spec.teacher_rows = std::make_shared<const TeacherRows>(std::move(rows));
  spec.PlaceTeacherRows(nullptr);
  return absl::OkStatus();
}

}  // namespace lossd::server
