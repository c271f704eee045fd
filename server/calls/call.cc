#include "lossd/server/calls/call.h"

#include <tuple>
#include <utility>

#include "absl/log/check.h"
#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace lossd::server {
namespace {

std::string NewCallId() {
  thread_local absl::BitGen random;
  return absl::StrFormat("%016x%016x", random(), random());
}

}  // namespace

Call::Call(State& state, Tenant& tenant, CallSpec spec, std::function<void()> wake)
    : state_(state),
      tenant_(tenant),
      id_(NewCallId()),
      memory_(std::make_shared<CallMemory>(state, tenant)),
      spec_(std::move(spec)),
      streams_(std::move(wake), spec_.lanes),
      sum_(state, tenant, spec_) {}

Call::~Call() {
  tenant_.calls.Remove(id_);
  CancelJob();
}

template <typename... Arguments, typename Change>
std::function<void(Arguments...)> Call::Callback(Change change) {
  return [weak = weak_from_this(), change](Arguments... arguments) {
    if (const std::shared_ptr<Call> call = weak.lock()) {
      call->Update([&] { return change(*call, std::move(arguments)...); });
    }
  };
}

absl::StatusOr<std::shared_ptr<Call>> Call::Open(State& state, Tenant& tenant, CallSpec spec,
                                                 std::function<void()> wake) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  ABSL_RETURN_IF_ERROR(
      kernels::CheckPrecision(spec.request, state.backend->traits(), spec.grad_bias.has_value()));
  // A draining server still lets a step that has begun reach its end.
  if (!spec.contribution || !tenant.accumulators.Contains(spec.contribution->accumulator)) {
    ABSL_RETURN_IF_ERROR(state.CheckNotDraining());
  }
  std::shared_ptr<Call> call(new Call(state, tenant, std::move(spec), std::move(wake)));
  {
    const absl::MutexLock lock(call->mu_);  // What follows a wait finds the call in order.
    ABSL_RETURN_IF_ERROR(call->memory_->ReserveOnHost(call->spec_));
    ABSL_RETURN_IF_ERROR(call->spec_.teacher_rows ? call->AwaitTeachers() : call->Reserve());
  }
  tenant.calls.Add(call->id_, call);
  return call;
}

void Call::Update(absl::FunctionRef<absl::Status()> change) {
  const absl::MutexLock lock(mu_);
  if (!status_.ok()) return;
  times_.active = absl::Now();
  status_ = change();
  if (status_.ok()) status_ = Advance();
  Announce();
}

void Call::Announce() {
  if (!status_.ok()) CancelJob();
  streams_.Wake();
}

void Call::CancelJob() {
  if (job_ && sum_.stage() != CallSum::Stage::kOnRecord) state_.scheduler.Cancel(job_);
}

void Call::Enter(Stage next) {
  CHECK_EQ(static_cast<int>(next), static_cast<int>(stage_) + 1);
  stage_ = next;
}

absl::Status Call::AwaitTeachers() {
  const auto answered = Callback<absl::Status>([](Call& self, const absl::Status& status) {
    self.times_.for_teachers = absl::Now() - self.times_.opened;
    return status.ok() ? self.Reserve() : status;
  });
  const auto post = [&workers = state_.workers, answered](const absl::Status& status) {
    workers.Post([answered, status] { answered(status); });
  };
  ABSL_ASSIGN_OR_RETURN(ticket_,
                        state_.teachers.Await(tenant_.name, std::move(spec_.queries), post));
  return absl::OkStatus();
}

absl::Status Call::Reserve() {
  Enter(Stage::kQueued);
  const auto admit = Callback([](Call& self) { return self.Admit(); });
  return memory_->Reserve(spec_, [&workers = state_.workers, admit] { workers.Post(admit); });
}

absl::Status Call::Admit() {
  ABSL_RETURN_IF_ERROR(PrepareInputs());
  ABSL_RETURN_IF_ERROR(PrepareOutputs());
  spec_.request.owner = memory_;
  times_.admitted = times_.received = absl::Now();
  Enter(Stage::kAdmitted);
  return absl::OkStatus();
}

