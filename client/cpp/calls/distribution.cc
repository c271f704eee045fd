// Client::ComputeDistribution. Each connection takes a range of the live rows, as a call of its
// own.

#include "lossd/client/distribution.h"

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/client.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/tensors/views.h"
#include "lossd/client/transport/connections.h"
#include "lossd/client/transport/parallel.h"
#include "lossd/client/transport/rpc.h"
#include "lossd/kernels/api/checks.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::client {
namespace {

using internal::PackedRows;
using internal::RowSelection;

constexpr int64_t kBlockBytes = 2 << 20;

// The checked request, without its ignored rows.
struct Batch {
  v1::DistributionHeader header;
  RowSelection live;
  PackedRows student, teacher, grad, elements;

  int64_t RowBytes(const PackedRows& tensor) const {
    return tensor.bytes() / std::max<int64_t>(live.size(), 1);
  }
};

// What one range of rows gave.
struct Part {
  v1::Summary summary;
  std::map<std::string, std::string> series;
};

absl::Status TakeLabels(const DistributionRequest& request, Batch& batch) {
  const int64_t rows = internal::CountRows(request.student), vocab = request.student.shape.back();
  batch.live = RowSelection::All(rows);
  if (!request.labels) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto labels, internal::CopyIntegers("labels", *request.labels));
  ABSL_RETURN_IF_ERROR(kernels::CheckEntries("labels", std::ssize(labels), rows));
  const auto is_live = [&](int64_t row) { return labels[row] != request.ignore_index; };
  batch.live = RowSelection::Where(rows, is_live);
  if (!request.objective.has_cross_entropy()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(kernels::CheckLabels("labels", labels, vocab, request.ignore_index));
  const std::vector<int64_t> packed = batch.live.Gather(labels);
  batch.header.set_labels(packed.data(), packed.size() * sizeof(int64_t));
  return absl::OkStatus();
}

absl::StatusOr<Batch> Prepare(const DistributionRequest& request) {
  const std::vector<int64_t>& shape = request.student.shape;
  ABSL_RETURN_IF_ERROR(internal::CheckFloats("student", request.student));
  if (shape.size() < 2) {
    return absl::InvalidArgumentError(
        absl::StrFormat("student has shape [%d], but must be [rows, vocab]", shape[0]));
  }
  Batch batch;
  ABSL_RETURN_IF_ERROR(TakeLabels(request, batch));
  v1::DistributionHeader& header = batch.header;
  *header.mutable_objective() = request.objective;
  *header.mutable_denominators() = request.denominators;
  header.set_ignore_index(request.ignore_index);
  if (request.upstream_scale) header.set_upstream_scale(*request.upstream_scale);
  if (request.class_weights) {
    ABSL_ASSIGN_OR_RETURN(const auto weights,
                          internal::CopyFloats("class_weights", *request.class_weights));
    header.set_class_weights(weights.data(), weights.size() * sizeof(float));
  }

  const auto pack = [&](std::string_view name, const TensorView& view, PackedRows& packed) {
    const absl::Status fits = internal::CheckFloats(name, view, shape);
    if (fits.ok()) packed = PackedRows(view, batch.live);
    return fits;
  };
  const std::vector<int64_t> sent = {batch.live.size(), shape.back()};
  batch.student = PackedRows(request.student, batch.live);
  *header.mutable_student() = internal::WireSpec(request.student.dtype, sent);
  if (request.teacher) {
    ABSL_RETURN_IF_ERROR(pack("teacher", *request.teacher, batch.teacher));
    *header.mutable_teacher() = internal::WireSpec(request.teacher->dtype, sent);
  }
  if (request.grad) {
    ABSL_RETURN_IF_ERROR(pack("grad", *request.grad, batch.grad));
    header.set_grad_dtype(internal::WireDType(request.grad->dtype));
  }
  if (request.elements) {
    ABSL_RETURN_IF_ERROR(pack("elements", *request.elements, batch.elements));
    header.set_elements_dtype(internal::WireDType(request.elements->dtype));
  }
  const int64_t row_bytes = batch.RowBytes(batch.student) + batch.RowBytes(batch.teacher);
  header.set_block_rows(
      row_bytes == 0 ? 1 : std::clamp<int64_t>(kBlockBytes / row_bytes, 1, kMaxBlockRows));
  return batch;
}

absl::Status Attempt(internal::Connections& connections, const Batch& batch, int64_t begin,
                     int64_t end, const internal::Deadline& deadline, Part& part) {
  part = {};
  internal::Lender lender;
  internal::Rpc rpc(connections, deadline);
  const auto stream = rpc.stub().ComputeDistribution(rpc.context());
  absl::Status read;
  std::jthread sender([&] {
    v1::ComputeDistributionRequest request;
    *request.mutable_header() = batch.header;
    request.mutable_header()->mutable_rows()->set_begin(begin);
    request.mutable_header()->mutable_rows()->set_end(end);
    bool open = stream->Write(request);
    for (int64_t row = begin; open && row < end; row += batch.header.block_rows()) {
      const auto rows_of = [&](const PackedRows& tensor) {
        const int64_t rows = std::min(batch.header.block_rows(), end - row);
        return tensor.Read(row * batch.RowBytes(tensor), rows * batch.RowBytes(tensor), lender);
      };
      const auto student = rows_of(batch.student), teacher = rows_of(batch.teacher);
      read = student.ok() ? teacher.status() : student.status();
      if (!read.ok()) return rpc.Cancel();
      request.mutable_block()->set_student(*student);
      request.mutable_block()->set_teacher(*teacher);
      open = stream->Write(request);
    }
    if (open) stream->WritesDone();
  });

  absl::Status copied;
  int64_t grad_at = begin * batch.RowBytes(batch.grad);
  int64_t elements_at = begin * batch.RowBytes(batch.elements);
  const auto store = [&](const PackedRows& tensor, int64_t& at, const absl::Cord& data) {
    copied.Update(tensor.Write(at, data));
    at += data.size();
  };
  for (v1::ComputeDistributionResponse response; stream->Read(&response);) {
    if (response.has_grad()) store(batch.grad, grad_at, response.grad());
    if (response.has_elements()) store(batch.elements, elements_at, response.elements());
    if (response.has_series()) part.series[response.series().name()] += response.series().data();
    if (response.has_summary()) part.summary = response.summary();
  }
  sender.join();
  read.Update(rpc.ToStatus(stream->Finish()));
  return read.ok() ? copied : read;
}

template <typename T>
Values JoinSeries(const std::string& name, const RowSelection& live, std::map<int64_t, Part>& parts,
                  T ignored) {
  std::string bytes;
  for (auto& [begin, part] : parts) bytes += part.series[name];
  std::vector<T> values(live.size());
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return live.Scatter(values, ignored);
}

Result Join(const Batch& batch, std::map<int64_t, Part>& parts) {
  Result result;
  for (const auto& [begin, part] : parts) {
    result.loss += part.summary.loss();
    result.live_rows += part.summary.live_rows();
    for (const auto& [name, metric] : part.summary.metrics()) {
      result.metrics[name].sum += metric.sum();
      result.metrics[name].count += metric.count();
    }
  }
  result.timings = parts.begin()->second.summary.timings();
  result.per_row["loss"] = JoinSeries("loss", batch.live, parts, 0.f);
  if (batch.header.objective().has_cross_entropy()) {
    result.per_row["z_loss"] = JoinSeries("z_loss", batch.live, parts, 0.f);
    result.per_row["prediction"] = JoinSeries("prediction", batch.live, parts, int64_t{-1});
  }
  return result;
}

}  // namespace

