#include "lossd/server/rpc/handlers/unary.h"

#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/server/rpc/messages/decode.h"
#include "lossd/server/rpc/messages/decode_teachers.h"

namespace lossd::server {
namespace {

void EncodeTeacher(const Teacher& teacher, v1::TeacherInfo& out) {
  EncodeHead(teacher.head_key, teacher.head->spec(), *out.mutable_head());
  v1::TeacherSpec& spec = *out.mutable_spec();
  spec.set_name(teacher.name);
  spec.set_version(teacher.version);
  *spec.mutable_head() = out.head().ref();
  spec.set_tokenizer(teacher.tokenizer);
  spec.set_input_vocab(teacher.input_vocab);
  spec.set_max_length(teacher.max_length);
  spec.set_stored(teacher.stored);
}

}  // namespace

absl::Status Answer(State& /*state*/, Tenant& tenant, const v1::ClaimHeadRequest& request,
                    v1::ClaimHeadResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const HeadKey key, DecodeHeadRef("head", request.ref()));
  const HeadStore::Claim claim = tenant.heads.ClaimUpload(key);
  response.set_complete(claim == HeadStore::Claim::kComplete);
  response.set_granted(claim == HeadStore::Claim::kGranted);
  return absl::OkStatus();
}

absl::Status Answer(State& /*state*/, Tenant& tenant, const v1::ListHeadsRequest& request,
                    v1::ListHeadsResponse& response) {
  const auto name = request.has_name() ? std::optional(request.name()) : std::nullopt;
  for (const auto& [key, spec] : tenant.heads.List(name))
    EncodeHead(key, spec, *response.add_heads());
  return absl::OkStatus();
}

absl::Status Answer(State& /*state*/, Tenant& tenant, const v1::DropHeadRequest& request,
                    v1::DropHeadResponse& response) {
  const auto version = request.has_version() ? std::optional(request.version()) : std::nullopt;
  response.set_dropped(tenant.heads.Drop(request.name(), version));
  return absl::OkStatus();
}

absl::Status Answer(State& /*state*/, Tenant& tenant, const v1::DropAccumulatorRequest& request,
                    v1::DropAccumulatorResponse& response) {
  response.set_dropped(tenant.accumulators.Drop(request.name()));
  return absl::OkStatus();
}

absl::Status Answer(State& state, Tenant& tenant, const v1::PrefetchRequest& request,
                    v1::PrefetchResponse& /*response*/) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<TeacherPtr> teachers,
                        FindTeachers(request.tokens(), state, tenant));
  ABSL_ASSIGN_OR_RETURN(std::vector<TeacherQuery> queries,
                        DecodeQueries(request.tokens(), teachers));
  state.teachers.Prefetch(tenant.name, std::move(queries));
  return absl::OkStatus();
}

absl::Status Answer(State& state, Tenant& tenant, const v1::ListTeachersRequest& request,
                    v1::ListTeachersResponse& response) {
  const auto is_wanted = [&](const auto& teacher) {
    return (!request.has_name() || teacher.name == request.name()) &&
           teacher.owner == state.access.OwnerOfTeacher(tenant.name, teacher.name);
  };
  for (const DroppedTeachers::Version& dropped : state.teachers.ListDropped()) {
    if (!is_wanted(dropped)) continue;
    v1::TeacherRef& ref = *response.add_dropped();
    ref.set_name(dropped.name);
    ref.set_version(dropped.version);
  }
  for (const TeacherStore::Listing& listing : state.teachers.List()) {
    const Teacher& teacher = *listing.teacher;
    if (!is_wanted(teacher)) continue;
    v1::TeacherInfo& info = *response.add_teachers();
    EncodeTeacher(teacher, info);
    info.set_workers(listing.workers);
    info.set_incarnation(listing.incarnation);
    info.set_shared(teacher.owner != tenant.name);
    info.set_readable(
        state.access.CheckMayReadTeacher(tenant.name, teacher.owner, teacher.name).ok());
  }
  return absl::OkStatus();
}

absl::Status Answer(State& state, Tenant& tenant, const v1::DropTeacherRequest& request,
                    v1::DropTeacherResponse& response) {
  ABSL_RETURN_IF_ERROR(state.access.CheckOwnsTeacher(tenant.name, request.name()));
  const auto version = request.has_version() ? std::optional(request.version()) : std::nullopt;
  response.set_dropped(state.teachers.Drop(tenant.name, request.name(), version));
  return absl::OkStatus();
}

absl::Status Answer(State& state, Tenant& /*tenant*/, const v1::GetServerInfoRequest& /*request*/,
                    v1::GetServerInfoResponse& response) {
  response.set_version(LOSSD_VERSION);
  response.set_device(state.backend->description());
  response.set_workspace_bytes(state.options.workspace_bytes);
  for (const auto& [use, budget] : state.budgets()) {
    (*response.mutable_reserved_bytes())[use] = budget->reserved_bytes();
  }
  return absl::OkStatus();
}

}  // namespace lossd::server
