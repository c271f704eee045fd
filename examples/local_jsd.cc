// The call of remote_jsd.cc in process, with lossd::kernels and no server.
//
//   local_jsd [DEVICE]

#include <array>
#include <cstdio>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine.h"

namespace {

namespace kernels = lossd::kernels;
constexpr auto kFloat = kernels::DType::kFloat32;

absl::StatusOr<std::shared_ptr<const kernels::Head>> MakeHead(kernels::Backend& backend,
                                                              const std::vector<float>& weight,
                                                              int64_t hidden) {
  ABSL_ASSIGN_OR_RETURN(
      auto head, kernels::Head::Allocate(backend, {std::ssize(weight) / hidden, hidden, kFloat}));
  ABSL_RETURN_IF_ERROR(backend.WriteArray<float>(head->weight().data, weight));
  return head;
}

absl::Status Distil(const char* device) {
  ABSL_ASSIGN_OR_RETURN(const auto backend, kernels::OpenBackend({device}));
  ABSL_ASSIGN_OR_RETURN(const auto engine,
                        kernels::Engine::Create(*backend, {.workspace_bytes = 64 << 20}));

  // A trainer would point at device memory of its own.
  ABSL_ASSIGN_OR_RETURN(const auto hidden, backend->Allocate(2 * sizeof(float)));
  ABSL_ASSIGN_OR_RETURN(const auto teacher_hidden, backend->Allocate(sizeof(float)));
  ABSL_ASSIGN_OR_RETURN(const auto grad_input, backend->Allocate(2 * sizeof(float)));
  ABSL_RETURN_IF_ERROR(backend->WriteArray<float>(hidden.get(), std::array{1.0F, 2.0F}));
  ABSL_RETURN_IF_ERROR(backend->WriteArray<float>(teacher_hidden.get(), std::array{2.0F}));

  kernels::Request request;
  request.objective = kernels::Jsd{};
  ABSL_ASSIGN_OR_RETURN(request.head, MakeHead(*backend, {1, 0, 0, 1, 1, 1}, 2));
  ABSL_ASSIGN_OR_RETURN(request.teacher_head, MakeHead(*backend, {3, 2, 1}, 1));
  request.hidden = {hidden.get(), kFloat, 1, 2};
  request.teacher_hidden = {teacher_hidden.get(), kFloat, 1, 1};
  request.grad_input = {grad_input.get(), kFloat, 1, 2};

  // A kernels::HeadGradient in place of nullptr would get grad_weight.
  ABSL_ASSIGN_OR_RETURN(const auto result, engine->Run(request, nullptr));
  float grad[2] = {};
  ABSL_RETURN_IF_ERROR(backend->ReadArray<float>(grad_input.get(), grad));
  std::printf("loss %.7f\ngrad_input[0] %.7f\ngrad_input[1] %.7f\n", result.loss, grad[0], grad[1]);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Distil(argc > 1 ? argv[1] : "auto");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
