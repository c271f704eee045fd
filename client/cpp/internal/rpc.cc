#include "lossd/client/internal/rpc.h"

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "grpcpp/channel.h"
#include "lossd/client/internal/parallel.h"
#include "lossd/client/internal/views.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::client::internal {
namespace {

// Nothing waits for a head's first rows, so its pieces can be larger than a call's.
constexpr int64_t kHeadPieceBytes = 4 * kPieceBytes;

constexpr absl::Duration kClaimPause = absl::Milliseconds(20);
constexpr absl::Duration kTeacherPause = absl::Milliseconds(100);

using Stub = v1::LossService::Stub;

template <typename Request, typename Response>
absl::StatusOr<Response> CallUnary(Connections& connections,
                                   grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                   const Request& request, absl::Time deadline) {
  Response response;
  ABSL_RETURN_IF_ERROR(connections.Retry(deadline, [&] {
    Stub stub(connections.Take(1)[0]);
    const auto context = connections.NewContext(deadline);
    return ToStatus((stub.*method)(context.get(), request, &response), *context);
  }));
  return response;
}

// Cuts a tensor's rows into a range for each connection that it is worth, and moves all at once.
absl::Status OverThePool(Connections& connections, int64_t rows, int64_t bytes,
                         absl::FunctionRef<absl::Status(const v1::RowRange&)> move) {
  const auto parts = static_cast<int>(std::clamp<int64_t>(rows, 1, connections.StreamsFor(bytes)));
  return ForEachRange(rows, parts, [&](int64_t begin, int64_t end) {
    v1::RowRange range;
    range.set_begin(begin);
    range.set_end(end);
    return move(range);
  });
}

// Whether this client must upload. Waits while another does.
absl::StatusOr<bool> Claim(Connections& connections, const v1::HeadRef& ref, absl::Time deadline) {
  v1::ClaimHeadRequest request;
  *request.mutable_ref() = ref;
  while (true) {
    const auto answer = CallUnary(connections, &Stub::ClaimHead, request, deadline);
    if (absl::IsUnimplemented(answer.status())) return true;  // An older server.
    ABSL_RETURN_IF_ERROR(answer.status());
    if (answer->complete() || answer->granted()) return !answer->complete();
    if (absl::Now() + 2 * kClaimPause >= deadline) {
      return absl::DeadlineExceededError(absl::StrFormat(
          "another client's upload of the head \"%s\" outlasted the timeout", ref.name()));
    }
    absl::SleepFor(kClaimPause);
  }
}

}  // namespace

absl::Status PutHead(Connections& connections, const v1::PutHeadHeader& header,
                     const PackedRows& weight, const PackedRows& bias, absl::Time deadline) {
  const int64_t vocab = header.spec().weight().shape(0);
  std::atomic<bool> complete = false;
  const auto put_rows = [&](const v1::RowRange& rows) -> absl::Status {
    Lender lender;
    Stub stub(connections.Take(1)[0]);
    const auto context = connections.NewContext(deadline);
    v1::PutHeadResponse response;
    const auto writer = stub.PutHead(context.get(), &response);
    v1::PutHeadRequest request;
    *request.mutable_header() = header;
    *request.mutable_header()->mutable_rows() = rows;
    // A write fails once the server has answered, which it does at once if it holds the head.
    bool open = writer->Write(request);
    for (const PackedRows* tensor : {&bias, &weight}) {
      const int64_t row_bytes = tensor->bytes() / vocab;
      const int64_t end = rows.end() * row_bytes;
      for (int64_t offset = rows.begin() * row_bytes; open && offset < end;
           offset += kHeadPieceBytes) {
        const absl::Cord data =
            tensor->Read(offset, std::min(kHeadPieceBytes, end - offset), lender);
        request.Clear();
        tensor == &bias ? request.set_bias(data) : request.set_weight(data);
        open = writer->Write(request);
      }
    }
    if (open) writer->WritesDone();
    ABSL_RETURN_IF_ERROR(ToStatus(writer->Finish(), *context));
    if (response.complete()) complete = true;
    return absl::OkStatus();
  };
  // All ranges are sent again, since a restart loses those that had arrived too.
  return connections.Retry(deadline, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const bool granted, Claim(connections, header.spec().ref(), deadline));
    if (!granted && !header.keep()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(OverThePool(connections, vocab, weight.bytes(), put_rows));
    return complete ? absl::OkStatus() : absl::AbortedError("the server lost part of the upload");
  });
}

