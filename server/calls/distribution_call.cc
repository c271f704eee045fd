#include "lossd/server/calls/distribution_call.h"

#include <cstring>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {
namespace {

using operators::LossTotals;
using operators::RowLoss;

constexpr int64_t kHostBytesPerBlockRow = 64;  // Its results, and their series.

template <typename T>
int64_t BytesOf(const std::optional<std::vector<T>>& values) {
  return values ? std::span(*values).size_bytes() : 0;
}

}  // namespace

DistributionCall::Layout::Layout(const DistributionSpec& spec) : bytes(0) {
  const auto place = [&](int64_t size) {
    return std::exchange(bytes, bytes + kernels::RoundUp(size, 256));
  };
  const auto place_output = [&](std::optional<kernels::DType> dtype) {
    return place(dtype ? spec.block_rows * spec.student.cols * SizeOf(*dtype) : 0);
  };
  place(sizeof(LossTotals) + spec.block_rows * sizeof(RowLoss));
  upstream = place(sizeof(float));
  labels = place(spec.labels ? (spec.end_row - spec.first_row) * sizeof(int64_t) : 0);
  class_weights = place(BytesOf(spec.class_weights));
  student = place(spec.block_rows * spec.student.row_bytes());
  teacher = place(spec.teacher ? spec.block_rows * spec.teacher->row_bytes() : 0);
  grad = place_output(spec.grad);
  terms = place_output(spec.elements);
}

DistributionCall::DistributionCall(State& state, DistributionSpec spec)
    : state_(state),
      spec_(std::move(spec)),
      layout_(spec_),
      opened_at_(absl::Now()),
      next_row_(spec_.first_row) {
  if (spec_.is_cross_entropy()) outcome_.result.metrics = {{"accuracy", {}}, {"z_loss", {}}};
}

absl::StatusOr<std::unique_ptr<DistributionCall>> DistributionCall::Open(
    State& state, const Tenant& tenant, DistributionSpec spec, std::function<void()> wake) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  ABSL_RETURN_IF_ERROR(state.CheckNotDraining());
  std::unique_ptr<DistributionCall> call(new DistributionCall(state, std::move(spec)));
  ABSL_RETURN_IF_ERROR(state.calls.CheckLimit(call->layout_.bytes, "the call"));
  ABSL_ASSIGN_OR_RETURN(
      call->on_host_,
      state.host.ReserveOrBusy(call->HostBytes(), "on the host, the call", tenant.name));
  const auto on_granted = [granted = call->granted_, wake = std::move(wake)] {
    *granted = true;
    wake();
  };
  ABSL_ASSIGN_OR_RETURN(call->on_device_, state.calls.Enqueue(call->layout_.bytes, "the call",
                                                              on_granted, tenant.name));
  return call;
}

int64_t DistributionCall::HostBytes() const {
  return kHostBytesPerCall + BytesOf(spec_.labels) + BytesOf(spec_.class_weights) +
         spec_.block_rows * (2 * spec_.input_row_bytes() + kHostBytesPerBlockRow);
}

absl::Status DistributionCall::Admit() {
  if (admitted_at_ || !*granted_) return absl::OkStatus();
  kernels::Backend& backend = *state_.backend;
  ABSL_ASSIGN_OR_RETURN(buffer_, backend.Allocate(layout_.bytes));
  if (spec_.upstream_scale) {
    ABSL_RETURN_IF_ERROR(
        backend.WriteArray<float>(At(layout_.upstream), {&*spec_.upstream_scale, 1}));
  }
  if (spec_.labels && spec_.end_row > spec_.first_row) {
    ABSL_RETURN_IF_ERROR(backend.WriteArray(
        At(layout_.labels),
        std::span(*spec_.labels).subspan(spec_.first_row, spec_.end_row - spec_.first_row)));
  }
  if (spec_.class_weights) {
    ABSL_RETURN_IF_ERROR(
        backend.WriteArray<float>(At(layout_.class_weights), *spec_.class_weights));
  }
  admitted_at_ = absl::Now();
  outcome_.queue_time = *admitted_at_ - opened_at_;
  return absl::OkStatus();
}

