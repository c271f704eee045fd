#include "lossd/server/rpc/raw_service.h"

#include <utility>

#include "grpcpp/impl/server_callback_handlers.h"

namespace lossd::server {
namespace {

class Unread final : public RawReactor {
 public:
  Unread(const grpc::Status& status, const grpc::ByteBuffer& response) : response_(response) {
    if (response_.Valid()) {
      StartWriteAndFinish(&response_, {}, status);
    } else {
      Finish(status);
    }
  }

  void OnDone() override { delete this; }

 private:
  const grpc::ByteBuffer response_;
};

}  // namespace

// These are the calls that gRPC's generated code makes for a method of that kind.
void RawService::Add(std::string path,
                     std::function<RawReactor*(grpc::CallbackServerContext*)> start) {
  using grpc::internal::RpcServiceMethod;
  using Handler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
  const int index = static_cast<int>(paths_.size());
  AddMethod(new RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                 RpcServiceMethod::BIDI_STREAMING, nullptr));
  MarkMethodRawCallback(index, new Handler(std::move(start)));
}

RawReactor* FinishWithoutReading(const grpc::Status& status, const grpc::ByteBuffer& response) {
  return new Unread(status, response);
}

}  // namespace lossd::server
