// A server's state without gRPC, and a client of it.

#ifndef LOSSD_TESTS_SERVER_FIXTURE_H_
#define LOSSD_TESTS_SERVER_FIXTURE_H_

#include <memory>
#include <semaphore>
#include <string>
#include <utility>
#include <vector>

#include "lossd/server/calls/call.h"
#include "lossd/tests/kernels/fixtures.h"

namespace lossd::server {

inline constexpr kernels::HeadSpec kHead = {
    .vocab = 50, .hidden = 8, .dtype = kernels::DType::kFloat32};

inline void UploadHead(Tenant& tenant, const std::string& name) {
  const auto upload = tenant.heads.BeginUpload({name, "v"}, kHead, 0, kHead.vocab).value();
  const std::string weight = kernels::NoiseBytes(kHead.vocab * kHead.hidden, kHead.dtype, 1);
  CHECK_OK(upload->Append(absl::Cord(weight), absl::Cord()));
  CHECK_OK(upload->Finish());
}

inline std::vector<float> Floats(const std::string& bytes) {
  std::vector<float> values(bytes.size() / 4);
  kernels::ToFloat(bytes.data(), std::ssize(values), kHead.dtype, values.data());
  return values;
}

// On the head named "head".
inline CallSpec CrossEntropySpec(Tenant& tenant, int64_t rows) {
  return {.request = {.objective = kernels::CrossEntropy{},
                      .head = tenant.heads.Find({"head", "v"}).value(),
                      .hidden = {nullptr, kHead.dtype, rows, kHead.hidden}},
          .small_inputs = {{"labels", {true, rows}}},
          .grad_input = kHead.dtype,
          .grad_weight = kHead.dtype};
}

// Counts the times that a stream was woken.
class News {
 public:
  std::function<void()> wake() const {
    return [count = count_] { count->release(); };
  }
  void Wait() const { count_->acquire(); }

 private:
  std::shared_ptr<std::counting_semaphore<>> count_ =
      std::make_shared<std::counting_semaphore<>>(0);
};

// Plays a client's stream. Once the call has failed it does nothing.
class Caller {
 public:
  Caller(State& state, CallSpec spec) : state_(state), rows_(spec.request.hidden.rows) {
    opened_ = Call::Open(state, state.GetTenant(""), std::move(spec), news_.wake());
  }

  Call& call() { return *opened_.value(); }

  absl::Status status() { return opened_.ok() ? call().progress().status : opened_.status(); }

  void Send(std::string_view input, const std::string& bytes) {
    while (status().ok() && !call().progress().admitted) news_.Wait();
    if (status().ok()) call().Fail(call().Receive(input, 0, absl::Cord(bytes)));
  }

  void SendRows() {
    Send("labels", std::string(rows_ * 8, 0));
    Send("hidden", kernels::NoiseBytes(rows_ * kHead.hidden, kHead.dtype, 2));
  }

  void WaitForOutcome() {
    while (status().ok() && !call().progress().outcome) news_.Wait();
  }

  // Returns grad_weight, if that was to come back.
  absl::StatusOr<std::vector<float>> Finish() {
    if (status().ok()) call().EndInput(/*is_lane=*/false).IgnoreError();
    std::string bytes;
    while (status().ok() && !call().progress().finished) {
      if (const std::optional<Call::Piece> piece = call().TakePiece()) {
        const absl::StatusOr<absl::Cord> data = piece->bytes.Read(*state_.backend);
        if (!data.ok()) return data.status();
        if (piece->gradient == Gradient::kWeight) bytes += std::string(*data);
      } else {
        news_.Wait();
      }
    }
    if (!status().ok()) return status();
    return Floats(bytes);
  }

 private:
  State& state_;
  int64_t rows_;
  News news_;
  absl::StatusOr<std::shared_ptr<Call>> opened_;
};

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SERVER_FIXTURE_H_