absl::Status Call::PrepareInputs() {
  kernels::Request& request = spec_.request;
  if (!spec_.scores_teacher) {
    ABSL_ASSIGN_OR_RETURN(request.hidden.data, memory_->Allocate(request.hidden.bytes()));
    inputs_.AddHidden("hidden", request.hidden);
  }
  if (request.teacher_head) {
    ABSL_ASSIGN_OR_RETURN(request.teacher_hidden.data,
                          memory_->Allocate(request.teacher_hidden.bytes()));
    inputs_.AddHidden("teacher_hidden", request.teacher_hidden);
  }
  if (spec_.teacher_rows) ABSL_RETURN_IF_ERROR(FetchTeacherRows());
  for (const auto& [name, input] : spec_.small_inputs) {
    kernels::Values& values = request.batch.inputs[name];
    if (input.integers) values.emplace<std::vector<int64_t>>();
    std::visit(
        [&](auto& vector) {
          vector.resize(input.count);
          inputs_.AddSmall(name, vector.data(), input.bytes());
        },
        values);
  }
  return absl::OkStatus();
}

// The workers copy the blocks from the cache while the client sends its own rows.
absl::Status Call::FetchTeacherRows() {
  const std::shared_ptr<const TeacherRows> rows = spec_.teacher_rows;
  ABSL_ASSIGN_OR_RETURN(std::byte* const buffer, memory_->Allocate(rows->device_bytes()));
  spec_.PlaceTeacherRows(buffer);
  inputs_.AddTeacherRows();
  const auto ticket = std::make_shared<TeacherStore::Ticket>(std::move(ticket_));
  for (const TeacherRows::Block& block : rows->Blocks()) {
    state_.workers.Post([weak = weak_from_this(), rows, ticket, block, buffer] {
      const std::shared_ptr<Call> call = weak.lock();
      if (!call) return;
      const absl::Status copied =
          rows->Copy(block, ticket->sequences, *call->state_.backend, buffer);
      call->Update([&] {
        call->inputs_.MarkTeacherRowsArrived(block.begin, block.end);
        return copied;
      });
    });
  }
  return absl::OkStatus();
}

