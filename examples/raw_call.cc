// A loss and its gradient from the .proto files alone: generated stubs, a default channel, and no
// lossd::client. A client in any language takes the same steps.
//
//   raw_call HOST:PORT

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>

#include "grpcpp/grpcpp.h"
#include "lossd/v1/service.grpc.pb.h"

namespace {

namespace v1 = lossd::v1;

constexpr size_t kPieceBytes = 1 << 20;  // Well under gRPC's default limit of 4 MiB a message.

constexpr float kWeight[3][2] = {{1, 0}, {0, 1}, {1, 1}};  // [vocab, hidden]
constexpr float kHidden[1][2] = {{1, 2}};                  // [rows, hidden]
constexpr int64_t kLabels[1] = {2};

template <typename Array>
std::string_view BytesOf(const Array& array) {
  return {reinterpret_cast<const char*>(&array), sizeof(array)};
}

v1::TensorSpec Spec(v1::DType dtype, std::initializer_list<int64_t> shape) {
  v1::TensorSpec spec;
  spec.set_dtype(dtype);
  spec.mutable_shape()->Add(shape.begin(), shape.end());
  return spec;
}

// Here and below, a write fails only if the call has ended, and then Finish says why.
grpc::Status PutHead(v1::LossService::Stub& stub, const v1::HeadRef& head) {
  grpc::ClientContext context;
  v1::PutHeadResponse response;
  const auto stream = stub.PutHead(&context, &response);
  v1::PutHeadRequest request;
  v1::HeadSpec& spec = *request.mutable_header()->mutable_spec();
  *spec.mutable_ref() = head;
  *spec.mutable_weight() = Spec(v1::D_TYPE_FLOAT32, {3, 2});
  stream->Write(request);
  for (size_t offset = 0; offset < BytesOf(kWeight).size(); offset += kPieceBytes) {
    request.Clear();
    request.set_weight(BytesOf(kWeight).substr(offset, kPieceBytes));
    stream->Write(request);
  }
  stream->WritesDone();
  return stream->Finish();
}

grpc::Status Compute(v1::LossService::Stub& stub, const v1::HeadRef& head) {
  const struct {
    v1::Input input;
    v1::TensorSpec spec;
    std::string_view bytes;
  } inputs[] = {{v1::INPUT_LABELS, Spec(v1::D_TYPE_INT64, {1}), BytesOf(kLabels)},
                {v1::INPUT_HIDDEN, Spec(v1::D_TYPE_FLOAT32, {1, 2}), BytesOf(kHidden)}};

  grpc::ClientContext context;
  const auto stream = stub.Compute(&context);
  v1::ComputeRequest request;
  v1::ComputeHeader& header = *request.mutable_header();
  header.mutable_objective()->mutable_cross_entropy();
  *header.mutable_head() = head;
  header.add_outputs()->set_output(v1::OUTPUT_GRAD_INPUT);
  for (const auto& each : inputs) {
    v1::InputSpec& declared = *header.add_inputs();
    declared.set_input(each.input);
    *declared.mutable_tensor() = each.spec;
  }
  stream->Write(request);

  // The server reserves room for the results, so it is safe to write everything before reading.
  for (const auto& each : inputs) {
    for (size_t offset = 0; offset < each.bytes.size(); offset += kPieceBytes) {
      v1::InputPiece& piece = *request.mutable_piece();
      piece.set_input(each.input);
      piece.set_offset(static_cast<int64_t>(offset));
      piece.set_data(each.bytes.substr(offset, kPieceBytes));
      stream->Write(request);
    }
  }
  stream->WritesDone();

  double loss = 0;
  std::string bytes;  // On one stream, a gradient's pieces come in order.
  for (v1::ComputeResponse response; stream->Read(&response);) {
    if (response.has_piece()) bytes += std::string(response.piece().data());
    if (response.has_summary()) loss = response.summary().loss();
  }
  grpc::Status status = stream->Finish();
  if (!status.ok()) return status;

  float grad_input[2] = {};
  std::memcpy(grad_input, bytes.data(), std::min(bytes.size(), sizeof(grad_input)));
  std::printf("loss %.6f\n", loss);
  for (int i = 0; i < 2; ++i) std::printf("grad_input[0][%d] %.6f\n", i, grad_input[i]);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s HOST:PORT\n", argv[0]);
    return 2;
  }
  v1::LossService::Stub stub(grpc::CreateChannel(argv[1], grpc::InsecureChannelCredentials()));
  v1::HeadRef head;
  head.set_name("raw");
  head.set_version("0000000000000001");  // Any 16 bytes that change whenever the head does.
  grpc::Status status = PutHead(stub, head);
  if (status.ok()) status = Compute(stub, head);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.error_message().c_str());
  return status.ok() ? 0 : 1;
}
