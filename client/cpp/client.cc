// Client, and the handles that it gives out, over the classes in internal/.

#include "lossd/client/client.h"

#include <cstdlib>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/client/internal/connections.h"
#include "lossd/client/internal/fork.h"
#include "lossd/client/internal/head_source.h"
#include "lossd/client/internal/ledger.h"
#include "lossd/client/internal/operation.h"
#include "lossd/client/internal/rpc.h"

namespace lossd::client {

using internal::Operation;

absl::StatusOr<Client> Client::Create(Options options) {
  if (options.connections < 1 || options.connections > internal::kMaxConnections) {
    return absl::InvalidArgumentError(absl::StrFormat("connections is %d, but must be from 1 to %d",
                                                      options.connections,
                                                      internal::kMaxConnections));
  }
  if (options.timeout <= absl::ZeroDuration() || options.connect_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout and connect_timeout must be above 0");
  }
  if (options.address.empty()) {
    const char* address = std::getenv("LOSSD_ADDRESS");
    options.address = address != nullptr && *address != '\0' ? address : kDefaultAddress;
  }
  return Client({new internal::Connections(std::move(options)), internal::DeleteUnlessForked()});
}

absl::StatusOr<Head> Client::PutHead(std::string_view name, const TensorView& weight,
                                     const HeadOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(auto source,
                        internal::HeadSource::Put(connections_, name, weight, options));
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
