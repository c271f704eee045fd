#include "lossd/server/rpc/supervisor.h"

#include <gtest/gtest.h>

#include <future>

#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "lossd/tests/server/fallible_backend.h"
#include "lossd/tests/server/fixture.h"

namespace lossd::server {
namespace {

bool IsServing(const std::string& address) {
  grpc::GenericStubCallback stub(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));
  grpc::ClientContext context;
  const grpc::Slice empty;
  const grpc::ByteBuffer request(&empty, 1);
  grpc::ByteBuffer response;
  const auto answered = std::make_shared<std::promise<bool>>();
  stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                 [answered](const grpc::Status& status) { answered->set_value(status.ok()); });
  CHECK(answered->get_future().get());
  grpc::Slice bytes;
  CHECK(response.DumpToSingleSlice(&bytes).ok());
  return std::string(bytes.begin(), bytes.end()) == "\x08\x01";
}

TEST(SupervisorTest, AFatalDeviceErrorFailsItsCallAndHealthChecksAndEndsTheServer) {
  auto owned = std::make_unique<FallibleBackend>();
  FallibleBackend& backend = *owned;
  const auto state = State::Create({.workspace_bytes = 64 << 10}, std::move(owned)).value();
  Metrics metrics(*state);
  const auto server = RpcServer::Start({.listen = "127.0.0.1:0"}, *state, metrics).value();
  std::future<absl::Status> supervised = std::async(std::launch::async, [&] {
    return Supervise(*state, *server, absl::Hours(1), [](absl::Duration patience) {
      absl::SleepFor(patience);
      return 0;
    });
  });
  UploadHead(state->GetTenant(""), "head");
  const auto compute = [&] {
    Caller caller(*state, CrossEntropySpec(state->GetTenant(""), 20));
    caller.SendRows();
    return caller.Finish().status();
  };
  EXPECT_EQ(compute(), absl::OkStatus());
  EXPECT_TRUE(IsServing(server->address()));

  backend.FailAtNextStep();
  EXPECT_EQ(compute().code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(supervised.get().message(), "the device has failed");
  EXPECT_FALSE(IsServing(server->address()));
  EXPECT_EQ(compute().code(), absl::StatusCode::kUnavailable);
}

}  // namespace
}  // namespace lossd::server
