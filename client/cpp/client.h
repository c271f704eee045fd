// The C++ client of lossd. docs/cpp.md is its manual.

#ifndef LOSSD_CLIENT_CLIENT_H_
#define LOSSD_CLIENT_CLIENT_H_

#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/client/accumulator.h"
#include "lossd/client/distribution.h"
#include "lossd/client/head.h"
#include "lossd/client/open_call.h"
#include "lossd/client/options.h"
#include "lossd/client/request.h"
#include "lossd/client/stop.h"
#include "lossd/client/teacher.h"
#include "lossd/client/teacher_put.h"
#include "lossd/client/teacher_session.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/service.pb.h"

namespace lossd::client {

namespace internal {
class Connections;
}  // namespace internal

// The HOST:PORT of every server at an address, sorted. Options::rank i takes entry i.
absl::StatusOr<std::vector<std::string>> Replicas(std::string_view address);

// A client of one server. Thread-safe. Copies share their connections, which close once the last
// copy, and everything that came from one, is gone.
//
// Methods block unless they say otherwise, and retry what is safe to retry until their deadline.
// Once one has returned, gRPC holds none of the memory that was passed to it, except through a
// Storage. In a process forked from one that has used a client, they fail with FAILED_PRECONDITION.
class Client {
 public:
  // Checks the options. Connects on first use.
  static absl::StatusOr<Client> Create(Options options = {});

  // With what the environment has filled in.
  const Options& options() const;

  // Cancels what is running, in all copies. Later operations fail with FAILED_PRECONDITION.
  void Close() const;

  // The HOST:PORT of the replica that this client has taken.
  absl::StatusOr<std::string> Server() const;

  // Uploads a [vocab, hidden] weight, unless the server has this very version. Earlier versions of
  // the name stay until they are released. See Head for how long `weight` must stay readable.
  // Of several clients that put the same head at once, one sends it and the others wait.
  absl::StatusOr<Head> PutHead(std::string_view name, const TensorView& weight,
                               const HeadOptions& options = {}) const;

  // A head that somebody else uploaded, and that cannot be uploaded again. FAILED_PRECONDITION if
  // the name has several versions and none is given.
  absl::StatusOr<Head> GetHead(std::string_view name,
                               std::optional<std::string_view> version = std::nullopt) const;

  absl::StatusOr<std::vector<v1::HeadSpec>> ListHeads() const;

  // Frees one version of a name, or all. Returns how many there were.
  absl::StatusOr<int> DropHead(std::string_view name,
                               std::optional<std::string_view> version = std::nullopt) const;

  // The teacher's current version, to which the result stays pinned. `tokenizer` is the student's
  // TokenizerFingerprint, and INVALID_ARGUMENT unless it is the teacher's; nullopt skips that
  // check.
  absl::StatusOr<Teacher> GetTeacher(std::string_view name,
                                     std::optional<std::string_view> tokenizer,
                                     const TeacherOptions& options = {}) const;

  // Has the teachers start, ahead of the call that names the same tokens. Takes one round trip, and
  // is not retried. A failure may be ignored, since the call asks for the states in any case.
  absl::Status Prefetch(const TeacherTokens& tokens) const;

  // The next two are for a caller that computes the loss itself. PERMISSION_DENIED without the
  // right to read the teacher.
  absl::Status ReadTeacherHead(const Teacher& teacher, const TeacherHead& head) const;

  // Writes a row for each entry of input_ids, with zeros where it is padded or not scored, and so
  // waits for the teachers to run. With `scored`, `states` may have only the scored tokens' rows.
  // The teachers that read any token must have its hidden size and dtype.
  absl::Status ReadTeacherStates(const TeacherTokens& tokens,
                                 const MutableTensorView& states) const;

  // Registers as a worker of that teacher, whose head must have been put.
  absl::StatusOr<TeacherSession> Teach(const v1::TeacherSpec& spec) const;

  // Stores states, all or none, for a teacher that has no worker. They stay until it is dropped. It
  // sets the spec's head. INVALID_ARGUMENT if that version has other states for the same tokens.
  absl::Status PutTeacher(v1::TeacherSpec spec, const Head& head,
                          std::span<const StoredSequence> sequences) const;

  // The same, for more states than the caller has in memory at once.
  absl::StatusOr<TeacherPut> BeginPutTeacher(v1::TeacherSpec spec, const Head& head) const;

  absl::StatusOr<std::vector<v1::TeacherInfo>> ListTeachers() const;

  // Frees one version of a teacher, or all, with their states. Returns how many there were.
  absl::StatusOr<int> DropTeacher(std::string_view name,
                                  std::optional<std::string_view> version = std::nullopt) const;

  // The server's version, its device and the memory in use.
  absl::StatusOr<v1::GetServerInfoResponse> ServerInfo() const;

  // Sends nothing. A name, unique to the training run, lets processes share the sum.
  Accumulator NewAccumulator(std::string_view name = {}) const;

  // Returns the loss and its metrics, and writes the gradients that the request has views for.
  absl::StatusOr<Result> Compute(const Request& request) const;

  // Compute, in the background. The small inputs are copied before this returns; leave the hidden
  // states and the gradients' memory alone until the future is ready. Destroying it waits for that.
  std::future<absl::StatusOr<Result>> Submit(const Request& request) const;

  // Compute, for an upstream gradient that is not known yet.
  absl::StatusOr<OpenCall> Forward(const Request& request) const;

  // A loss on full [rows, vocab] tensors. Writes the results that the request has views for.
  absl::StatusOr<Result> ComputeDistribution(const DistributionRequest& request) const;

 private:
  explicit Client(std::shared_ptr<internal::Connections> connections)
      : connections_(std::move(connections)) {}

  std::shared_ptr<internal::Connections> connections_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CLIENT_H_
