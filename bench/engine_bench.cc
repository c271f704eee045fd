// Times lossd::kernels in process on a workload, and writes its gradients for checking.

#include <fstream>
#include <iostream>
#include <memory>
#include <optional>

#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/bench/harness.h"
#include "lossd/bench/timed_backend.h"
#include "lossd/kernels/engine.h"

ABSL_FLAG(std::string, loss, "jsd", "jsd, dpo, orpo or cross_entropy.");
ABSL_FLAG(int64_t, sequences, 0, "Of equal length, for a loss on sequences.");
ABSL_FLAG(std::string, dtype, "bfloat16", "bfloat16 or float32.");
ABSL_FLAG(double, softcap, 0, "Of both heads; 0 for none.");
ABSL_FLAG(bool, frozen, false, "Leave out grad_weight.");
ABSL_FLAG(bool, fast, false, "Use Precision::kFast.");
ABSL_FLAG(std::string, device, "auto", "As for the server.");
ABSL_FLAG(bool, portable_kernels, false, "As for the server.");
ABSL_FLAG(int64_t, workspace, lossd::kernels::EngineOptions().workspace_bytes, "In bytes.");
ABSL_FLAG(int64_t, chunk_rows, lossd::kernels::EngineOptions().chunk_rows, "As for the server.");
ABSL_FLAG(int64_t, checked_rows, 0, "The rows of grad_weight to write.");

namespace lossd::bench {
namespace {

using kernels::Matrix;

kernels::Objective ObjectiveFromFlags() {
  const std::string loss = absl::GetFlag(FLAGS_loss);
  if (loss == "dpo") return kernels::Dpo{};
  if (loss == "orpo") return kernels::Orpo{};
  if (loss == "cross_entropy") return kernels::CrossEntropy{};
  CHECK_EQ(loss, "jsd");
  return kernels::Jsd{};
}

// The workload's tensors on the device.
class Workload {
 public:
  explicit Workload(kernels::Backend& backend) : backend_(backend) {
    request_.objective = ObjectiveFromFlags();
    if (absl::GetFlag(FLAGS_fast)) request_.precision = kernels::Precision::kFast;
    request_.head = LoadHead("weight", absl::GetFlag(FLAGS_hidden));
    request_.hidden = Fill("hidden", NewRows(absl::GetFlag(FLAGS_hidden)));
    if (const int64_t width = absl::GetFlag(FLAGS_teacher_hidden); width > 0) {
      request_.teacher_head = LoadHead("teacher_weight", width);
      request_.teacher_hidden = Fill("teacher_hidden", NewRows(width));
    }
    const int64_t rows = request_.hidden.rows;
    const auto* labels = reinterpret_cast<const int64_t*>(Load("labels").data());
    request_.batch.inputs["labels"] = std::vector<int64_t>(labels, labels + rows);
    if (const int64_t sequences = absl::GetFlag(FLAGS_sequences); sequences > 0) {
      std::vector<int64_t> offsets;
      for (int64_t i = 0; i <= sequences; ++i) offsets.push_back(i * rows / sequences);
      request_.batch.inputs["sequence_offsets"] = offsets;
    }
    input_bytes_ = backend.peak_bytes();
    request_.grad_input = NewRows(request_.hidden.cols);
  }

  const kernels::Request& request() const { return request_; }
  int64_t input_bytes() const { return input_bytes_; }

  void Save(std::string_view name, const Matrix& matrix) const {
    std::ofstream(PathOf(name), std::ios::binary)
        << backend_.Read(matrix.data, matrix.bytes()).value();
  }

 private:
  Matrix NewRows(int64_t width) {
    Matrix matrix = {nullptr, dtype_, absl::GetFlag(FLAGS_rows), width};
    matrix.data = buffers_.emplace_back(backend_.Allocate(matrix.bytes()).value()).get();
    return matrix;
  }

  Matrix Fill(std::string_view name, const Matrix& matrix) {
    const std::string_view bytes = Load(name);
    CHECK_EQ(std::ssize(bytes), matrix.bytes()) << name;
    CHECK_OK(backend_.WriteArray<char>(matrix.data, bytes));
    return matrix;
  }

  std::shared_ptr<kernels::Head> LoadHead(std::string_view name, int64_t width) {
    kernels::HeadSpec spec = {absl::GetFlag(FLAGS_vocab), width, dtype_};
    if (absl::GetFlag(FLAGS_softcap) > 0) spec.softcap = absl::GetFlag(FLAGS_softcap);
    std::shared_ptr<kernels::Head> head = kernels::Head::Allocate(backend_, spec).value();
    Fill(name, head->weight());
    return head;
  }

  kernels::Backend& backend_;
  const kernels::DType dtype_ = absl::GetFlag(FLAGS_dtype) == "float32" ? kernels::DType::kFloat32
                                                                        : kernels::DType::kBFloat16;
  std::vector<kernels::Buffer> buffers_;
  kernels::Request request_;
  int64_t input_bytes_ = 0;
};

void Run() {
  const auto device =
      kernels::OpenBackend({absl::GetFlag(FLAGS_device), absl::GetFlag(FLAGS_portable_kernels)})
          .value();
  TimedBackend backend(*device);
  const Workload workload(backend);
  const kernels::Request& request = workload.request();
  const auto engine = kernels::Engine::Create(backend, {absl::GetFlag(FLAGS_workspace),
                                                        absl::GetFlag(FLAGS_chunk_rows)})
                          .value();
  std::shared_ptr<kernels::HeadGradient> target;
  int64_t output_bytes = request.grad_input.bytes();
  if (!absl::GetFlag(FLAGS_frozen)) {
    const kernels::HeadGradientSpec spec = {absl::GetFlag(FLAGS_vocab), request.hidden.cols};
    target = kernels::HeadGradient::Allocate(backend, spec).value();
    output_bytes += spec.device_bytes();
  }

  double loss = 0;
  int runs = 0;
  const auto step = [&] {
    if (target) kernels::Engine::Clear(*target);
    loss = engine->Run(request, target).value().loss;
    ++runs;
  };
  const double ms = MedianMs(step);
  backend.TurnOn();
  runs = 0;
  while (runs < 5 && runs * ms < 250) step();

  workload.Save("grad_input", request.grad_input);
  if (target)
    workload.Save("grad_weight", target->weight().Rows(0, absl::GetFlag(FLAGS_checked_rows)));
  const int64_t peak = backend.peak_bytes() - workload.input_bytes();
  std::cout << absl::StrFormat(
      R"({"ms": %g, "loss": %.17g, "peak_bytes": %d, "working_bytes": %d, "parts_ms": {%s}})", ms,
      loss, peak, peak - output_bytes,
      absl::StrJoin(backend.total_ms(), ", ", [&](std::string* out, const auto& part) {
        absl::StrAppendFormat(out, R"("%s": %g)", part.first, part.second / runs);
      }));
}

}  // namespace
}  // namespace lossd::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  lossd::bench::Run();
}