absl::Status Call::PrepareOutputs() {
  if (spec_.grad_input) {
    kernels::Matrix& grad_input = spec_.request.grad_input = spec_.grad_input_shape();
    ABSL_ASSIGN_OR_RETURN(grad_input.data, memory_->Allocate(grad_input.bytes()));
    outputs_[Gradient::kInput] = {grad_input, *spec_.grad_input};
  }
  if (!spec_.wants_head_gradient()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(sum_.Open(spec_.head_gradient(), *memory_));
  if (spec_.contribution) return absl::OkStatus();
  const kernels::HeadGradient& own = *sum_.target();
  if (spec_.grad_weight) outputs_[Gradient::kWeight] = {own.weight(), *spec_.grad_weight};
  if (spec_.grad_bias) outputs_[Gradient::kBias] = {own.bias(), *spec_.grad_bias};
  return absl::OkStatus();
}

absl::Status Call::Advance() {
  if (stage_ == Stage::kAdmitted && inputs_.small_complete()) ABSL_RETURN_IF_ERROR(StartJob());
  if (stage_ < Stage::kRunning) return absl::OkStatus();

  const int64_t rows = inputs_.rows_arrived();
  if (sum_.CanCommit(*job_, rows, stage_ == Stage::kReduced)) {
    const auto settled = [](Call& self, absl::Status status) {
      self.outputs_[Gradient::kWeight].SetAllReady();
      self.outputs_[Gradient::kBias].SetAllReady();
      return status;
    };
    ABSL_RETURN_IF_ERROR(sum_.Commit(job_, Callback<absl::Status>(settled)));
  }
  if (rows > rows_given_) state_.scheduler.SetRowsArrived(job_, rows_given_ = rows);
  return absl::OkStatus();
}

absl::Status Call::StartJob() {
  ABSL_ASSIGN_OR_RETURN(job_, state_.turns.Prepare(std::move(spec_.request),
                                                   spec_.wants_head_gradient(), tenant_.name));
  Enter(Stage::kRunning);
  const auto started = [](Call& self) {
    self.times_.started = absl::Now();
    return absl::OkStatus();
  };
  const auto grad_input_ready = [](Call& self, int64_t rows) {
    self.outputs_[Gradient::kInput].SetRowsReady(rows);
    return absl::OkStatus();
  };
  const auto failed = [](Call&, absl::Status status) { return status; };
  state_.scheduler.Start(job_, {Callback(started), Callback<int64_t>(grad_input_ready),
                                Callback<kernels::LossResult>(std::mem_fn(&Call::Reduced)),
                                Callback<absl::Status>(failed)});
  return absl::OkStatus();
}

absl::Status Call::Reduced(kernels::LossResult result) {
  outcome_ = std::make_shared<const Outcome>(times_.OutcomeOf(std::move(result), job_->flops()));
  Enter(Stage::kReduced);
  return absl::OkStatus();
}

void Call::Fail(const absl::Status& status) {
  Update([&] { return status; });
}

absl::Status Call::Join(std::function<void()> wake) {
  const absl::MutexLock lock(mu_);
  return streams_.Join(std::move(wake), stage_ >= Stage::kAdmitted);
}

absl::Status Call::Receive(std::string_view input, int64_t offset, const absl::Cord& bytes) {
  const auto size = static_cast<int64_t>(bytes.size());
  CallInputs::Destination to;
  {
    const absl::MutexLock lock(mu_);
    ABSL_RETURN_IF_ERROR(status_);
    ABSL_ASSIGN_OR_RETURN(to, inputs_.Claim(input, offset, size));
    ABSL_RETURN_IF_ERROR(memory_->PayForRanges(inputs_.ranges()));
  }
  if (size == 0) return absl::OkStatus();
  if (to.on_device) {
    ABSL_RETURN_IF_ERROR(state_.backend->Write(to.data, bytes));
  } else {
    std::ignore = absl::CopyCordToSpan(bytes, {reinterpret_cast<char*>(to.data), bytes.size()});
  }

  // Not through Update: a piece is no news to the streams unless it makes the call fail.
  const absl::MutexLock lock(mu_);
  ABSL_RETURN_IF_ERROR(status_);
  inputs_.MarkArrived(input, offset, size);
  times_.received = times_.active = absl::Now();
  status_ = Advance();
  if (!status_.ok()) Announce();
  return status_;
}

absl::Status Call::Backward(double scale, std::optional<std::vector<float>> row_scales) {
  Update([&] { return sum_.SetUpstream({scale, std::move(row_scales)}); });
  return progress().status;
}

absl::Status Call::EndInput(bool is_lane) {
  Update([&]() -> absl::Status {
    streams_.EndInput();
    if (streams_.all_input_ended()) ABSL_RETURN_IF_ERROR(inputs_.CheckComplete());
    if (is_lane || sum_.has_upstream()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the input ended without the backward message that the header promised");
  });
  return progress().status;
}

Call::Progress Call::progress() const {
  const absl::MutexLock lock(mu_);
  return {.status = status_,
          .admitted = stage_ >= Stage::kAdmitted,
          .outcome = outcome_,
          .finished = stage_ == Stage::kReduced && sum_.stage() != CallSum::Stage::kOpen &&
                      streams_.all_input_ended() && outputs_.all_taken()};
}

std::optional<Call::Piece> Call::TakePiece() {
  const absl::MutexLock lock(mu_);
  if (!status_.ok()) return std::nullopt;
  const std::optional<Piece> piece = outputs_.Take(spec_.piece_bytes);
  if (!piece) return std::nullopt;
  times_.active = absl::Now();
  if (outputs_[piece->gradient].all_taken()) Announce();
  return piece;
}

absl::Time Call::client_deadline() const {
  const absl::MutexLock lock(mu_);
  const Options& options = state_.options;
  if (stage_ < Stage::kAdmitted) return absl::InfiniteFuture();
  if (!inputs_.complete()) return times_.active + options.idle_timeout;
  if (stage_ < Stage::kReduced || streams_.all_input_ended()) return absl::InfiniteFuture();
  return times_.active + (sum_.has_upstream() ? options.idle_timeout : options.open_call_timeout);
}

}  // namespace lossd::server
