#include "lossd/server/calls/call.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace lossd::server {
namespace {

constexpr int64_t kRangesPerReservation = 64;
constexpr int64_t kBytesPerRange = 128;

std::string_view Describe(const CallSpec& spec) {
  return spec.await_backward ? "a call that awaits its backward message" : "the call";
}

std::string NewCallId() {
  thread_local absl::BitGen random;
  return absl::StrFormat("%016x%016x", random(), random());
}

}  // namespace

Call::Call(State& state, Tenant& tenant, CallSpec spec)
    : state_(state), tenant_(tenant), id_(NewCallId()), spec_(std::move(spec)) {
  opened_at_ = active_at_ = absl::Now();
  if (!spec_.await_backward) upstream_.emplace();
}

Call::~Call() {
  tenant_.calls.Remove(id_);
  if (job_ && !on_record_) state_.scheduler.Cancel(std::move(job_));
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
  std::shared_ptr<Call> call(new Call(state, tenant, std::move(spec)));
  {
    const absl::MutexLock lock(call->mu_);  // What follows a wait finds the call in order.
    call->wakes_.push_back(std::move(wake));
    const MemoryBudget& budget = call->spec_.await_backward ? state.open_calls : state.calls;
    ABSL_RETURN_IF_ERROR(budget.CheckLimit(call->spec_.Bytes(), Describe(call->spec_)));
    ABSL_ASSIGN_OR_RETURN(
        call->memory_->on_host.emplace_back(),
        state.host.ReserveOrBusy(call->spec_.HostBytes(), "on the host, the call"));
    ABSL_RETURN_IF_ERROR(call->spec_.teacher_rows ? call->AwaitTeachers() : call->Reserve());
  }
  tenant.calls.Add(call->id_, call);
  return call;
}

// Until its teachers have answered, a call holds no device memory and stands in no queue for it.
absl::Status Call::AwaitTeachers() {
  const auto answered = Callback<absl::Status>([](Call& self, const absl::Status& status) {
    self.teacher_time_ = absl::Now() - self.opened_at_;
    return status.ok() ? self.Reserve() : status;
  });
  const auto post = [&workers = state_.workers, answered](const absl::Status& status) {
    workers.Post([answered, status] { answered(status); });
  };
  ABSL_ASSIGN_OR_RETURN(ticket_, state_.teachers.Await(std::move(spec_.lessons), post));
  return absl::OkStatus();
}

absl::Status Call::Reserve() {
  const auto admit = [&workers = state_.workers, admit = Callback([](Call& self) {
                                                   return self.Admit();
                                                 })] { workers.Post(admit); };
  ABSL_ASSIGN_OR_RETURN(memory_->reservation,
                        spec_.await_backward
                            ? state_.open_calls.Reserve(spec_.Bytes(), Describe(spec_))
                            : state_.calls.Enqueue(spec_.Bytes(), Describe(spec_), admit));
  if (spec_.await_backward) admit();
  return absl::OkStatus();
}

// The workers copy the blocks from the cache while the client sends its own rows.
absl::Status Call::FetchTeacherRows() {
  const std::shared_ptr<const TeacherRows> rows = spec_.teacher_rows;
  ABSL_ASSIGN_OR_RETURN(kernels::Buffer memory, state_.backend->Allocate(rows->device_bytes()));
  std::byte* const buffer = memory_->buffers.emplace_back(std::move(memory)).get();
  spec_.PlaceTeacherRows(buffer);
  const auto ticket = std::make_shared<TeacherStore::Ticket>(std::move(ticket_));
  for (const TeacherRows::Block& block : rows->Blocks()) {
    state_.workers.Post([weak = weak_from_this(), rows, ticket, block, buffer] {
      const std::shared_ptr<Call> call = weak.lock();
      if (!call) return;
      const absl::Status copied =
          rows->Copy(block, ticket->sequences, *call->state_.backend, buffer);
      call->Update([&] {
        call->teacher_rows_arrived_.Add(block.begin, block.end);
        return copied;
      });
    });
  }
  return absl::OkStatus();
}

absl::Status Call::PayForGaps() {
  if (inputs_.ranges() < std::ssize(memory_->on_host) * kRangesPerReservation)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Reservation more,
                        state_.host.ReserveOrBusy(kRangesPerReservation * kBytesPerRange,
                                                  "the record of the pieces"));
  memory_->on_host.push_back(std::move(more));
  return absl::OkStatus();
}

