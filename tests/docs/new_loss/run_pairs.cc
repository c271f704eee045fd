// run_pairs LOSS [OPTION VALUE]...: runs a loss on sequences through the engine.
//
// It reads the number of sequences and of rows, the vocabulary and the hidden size, and then the
// head, the hidden states, the labels and the reference's log-probabilities. It prints the loss and
// grad_input.

#include <cstdio>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/kernels/engine.h"

namespace lossd::kernels {
namespace {

template <typename T>
std::vector<T> Read(int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) std::cin >> value;
  return values;
}

absl::Status Run(const std::vector<std::string>& words) {
  NamedOptions options;
  for (size_t at = 2; at < words.size(); at += 2) options[words[at]] = std::stod(words.at(at + 1));
  Request request;
  ABSL_ASSIGN_OR_RETURN(request.objective, MakeObjective(words.at(1), options));
  ABSL_ASSIGN_OR_RETURN(const auto backend, OpenBackend({"cpu"}));
  ABSL_ASSIGN_OR_RETURN(const auto engine, Engine::Create(*backend, {}));

  int64_t sequences = 0, rows = 0, vocab = 0, width = 0;
  std::cin >> sequences >> rows >> vocab >> width;
  ABSL_ASSIGN_OR_RETURN(auto head, Head::Allocate(*backend, {vocab, width, DType::kFloat32}));
  ABSL_RETURN_IF_ERROR(backend->WriteArray<float>(head->weight().data, Read<float>(vocab * width)));
  std::vector<float> hidden = Read<float>(rows * width), grad_input(hidden.size());
  request.head = std::move(head);
  request.hidden = {hidden.data(), DType::kFloat32, rows, width};
  request.grad_input = {grad_input.data(), DType::kFloat32, rows, width};
  request.batch.inputs["labels"] = Read<int64_t>(rows);
  request.batch.inputs["reference_log_probs"] = Read<float>(rows);
  request.batch.ImplySequences(rows, sequences);

  ABSL_ASSIGN_OR_RETURN(const auto result, engine->Run(request, nullptr));
  std::printf("%.9g\n", result.loss);
  for (const float value : grad_input) std::printf("%.9g\n", value);
  return absl::OkStatus();
}

}  // namespace
}  // namespace lossd::kernels

int main(int argc, char** argv) {
  const absl::Status status = lossd::kernels::Run({argv, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
