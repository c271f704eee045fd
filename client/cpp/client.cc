// Client, and the handles that it gives out, over the classes in the folders below.

#include "lossd/client/client.h"

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "lossd/client/calls/operation.h"
#include "lossd/client/calls/step_sum.h"
#include "lossd/client/heads/fingerprint.h"
#include "lossd/client/heads/head_source.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/teachers/reading.h"
#include "lossd/client/teachers/sequences.h"
#include "lossd/client/teachers/states_put.h"
#include "lossd/client/teachers/teach_stream.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/connections.h"
#include "lossd/client/transport/credentials.h"
#include "lossd/client/transport/fork.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/replicas.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client {

using internal::CallUnary;
using internal::Deadline;
using internal::Operation;
using internal::Stub;

absl::StatusOr<std::vector<std::string>> Replicas(std::string_view address) {
  ABSL_ASSIGN_OR_RETURN(const auto found, internal::Resolve({.address = std::string(address)}));
  std::vector<std::string> servers;
  for (const auto& [server, named] : found) servers.push_back(server);
  return servers;
}

absl::StatusOr<Client> Client::Create(Options options) {
  if (options.connections < 1 || options.connections > internal::kMaxConnections) {
    return absl::InvalidArgumentError(absl::StrFormat("connections is %d, but must be from 1 to %d",
                                                      options.connections,
                                                      internal::kMaxConnections));
  }
  if (options.timeout <= absl::ZeroDuration() || options.connect_timeout < absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout must be above 0, and connect_timeout not negative");
  }
  if (options.rank.value_or(0) < 0) return absl::InvalidArgumentError("rank must not be negative");
  if (options.replay_bytes < 0)
    return absl::InvalidArgumentError("replay_bytes must not be negative");
  if (options.address.empty()) options.address = internal::FromEnvironment("LOSSD_ADDRESS");
  if (options.address.empty()) options.address = kDefaultAddress;
  ABSL_ASSIGN_OR_RETURN(options.credentials, internal::CompleteCredentials(options.credentials));
  return Client({new internal::Connections(std::move(options)), internal::DeleteUnlessForked()});
}

absl::StatusOr<kernels::Digest> DigestOf(const TensorView& tensor) {
  ABSL_RETURN_IF_ERROR(internal::CheckLayout("the tensor", tensor));
  return internal::DigestOf(internal::PackedRows(tensor));
}

const Options& Client::options() const { return connections_->options(); }
void Client::Close() const { connections_->Close(); }
absl::StatusOr<std::string> Client::Server() const { return connections_->Server(); }

absl::StatusOr<Head> Client::PutHead(std::string_view name, const TensorView& weight,
                                     const HeadOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(auto source,
                        internal::HeadSource::Put(connections_, name, weight, options));
  return Head(std::move(source));
}

absl::StatusOr<Head> Client::GetHead(std::string_view name,
                                     std::optional<std::string_view> version) const {
  ABSL_ASSIGN_OR_RETURN(auto source, internal::HeadSource::Get(connections_, name, version));
  return Head(std::move(source));
}

absl::StatusOr<std::vector<v1::HeadSpec>> Client::ListHeads() const {
  ABSL_ASSIGN_OR_RETURN(const auto listed,
                        CallUnary(*connections_, &Stub::ListHeads, v1::ListHeadsRequest()));
  return std::vector(listed.heads().begin(), listed.heads().end());
}

absl::StatusOr<int> Client::DropHead(std::string_view name,
                                     std::optional<std::string_view> version) const {
  v1::DropHeadRequest request;
  request.set_name(name);
  if (version) request.set_version(*version);
  ABSL_ASSIGN_OR_RETURN(const auto response, CallUnary(*connections_, &Stub::DropHead, request));
  connections_->holds().RemoveHead(name, version);
  return response.dropped();
}

absl::StatusOr<Teacher> Client::GetTeacher(std::string_view name,
                                           std::optional<std::string_view> tokenizer,
                                           const TeacherOptions& options) const {
  const Deadline until = connections_->Unlimited().Within(options.wait);
  absl::StatusOr<Deadline> deadline;
  ABSL_RETURN_IF_ERROR(
      internal::Retry(until, [&] { return (deadline = connections_->Begin()).status(); }));
  v1::TeacherRef ref;
  ref.set_name(name);
  if (options.version) ref.set_version(*options.version);
  Deadline finding = deadline->At(deadline->time + options.wait);
  finding.limit += options.wait;
  auto found = internal::FindTeacher(*connections_, ref, until.time, finding);
  if (internal::IsMissing(found.status()) && options.wait > absl::ZeroDuration()) {
    return internal::Appended(
        found.status(), absl::StrFormat("; the client gave up after its wait of %v", options.wait));
  }
  ABSL_ASSIGN_OR_RETURN(v1::TeacherInfo info, std::move(found));
  if (const std::string& own = info.spec().tokenizer(); tokenizer && *tokenizer != own) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the teacher \"%s\" has another tokenizer (%s) than this one (%s), so the same ids may "
        "mean other tokens; to distil across tokenizers, name the teacher's own; if you know that "
        "they "
        "agree, pass tokenizer=None, or std::nullopt in C++",
        name, own.empty() ? "none was given" : absl::BytesToHexString(own),
        absl::BytesToHexString(*tokenizer)));
  }
  v1::HoldRequest held;
  *held.add_teachers() = internal::RefOf(info.spec());
  Teacher teacher(std::move(info), connections_->holds().Add(std::move(held)));
  connections_->holds().Renew(deadline->At(deadline->time + options.wait));
  return teacher;
}