void Call::Update(absl::FunctionRef<absl::Status()> change) {
  const absl::MutexLock lock(mu_);
  if (!status_.ok()) return;
  active_at_ = absl::Now();
  status_ = change();
  if (status_.ok()) status_ = Advance();
  Announce();
}

void Call::Announce() {
  if (!status_.ok() && job_ && !on_record_) state_.scheduler.Cancel(job_);
  for (const auto& wake : wakes_) wake();
}

void Call::Fail(const absl::Status& status) {
  Update([&] { return status; });
}

absl::Status Call::Admit() {
  kernels::Request& request = spec_.request;
  const auto allocate = [&](kernels::Matrix& matrix) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(kernels::Buffer buffer, state_.backend->Allocate(matrix.bytes()));
    matrix.data = memory_->buffers.emplace_back(std::move(buffer)).get();
    return absl::OkStatus();
  };
  if (!spec_.scores_teacher) {
    ABSL_RETURN_IF_ERROR(allocate(request.hidden));
    inputs_.AddHidden("hidden", request.hidden);
  }
  if (request.teacher_head) {
    ABSL_RETURN_IF_ERROR(allocate(request.teacher_hidden));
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

  if (spec_.grad_input) {
    request.grad_input = spec_.grad_input_shape();
    ABSL_RETURN_IF_ERROR(allocate(request.grad_input));
    download(Gradient::kInput) = {request.grad_input, *spec_.grad_input};
  }
  if (spec_.contribution) {
    ABSL_ASSIGN_OR_RETURN(
        target_, tenant_.accumulators.Open(spec_.contribution->accumulator, spec_.head_gradient()));
  } else if (spec_.wants_head_gradient()) {
    ABSL_ASSIGN_OR_RETURN(auto own,
                          kernels::HeadGradient::Allocate(*state_.backend, spec_.head_gradient()));
    // The sum's memory is under the call's reservation, which therefore lasts as long as it does.
    target_ = {own.release(), [memory = memory_](kernels::HeadGradient* sum) mutable {
                 delete sum;
                 memory.reset();
               }};
    if (spec_.grad_weight) download(Gradient::kWeight) = {target_->weight(), *spec_.grad_weight};
    if (spec_.grad_bias) download(Gradient::kBias) = {target_->bias(), *spec_.grad_bias};
  }
  request.owner = memory_;
  admitted_at_ = received_at_ = absl::Now();
  return absl::OkStatus();
}

absl::Status Call::Advance() {
  if (!admitted_at_ || !inputs_.small_complete()) return absl::OkStatus();
  if (!job_) ABSL_RETURN_IF_ERROR(StartJob());

  const bool row_weights_known = job_->weights_known_early() || outcome_;
  // A sum that others share takes nothing from a call that might yet break off.
  const int64_t rows = std::min(inputs_.rows_arrived(),
                                spec_.teacher_rows ? teacher_rows_arrived_.Prefix() : INT64_MAX);
  const bool rows_certain = !spec_.contribution || rows == job_->shapes().input_rows;
  if (target_ && !committed_ && upstream_ && row_weights_known && rows_certain) {
    ABSL_RETURN_IF_ERROR(Commit());
  }
  if (rows > rows_announced_) {
    state_.scheduler.SetRowsArrived(job_, rows_announced_ = rows);
  }
  return absl::OkStatus();
}

absl::Status Call::StartJob() {
  ABSL_ASSIGN_OR_RETURN(job_, state_.turns.Prepare(std::move(spec_.request), target_ != nullptr));
  const auto started = [](Call& self) {
    self.started_at_ = absl::Now();
    return absl::OkStatus();
  };
  const auto grad_input_ready = [](Call& self, int64_t rows) {
    self.download(Gradient::kInput).SetRowsReady(rows);
    return absl::OkStatus();
  };
  const auto reduced = [](Call& self, kernels::LossResult result) {
    self.outcome_ = std::make_shared<const Outcome>(
        std::move(result), self.job_->flops(), *self.admitted_at_ - self.opened_at_,
        self.received_at_ - *self.admitted_at_, absl::Now() - self.started_at_, self.teacher_time_);
    return absl::OkStatus();
  };
  const auto failed = [](Call&, absl::Status status) { return status; };
  state_.scheduler.Start(job_,
                         {Callback(started), Callback<int64_t>(grad_input_ready),
                          Callback<kernels::LossResult>(reduced), Callback<absl::Status>(failed)});
  return absl::OkStatus();
}