absl::Status ReadAccumulator(Connections& connections, v1::ReadAccumulatorRequest request,
                             const MutableTensorView& target, absl::Time deadline) {
  request.set_dtype(WireDType(target.dtype));
  request.set_piece_bytes(3 * kPieceBytes);  // Fewer messages, each within gRPC's default limit.
  const PackedRows packed(target);
  const int64_t vocab = target.shape[0];
  const int64_t row_bytes = packed.bytes() / vocab;
  const auto read_rows = [&](const v1::RowRange& rows) -> absl::Status {
    Stub stub(connections.Take(1)[0]);
    v1::ReadAccumulatorRequest part = request;
    *part.mutable_rows() = rows;
    const auto context = connections.NewContext(deadline);
    const auto reader = stub.ReadAccumulator(context.get(), part);
    const int64_t begin = rows.begin() * row_bytes;
    const int64_t expected = (rows.end() - rows.begin()) * row_bytes;
    int64_t received = 0;
    absl::Status copied;
    for (v1::ReadAccumulatorResponse response; reader->Read(&response);) {
      const auto size = static_cast<int64_t>(response.data().size());
      if (size <= expected - received)
        copied.Update(packed.Write(begin + received, response.data()));
      received += size;
    }
    ABSL_RETURN_IF_ERROR(ToStatus(reader->Finish(), *context));
    if (received == expected) return copied;
    return absl::InvalidArgumentError(absl::StrFormat(
        "rows [%d, %d) of the accumulator have %d bytes, but those of the view have %d",
        rows.begin(), rows.end(), received, expected));
  };
  return OverThePool(connections, vocab, packed.bytes(), [&](const v1::RowRange& rows) {
    return connections.Retry(deadline, [&] { return read_rows(rows); });
  });
}

absl::StatusOr<v1::ListHeadsResponse> ListHeads(Connections& connections,
                                                const v1::ListHeadsRequest& request,
                                                absl::Time deadline) {
  return CallUnary(connections, &Stub::ListHeads, request, deadline);
}

absl::StatusOr<v1::DropHeadResponse> DropHead(Connections& connections,
                                              const v1::DropHeadRequest& request,
                                              absl::Time deadline) {
  return CallUnary(connections, &Stub::DropHead, request, deadline);
}

absl::StatusOr<v1::DropAccumulatorResponse> DropAccumulator(
    Connections& connections, const v1::DropAccumulatorRequest& request, absl::Time deadline) {
  return CallUnary(connections, &Stub::DropAccumulator, request, deadline);
}

absl::Status Prefetch(Connections& connections, const v1::PrefetchRequest& request,
                      absl::Time deadline) {
  Stub stub(connections.Take(1)[0]);
  const auto context = connections.NewContext(deadline);
  v1::PrefetchResponse response;
  return ToStatus(stub.Prefetch(context.get(), request, &response), *context);
}

absl::StatusOr<v1::ListTeachersResponse> ListTeachers(Connections& connections,
                                                      const v1::ListTeachersRequest& request,
                                                      absl::Time deadline) {
  return CallUnary(connections, &Stub::ListTeachers, request, deadline);
}

absl::StatusOr<v1::TeacherInfo> FindTeacher(Connections& connections, const v1::TeacherRef& ref,
                                            absl::Time until, absl::Time deadline) {
  v1::ListTeachersRequest request;
  request.set_name(ref.name());
  // The last request gets some time, so that the failure is the teacher's and not its own.
  deadline = std::max(deadline, until + absl::Seconds(1));
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const auto listed, ListTeachers(connections, request, deadline));
    for (const v1::TeacherInfo& info : listed.teachers()) {
      if (!ref.has_version() || info.spec().version() == ref.version()) return info;
    }
    if (absl::Now() + kTeacherPause < until) {
      absl::SleepFor(kTeacherPause);
    } else if (listed.teachers().empty()) {
      return absl::NotFoundError(absl::StrFormat(
          "the server has no teacher \"%s\"; start its worker with `lossd teacher`", ref.name()));
    } else {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the server has only other versions of the teacher \"%s\"; call GetTeacher again to take "
          "the current one",
          ref.name()));
    }
  }
}

absl::StatusOr<v1::DropTeacherResponse> DropTeacher(Connections& connections,
                                                    const v1::DropTeacherRequest& request,
                                                    absl::Time deadline) {
  return CallUnary(connections, &Stub::DropTeacher, request, deadline);
}

absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(Connections& connections,
                                                        absl::Time deadline) {
  return CallUnary(connections, &Stub::GetServerInfo, v1::GetServerInfoRequest(), deadline);
}

}  // namespace lossd::client::internal