absl::Status Client::Prefetch(const TeacherTokens& tokens) const {
  ABSL_ASSIGN_OR_RETURN(const auto sequences, internal::Sequences::Pack(tokens));
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  v1::PrefetchRequest request;
  *request.mutable_tokens() = sequences.All();
  v1::PrefetchResponse unused;
  internal::Rpc rpc(*connections_, deadline);
  return rpc.ToStatus(rpc.stub().Prefetch(rpc.context(), request, &unused));
}

absl::Status Client::ReadTeacherHead(const Teacher& teacher, const TeacherHead& head) const {
  return internal::ReadTeacherHead(*connections_, teacher.info(), head);
}

absl::Status Client::ReadTeacherStates(const TeacherTokens& tokens,
                                       const MutableTensorView& states) const {
  return internal::ReadTeacherStates(*connections_, tokens, states);
}

absl::StatusOr<TeacherSession> Client::Teach(const v1::TeacherSpec& spec) const {
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin(absl::InfiniteDuration()));
  ABSL_ASSIGN_OR_RETURN(auto stream, internal::TeachStream::Open(*connections_, spec, deadline));
  return TeacherSession(std::move(stream));
}

absl::Status Client::PutTeacher(v1::TeacherSpec spec, const Head& head,
                                std::span<const StoredSequence> sequences) const {
  return internal::PutTeacher(*connections_, std::move(spec), *head.source_, sequences);
}

absl::StatusOr<TeacherPut> Client::BeginPutTeacher(v1::TeacherSpec spec, const Head& head) const {
  ABSL_ASSIGN_OR_RETURN(auto put,
                        internal::StatesPut::Begin(*connections_, std::move(spec), *head.source_));
  return TeacherPut(std::move(put));
}

absl::StatusOr<std::vector<v1::TeacherInfo>> Client::ListTeachers() const {
  ABSL_ASSIGN_OR_RETURN(const auto listed,
                        CallUnary(*connections_, &Stub::ListTeachers, v1::ListTeachersRequest()));
  return std::vector(listed.teachers().begin(), listed.teachers().end());
}

absl::StatusOr<int> Client::DropTeacher(std::string_view name,
                                        std::optional<std::string_view> version) const {
  v1::DropTeacherRequest request;
  request.set_name(name);
  if (version) request.set_version(*version);
  ABSL_ASSIGN_OR_RETURN(const auto response, CallUnary(*connections_, &Stub::DropTeacher, request));
  return response.dropped();
}

absl::StatusOr<v1::GetServerInfoResponse> Client::ServerInfo() const {
  return CallUnary(*connections_, &Stub::GetServerInfo, v1::GetServerInfoRequest());
}

Accumulator Client::NewAccumulator(std::string_view name) const {
  return Accumulator(std::make_shared<internal::StepSum>(connections_, name));
}

absl::StatusOr<Result> Client::Compute(const Request& request) const {
  ABSL_ASSIGN_OR_RETURN(const auto operation, Operation::Create(connections_, request));
  operation->Enter();
  return operation->Compute();
}

std::future<absl::StatusOr<Result>> Client::Submit(const Request& request) const {
  absl::StatusOr<std::shared_ptr<Operation>> created = Operation::Create(connections_, request);
  if (!created.ok()) {
    std::promise<absl::StatusOr<Result>> failed;
    failed.set_value(created.status());
    return failed.get_future();
  }
  (*created)->Enter();  // Now, so that a read that follows waits for this call.
  return std::async(std::launch::async, &Operation::Compute, *std::move(created));
}

absl::StatusOr<OpenCall> Client::Forward(const Request& request) const {
  ABSL_ASSIGN_OR_RETURN(auto operation, Operation::Create(connections_, request));
  ABSL_ASSIGN_OR_RETURN(Result result, operation->Forward());
  return OpenCall(std::move(operation), std::move(result));
}

absl::Status OpenCall::Backward(double scale, const std::optional<TensorView>& row_scales) {
  ABSL_RETURN_IF_ERROR(internal::CheckNotForked());
  if (operation_ == nullptr) {
    return absl::FailedPreconditionError("this call has been closed, or has had its Backward");
  }
  std::optional<std::vector<float>> packed;
  if (row_scales) {
    ABSL_ASSIGN_OR_RETURN(packed, operation_->batch().PackRowScales(*row_scales));
  }
  return std::exchange(operation_, nullptr)->Backward(scale, packed);
}

const v1::HeadSpec& Head::spec() const { return source_->spec(); }
absl::Status Head::Release() const { return source_->Release(); }

int64_t Accumulator::contributions() const { return sum_->contributions(); }
absl::Status Accumulator::Read(const ReadOptions& options) const { return sum_->Read(options); }
absl::Status Accumulator::Peek(const ReadOptions& options) const { return sum_->Peek(options); }
absl::Status Accumulator::Replay(const ReadOptions& options) const { return sum_->Replay(options); }
absl::Status Accumulator::Discard() const { return sum_->Discard(); }
absl::Status Accumulator::NextStep() const { return sum_->NextStep(); }

}  // namespace lossd::client
