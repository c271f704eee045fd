// Client, and the handles that it gives out, over the classes in internal/.

#include "lossd/client/client.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/client/internal/connections.h"
#include "lossd/client/internal/credentials.h"
#include "lossd/client/internal/fork.h"
#include "lossd/client/internal/head_source.h"
#include "lossd/client/internal/ledger.h"
#include "lossd/client/internal/operation.h"
#include "lossd/client/internal/replicas.h"
#include "lossd/client/internal/retry.h"
#include "lossd/client/internal/rpc.h"
#include "lossd/client/internal/sequences.h"

namespace lossd::client {

using internal::Operation;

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
  if (options.timeout <= absl::ZeroDuration() || options.connect_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout and connect_timeout must be above 0");
  }
  if (options.rank.value_or(0) < 0) return absl::InvalidArgumentError("rank must not be negative");
  if (options.address.empty()) options.address = internal::FromEnvironment("LOSSD_ADDRESS");
  if (options.address.empty()) options.address = kDefaultAddress;
  ABSL_ASSIGN_OR_RETURN(options.credentials, internal::CompleteCredentials(options.credentials));
  return Client({new internal::Connections(std::move(options)), internal::DeleteUnlessForked()});
}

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
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  ABSL_ASSIGN_OR_RETURN(const auto listed, internal::ListHeads(*connections_, {}, deadline));
  return std::vector(listed.heads().begin(), listed.heads().end());
}

absl::StatusOr<int> Client::DropHead(std::string_view name,
                                     std::optional<std::string_view> version) const {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  v1::DropHeadRequest request;
  request.set_name(name);
  if (version) request.set_version(*version);
  ABSL_ASSIGN_OR_RETURN(const auto response, internal::DropHead(*connections_, request, deadline));
  return response.dropped();
}

absl::StatusOr<Teacher> Client::GetTeacher(std::string_view name,
                                           std::optional<std::string_view> tokenizer,
                                           const TeacherOptions& options) const {
  const absl::Time until = absl::Now() + options.wait;
  absl::StatusOr<absl::Time> deadline;
  internal::Retry(until, [&] { return (deadline = connections_->Begin()).status(); }).IgnoreError();
  ABSL_RETURN_IF_ERROR(deadline.status());
  v1::TeacherRef ref;
  ref.set_name(name);
  if (options.version) ref.set_version(*options.version);
  ABSL_ASSIGN_OR_RETURN(v1::TeacherInfo info,
                        internal::FindTeacher(*connections_, ref, until, *deadline + options.wait));
  if (tokenizer && *tokenizer != info.spec().tokenizer()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the teacher \"%s\" has another tokenizer, so the same ids may mean other tokens; if you "
        "know that they agree, pass std::nullopt",
        name));
  }
  return Teacher(std::move(info));
}

absl::Status Client::Prefetch(const TeacherTokens& tokens) const {
  ABSL_ASSIGN_OR_RETURN(const auto sequences, internal::Sequences::Pack(tokens));
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  v1::PrefetchRequest request;
  *request.mutable_tokens() = sequences.All();
  return internal::Prefetch(*connections_, request, deadline);
}

absl::StatusOr<std::vector<v1::TeacherInfo>> Client::ListTeachers() const {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  ABSL_ASSIGN_OR_RETURN(const auto listed, internal::ListTeachers(*connections_, {}, deadline));
  return std::vector(listed.teachers().begin(), listed.teachers().end());
}

absl::StatusOr<int> Client::DropTeacher(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  v1::DropTeacherRequest request;
  request.set_name(name);
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        internal::DropTeacher(*connections_, request, deadline));
  return response.dropped();
}

absl::StatusOr<v1::GetServerInfoResponse> Client::ServerInfo() const {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  return internal::GetServerInfo(*connections_, deadline);
}

Accumulator Client::NewAccumulator(std::string_view name) const {
  return Accumulator(std::make_shared<internal::Ledger>(connections_, name));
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

int64_t Accumulator::contributions() const { return ledger_->contributions(); }
absl::Status Accumulator::Read(const ReadOptions& options) const { return ledger_->Read(options); }
absl::Status Accumulator::Discard() const { return ledger_->Discard(); }
absl::Status Accumulator::NextStep() const { return ledger_->NextStep(); }

}  // namespace lossd::client
