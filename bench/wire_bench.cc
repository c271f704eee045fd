// The wire from C++: lossd::client, and bare gRPC streams that move the same bytes and do nothing
// with them. It is also the server of those streams, for C++ and for Python.

#include <malloc.h>

#include <iostream>
#include <memory>
#include <thread>

#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "grpcpp/grpcpp.h"
#include "lossd/bench/harness.h"
#include "lossd/client/client.h"
#include "lossd/v1/service.grpc.pb.h"

ABSL_FLAG(std::string, role, "", "bare_server, bare_client or client.");
ABSL_FLAG(std::string, address, "", "The server's, for a client.");
ABSL_FLAG(int, connections, lossd::client::Options().connections, "For a client.");
ABSL_FLAG(int64_t, up, 0, "The MiB that bare_client sends.");
ABSL_FLAG(int64_t, down, 0, "The MiB that bare_client receives meanwhile.");

namespace lossd::bench {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Borrows two of lossd's RPCs: one swallows what it is sent, and one sends `rows.end` MiB.
class BareService final : public v1::LossService::Service {
  grpc::Status PutHead(grpc::ServerContext*, grpc::ServerReader<v1::PutHeadRequest>* reader,
                       v1::PutHeadResponse*) override {
    for (v1::PutHeadRequest request; reader->Read(&request);) {
    }
    return grpc::Status::OK;
  }

  grpc::Status ReadAccumulator(grpc::ServerContext*, const v1::ReadAccumulatorRequest* request,
                               grpc::ServerWriter<v1::ReadAccumulatorResponse>* writer) override {
    v1::ReadAccumulatorResponse response;
    static const std::string bytes(kMiB, 'x');
    response.set_data(absl::MakeCordFromExternal(bytes, [] {}));
    for (int64_t i = 0; i < request->rows().end(); ++i) writer->Write(response);
    return grpc::Status::OK;
  }
};

void ServeBare() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // As lossd-server does.
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  BareService service;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .BuildAndStart();
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;
  std::cin.get();  // Until the parent closes it.
}

void SendBare(v1::LossService::Stub& stub, std::string_view bytes) {
  grpc::ClientContext context;
  v1::PutHeadRequest request;
  v1::PutHeadResponse response;
  const auto writer = stub.PutHead(&context, &response);
  for (size_t at = 0; at < bytes.size(); at += kMiB) {
    request.set_weight(absl::MakeCordFromExternal(bytes.substr(at, kMiB), [] {}));
    writer->Write(request);
  }
  writer->WritesDone();
  CHECK(writer->Finish().ok());
}

void ReceiveBare(v1::LossService::Stub& stub, int64_t count) {
  grpc::ClientContext context;
  v1::ReadAccumulatorRequest request;
  request.mutable_rows()->set_end(count);
  const auto reader = stub.ReadAccumulator(&context, request);
  for (v1::ReadAccumulatorResponse response; reader->Read(&response);) {
  }
  CHECK(reader->Finish().ok());
}

void TimeBare() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  const int count = absl::GetFlag(FLAGS_connections);
  std::vector<std::unique_ptr<v1::LossService::Stub>> stubs(count);
  for (auto& stub : stubs) {
    stub = v1::LossService::NewStub(grpc::CreateCustomChannel(
        absl::GetFlag(FLAGS_address), grpc::InsecureChannelCredentials(), arguments));
  }
  const std::string upload(absl::GetFlag(FLAGS_up) * kMiB, 'x');
  const int64_t down = absl::GetFlag(FLAGS_down);
  const double ms = MedianMs([&] {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) {
      const size_t size = upload.size() / count;
      if (size > 0)
        threads.emplace_back(SendBare, std::ref(*stubs[i]),
                             std::string_view(upload).substr(i * size, size));
      if (down > 0) threads.emplace_back(ReceiveBare, std::ref(*stubs[i]), (down + i) / count);
    }
  });
  std::cout << absl::StrFormat(R"({"ms": %g})", ms);
}

void TimeClient() {
  using client::DType;
  const auto lossd = client::Client::Create({.address = absl::GetFlag(FLAGS_address),
                                             .connections = absl::GetFlag(FLAGS_connections)})
                         .value();
  const int64_t rows = absl::GetFlag(FLAGS_rows);
  const int64_t vocab = absl::GetFlag(FLAGS_vocab);
  const int64_t hidden = absl::GetFlag(FLAGS_hidden);
  const int64_t teacher_hidden = absl::GetFlag(FLAGS_teacher_hidden);
  const auto load = [](std::string_view name, int64_t height, int64_t width) {
    return client::TensorView{Load(name).data(), DType::kBFloat16, {height, width}};
  };
  const client::TensorView weight = load("weight", vocab, hidden);
  const double put_ms = MedianMs([&] { CHECK_OK(lossd.PutHead("cpp", weight)); },
                                 [&] { CHECK_OK(lossd.DropHead("cpp")); });

  std::vector<uint16_t> grad_input(rows * hidden);
  const client::Accumulator accumulator = lossd.NewAccumulator();
  client::Request request = {
      .hidden = load("hidden", rows, hidden),
      .head = lossd.PutHead("cpp", weight).value(),
      .teacher_hidden = load("teacher_hidden", rows, teacher_hidden),
      .teacher_head = lossd.PutHead("cpp", load("teacher_weight", vocab, teacher_hidden)).value(),
      .labels = client::TensorView{Load("labels").data(), DType::kInt64, {rows}},
      .grad_input = client::MutableTensorView{grad_input.data(), DType::kBFloat16, {rows, hidden}},
      .accumulator = accumulator};
  request.objective.mutable_jsd();
  const auto call = [&] { CHECK_OK(lossd.Compute(request)); };
  const double call_ms = MedianMs(call);

  std::vector<uint16_t> grad_weight(vocab * hidden);
  const client::ReadOptions read = {
      client::MutableTensorView{grad_weight.data(), DType::kBFloat16, {vocab, hidden}}};
  const double read_ms = MedianMs([&] { CHECK_OK(accumulator.Read(read)); }, call);
  CHECK_OK(lossd.DropHead("cpp"));
  std::cout << absl::StrFormat(R"({"call_ms": %g, "put_ms": %g, "read_ms": %g})", call_ms, put_ms,
                               read_ms);
}

}  // namespace
}  // namespace lossd::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const std::string role = absl::GetFlag(FLAGS_role);
  if (role == "bare_server") {
    lossd::bench::ServeBare();
  } else if (role == "bare_client") {
    lossd::bench::TimeBare();
  } else {
    CHECK_EQ(role, "client");
    lossd::bench::TimeClient();
  }
}
