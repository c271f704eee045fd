// One distillation call with lossd::client: the JSD of a student from a teacher, and its gradient.
//
//   remote_jsd HOST:PORT

#include <cstdio>

#include "absl/status/status_macros.h"
#include "lossd/client/client.h"

namespace {

absl::Status Distil(const char* address) {
  constexpr auto kFloat = lossd::client::DType::kFloat32;
  // One token, and a vocabulary of three. The student's logits are 1, 2 and 3, and the teacher's 6,
  // 4 and 2.
  const float hidden[] = {1, 2};
  const float weight[] = {1, 0, 0, 1, 1, 1};
  const float teacher_hidden[] = {2};
  const float teacher_weight[] = {3, 2, 1};
  float grad[2] = {};

  ABSL_ASSIGN_OR_RETURN(const auto client, lossd::client::Client::Create({.address = address}));
  lossd::client::Request request;
  request.objective.mutable_jsd()->set_beta(0.5);
  ABSL_ASSIGN_OR_RETURN(request.head, client.PutHead("student", {weight, kFloat, {3, 2}}));
  ABSL_ASSIGN_OR_RETURN(request.teacher_head,
                        client.PutHead("teacher", {teacher_weight, kFloat, {3, 1}}));
  request.hidden = {hidden, kFloat, {1, 2}};
  request.teacher_hidden = {teacher_hidden, kFloat, {1, 1}};
  request.grad_input = {grad, kFloat, {1, 2}};

  ABSL_ASSIGN_OR_RETURN(const auto result, client.Compute(request));
  std::printf("loss %.7f\ngrad_input[0] %.7f\ngrad_input[1] %.7f\n", result.loss, grad[0], grad[1]);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s HOST:PORT\n", argv[0]);
    return 2;
  }
  const absl::Status status = Distil(argv[1]);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