absl::StatusOr<Result> Client::ComputeDistribution(const DistributionRequest& request) const {
  ABSL_ASSIGN_OR_RETURN(const Batch batch, Prepare(request));
  ABSL_ASSIGN_OR_RETURN(const internal::Deadline deadline, connections_->Begin(request.timeout));
  const int64_t rows = batch.live.size();
  const int streams = connections_->StreamsFor(batch.student.bytes() + batch.teacher.bytes() +
                                               batch.grad.bytes() + batch.elements.bytes());
  absl::Mutex mu;
  std::map<int64_t, Part> parts;  // By first row, so that they add up in a fixed order.
  const auto run = [&](int64_t begin, int64_t end) {
    Part part;
    const absl::Status status = connections_->Retry(
        deadline, [&] { return Attempt(*connections_, batch, begin, end, deadline, part); });
    const absl::MutexLock lock(mu);
    parts[begin] = std::move(part);
    return status;
  };
  ABSL_RETURN_IF_ERROR(internal::ForEachRange(rows, std::clamp<int64_t>(rows, 1, streams), run));
  if (rows == 0) {
    ABSL_RETURN_IF_ERROR(batch.grad.Write(0, {}));
    ABSL_RETURN_IF_ERROR(batch.elements.Write(0, {}));
  }
  return Join(batch, parts);
}

}  // namespace lossd::client