absl::Status DistributionCall::Receive(absl::Cord student, absl::Cord teacher) {
  const int64_t row_bytes = spec_.student.row_bytes();
  const int64_t size = student.size();
  const int64_t rows = size / row_bytes;
  if (next_row_ == spec_.end_row) {
    return absl::InvalidArgumentError("a block follows the call's last row");
  }
  const int64_t most = std::min(spec_.block_rows, spec_.end_row - next_row_);
  if (size % row_bytes != 0 || rows < 1 || rows > most) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the block at row %d has %d bytes of the student, but must have 1 to %d rows of %d bytes",
        next_row_, size, most, row_bytes));
  }
  const size_t expected = rows * (spec_.input_row_bytes() - row_bytes);
  if (teacher.size() != expected) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the block at row %d has %d bytes of the teacher, but must have %d",
                        next_row_, teacher.size(), expected));
  }
  waiting_.push_back({next_row_, std::move(student), std::move(teacher)});
  next_row_ += rows;
  outcome_.receive_time = absl::Now() - admitted_at_.value_or(opened_at_);
  return absl::OkStatus();
}

absl::Status DistributionCall::EndInput() {
  input_ended_ = true;
  if (next_row_ == spec_.end_row) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the input ended at row %d, but the call's rows are [%d, %d)", next_row_,
                      spec_.first_row, spec_.end_row));
}

absl::Status DistributionCall::Launch(int64_t first_row, int64_t rows,
                                      operators::Device device) const {
  const int64_t vocab = spec_.student.cols;
  const auto block = [&](int64_t offset, kernels::DType dtype) {
    return operators::Output{At(offset), dtype, {rows, vocab}};
  };
  const auto with_rows = [&](auto args) {
    if (spec_.labels) {
      args.labels = std::span(At<int64_t>(layout_.labels) + (first_row - spec_.first_row), rows);
    }
    args.ignore_index = spec_.ignore_index;
    if (spec_.upstream_scale) args.upstream = operators::Input{At(layout_.upstream)};
    if (spec_.grad) args.grad = block(layout_.grad, *spec_.grad);
    args.per_row = std::span(At<RowLoss>(sizeof(LossTotals)), rows);
    args.totals = At<LossTotals>(0);
    return args;
  };
  if (spec_.is_cross_entropy()) {
    auto args = with_rows(std::get<operators::CrossEntropyArgs>(spec_.loss));
    args.logits = block(layout_.student, spec_.student.dtype);
    args.check_labels = false;  // The spec has.
    if (spec_.class_weights)
      args.class_weights = std::span(At<float>(layout_.class_weights), vocab);
    return CrossEntropy(args, device);
  }
  auto args = with_rows(std::get<operators::DivergenceArgs>(spec_.loss));
  args.student = block(layout_.student, spec_.student.dtype);
  args.teacher = block(layout_.teacher, spec_.teacher->dtype);
  if (spec_.elements) args.elements = block(layout_.terms, *spec_.elements);
  return Divergence(args, device);
}

absl::StatusOr<std::vector<RowLoss>> DistributionCall::Score() {
  const absl::Time start = absl::Now();
  const Block block = std::move(waiting_.front());
  waiting_.pop_front();
  const int64_t rows = block.student.size() / spec_.student.row_bytes();
  kernels::Backend& backend = *state_.backend;
  ABSL_RETURN_IF_ERROR(backend.Write(At(layout_.student), block.student));
  if (spec_.teacher) ABSL_RETURN_IF_ERROR(backend.Write(At(layout_.teacher), block.teacher));
  ABSL_RETURN_IF_ERROR(backend.RunOperators(
      [&](operators::Device device) { return Launch(block.first_row, rows, device); }));

  LossTotals totals;
  std::vector<RowLoss> per_row(rows);
  std::string results(sizeof(totals) + rows * sizeof(RowLoss), 0);
  ABSL_RETURN_IF_ERROR(backend.ReadArray<char>(At(0), results));
  std::memcpy(&totals, results.data(), sizeof(totals));
  std::memcpy(per_row.data(), results.data() + sizeof(totals), rows * sizeof(RowLoss));

  kernels::LossResult& result = outcome_.result;
  result.loss += totals.loss;
  result.live_rows += totals.live_rows;
  if (spec_.is_cross_entropy()) {
    kernels::Metric &accuracy = result.metrics["accuracy"], &z_loss = result.metrics["z_loss"];
    accuracy.sum += totals.correct_rows;
    for (const RowLoss& row : per_row) z_loss.sum += row.z_loss;
    accuracy.count = z_loss.count = result.live_rows;
  }
  const auto offer = [&](int64_t offset, kernels::DType dtype) {
    Download download({At(offset), dtype, rows, spec_.student.cols}, dtype);
    download.SetAllReady();
    return download;
  };
  if (spec_.grad) grad_ = offer(layout_.grad, *spec_.grad);
  if (spec_.elements) terms_ = offer(layout_.terms, *spec_.elements);
  outcome_.compute_time += absl::Now() - start;
  return per_row;
}

}  // namespace lossd::server