absl::Status Call::Commit() {
  if (upstream_->row_scales) {
    const int64_t rows = job_->shapes().input_rows;
    if (!job_->weights_known_early()) {
      return absl::InvalidArgumentError("row_scales has no meaning for a loss on sequences");
    }
    if (std::ssize(*upstream_->row_scales) != rows) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "row_scales has %d entries, but there are %d rows", upstream_->row_scales->size(), rows));
    }
  }
  committed_ = true;
  const auto commit = [&] {
    state_.scheduler.Commit(job_, target_, upstream_->scale, std::move(upstream_->row_scales));
  };
  if (spec_.contribution) {
    return tenant_.accumulators.Record(spec_.contribution->accumulator, target_,
                                       spec_.contribution->id, [&] {
                                         on_record_ = true;
                                         commit();
                                       });
  }
  commit();
  state_.scheduler.Settle(target_, Callback<absl::Status>([](Call& self, absl::Status status) {
                            self.download(Gradient::kWeight).SetAllReady();
                            self.download(Gradient::kBias).SetAllReady();
                            return status;
                          }));
  return absl::OkStatus();
}

absl::Status Call::Join(std::function<void()> wake) {
  const absl::MutexLock lock(mu_);
  if (!admitted_at_ || std::ssize(wakes_) > spec_.lanes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the call has no room for another lane; it declared %d", spec_.lanes));
  }
  wakes_.push_back(std::move(wake));
  return absl::OkStatus();
}

absl::Status Call::Receive(std::string_view input, int64_t offset, const absl::Cord& bytes) {
  const auto size = static_cast<int64_t>(bytes.size());
  CallInputs::Destination to;
  {
    const absl::MutexLock lock(mu_);
    ABSL_RETURN_IF_ERROR(status_);
    ABSL_ASSIGN_OR_RETURN(to, inputs_.Claim(input, offset, size));
    ABSL_RETURN_IF_ERROR(PayForGaps());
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
  received_at_ = active_at_ = absl::Now();
  status_ = Advance();
  if (!status_.ok()) Announce();
  return status_;
}

absl::Status Call::Backward(double scale, std::optional<std::vector<float>> row_scales) {
  Update([&] {
    if (upstream_) {
      return absl::InvalidArgumentError(
          "a backward message is allowed once, and only if the header has await_backward");
    }
    upstream_ = {scale, std::move(row_scales)};
    return absl::OkStatus();
  });
  return progress().status;
}

absl::Status Call::EndInput(bool is_lane) {
  Update([&]() -> absl::Status {
    if (++inputs_ended_ > spec_.lanes) ABSL_RETURN_IF_ERROR(inputs_.CheckComplete());
    if (is_lane || upstream_) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the input ended without the backward message that the header promised");
  });
  return progress().status;
}

Call::Progress Call::progress() const {
  const absl::MutexLock lock(mu_);
  return {.status = status_,
          .admitted = admitted_at_.has_value(),
          .outcome = outcome_,
          .finished = inputs_ended_ > spec_.lanes && outcome_ && (committed_ || !target_) &&
                      std::ranges::all_of(downloads_, &Download::all_taken)};
}

std::optional<Call::Piece> Call::TakePiece() {
  const absl::MutexLock lock(mu_);
  for (const Gradient gradient : {Gradient::kInput, Gradient::kBias, Gradient::kWeight}) {
    if (!status_.ok() || !download(gradient).has_piece()) continue;
    active_at_ = absl::Now();
    Piece piece = {gradient, download(gradient).Take(spec_.piece_bytes)};
    if (download(gradient).all_taken()) Announce();
    return piece;
  }
  return std::nullopt;
}

absl::Time Call::client_deadline() const {
  const absl::MutexLock lock(mu_);
  if (!admitted_at_) return absl::InfiniteFuture();
  if (!inputs_.complete()) return active_at_ + state_.options.idle_timeout;
  if (!outcome_ || inputs_ended_ > spec_.lanes) return absl::InfiniteFuture();
  return active_at_ + (upstream_ ? state_.options.idle_timeout : state_.options.open_call_timeout);
}

}  // namespace lossd::server
