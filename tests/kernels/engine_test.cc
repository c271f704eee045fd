// The engine as a library. The Python tests hold its results to float64; these hold each back end,
// in a cramped workspace, to the CPU's in a roomy one, and are what compute-sanitizer runs.

#include "lossd/kernels/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "lossd/kernels/engine/passes.h"
#include "lossd/tests/kernels/fixtures.h"

namespace lossd::kernels {
namespace {

struct Outputs {
  double loss;
  std::vector<float> grad_input, grad_weight, grad_bias;
};

using Change = std::function<void(Backend&, Request&)>;

Outputs Compute(Backend& backend, const EngineOptions& options, const Objective& objective,
                const HeadSpec& spec, int64_t rows, const Change& change) {
  const bool paired =
      std::holds_alternative<Dpo>(objective) || std::holds_alternative<Orpo>(objective);
  const bool with_teacher =
      !std::holds_alternative<CrossEntropy>(objective) && !std::holds_alternative<Orpo>(objective);
  Request request = NoisyRequest(backend, objective, spec, rows, with_teacher);
  if (paired) request.batch.inputs["sequence_offsets"] = std::vector<int64_t>{0, rows / 3, rows};
  if (change) change(backend, request);
  const std::shared_ptr<HeadGradient> target =
      HeadGradient::Allocate(backend, {spec.vocab, spec.hidden, true, spec.has_bias}).value();
  const LossResult result = Engine::Create(backend, options).value()->Run(request, target).value();
  return {result.loss, ReadFloats(backend, request.grad_input),
          ReadFloats(backend, target->weight()),
          spec.has_bias ? ReadFloats(backend, target->bias()) : std::vector<float>()};
}

// Asks the driver's own tool, since lossd's failure to find one must not skip its tests.
bool HasGpu() {
  static const bool has = std::system("nvidia-smi -L >/dev/null 2>&1") == 0;  // NOLINT
  return has;
}

class EngineTest : public testing::TestWithParam<BackendOptions> {
 protected:
  void SetUp() override {
    absl::StatusOr<std::unique_ptr<Backend>> opened = OpenBackend(GetParam());
    if (!opened.ok() && GetParam().device != "cpu" && !HasGpu()) GTEST_SKIP() << "needs a GPU";
    ASSERT_TRUE(opened.ok()) << opened.status();
    backend_ = *std::move(opened);
  }

  void ExpectAsOnTheCpu(const EngineOptions& options, const Objective& objective,
                        const HeadSpec& spec, int64_t rows, const Change& change = {}) {
    SCOPED_TRACE(testing::Message() << "objective " << objective.index() << ", vocab " << spec.vocab
                                    << ", " << NameOf(spec.dtype));
    const Outputs expected = Compute(*cpu_, {256 << 20}, objective, spec, rows, change);
    const Outputs actual = Compute(*backend_, options, objective, spec, rows, change);
    const double bound = spec.dtype == DType::kFloat32 ? 1e-4 : 4e-3;
    EXPECT_NEAR(actual.loss, expected.loss, 1e-4 * std::abs(expected.loss));
    EXPECT_LE(RelativeError(actual.grad_input, expected.grad_input), bound);
    EXPECT_LE(RelativeError(actual.grad_weight, expected.grad_weight), bound);
    EXPECT_LE(RelativeError(actual.grad_bias, expected.grad_bias), bound);
  }

  const std::unique_ptr<Backend> cpu_ = OpenBackend({"cpu"}).value();
  std::unique_ptr<Backend> backend_;
};

TEST_P(EngineTest, EveryRowFunctionAgreesInEveryDtype) {
  const std::vector<Objective> objectives = {
      Jsd{},    Jsd{{.temperature = 2, .hard_weight = 0.5}, 0.9},     Kl{},  Kl{{}, true}, Tvd{},
      Cosine{}, CrossEntropy{.label_smoothing = 0.1, .z_loss = 1e-3}, Dpo{}, Orpo{}};
  for (const Objective& objective : objectives) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      HeadSpec spec = {.vocab = 1003, .hidden = 13, .dtype = dtype, .has_bias = true};
      if (dtype == DType::kFloat32) spec.softcap = 3;
      ExpectAsOnTheCpu({.workspace_bytes = 64 << 10, .chunk_rows = 6}, objective, spec, 14);
    }
  }
}

TEST_P(EngineTest, EveryClusterSizeAgrees) {
  for (const int64_t vocab : {2, 12001, 30002, 50257, 151936, 262144, 500003}) {
    for (const Objective& objective : {Objective(Jsd{}), Objective(CrossEntropy{})}) {
      ExpectAsOnTheCpu({32 << 20}, objective, {.vocab = vocab, .hidden = 8, .has_bias = true}, 3);
    }
  }
}

TEST_P(EngineTest, FusedProjectionsAgree) {
  for (const Objective& objective :
       {Objective(Jsd{}), Objective(Kl{}), Objective(CrossEntropy{}), Objective(Dpo{})}) {
    ExpectAsOnTheCpu({8 << 20}, objective, {.vocab = 1003, .hidden = 72}, 200);
    ExpectAsOnTheCpu(
        {8 << 20}, objective,
        {.vocab = 1003, .hidden = 72, .has_bias = true, .logit_scale = 2, .softcap = 9}, 20);
  }
}

TEST_P(EngineTest, SplitGradientsAgree) {
  if (!backend_->traits().has_fp8) GTEST_SKIP() << "needs fp8";
  // Without smoothing Hopper takes another threshold, and so rounds otherwise; the next test has
  // that.
  ExpectAsOnTheCpu({8 << 20}, CrossEntropy{.label_smoothing = 0.01}, {.vocab = 1003, .hidden = 48},
                   200, [](Backend&, Request& request) { request.precision = Precision::kFast; });
}

// A GPU samples other rows for the head's range, and so has to round the head again.
TEST_P(EngineTest, SplitGradientsAgreeWithOneLargeWeight) {
  if (!backend_->traits().has_fp8) GTEST_SKIP() << "needs fp8";
  const HeadSpec spec = {.vocab = 3003, .hidden = 48, .dtype = DType::kBFloat16};
  ExpectAsOnTheCpu({8 << 20}, CrossEntropy{.label_smoothing = 0.01}, spec, 40,
                   [&](Backend& backend, Request& request) {
                     const float large = 8;
                     uint16_t bits = 0;
                     FromFloat(&large, 1, spec.dtype, &bits);
                     void* const second_row = request.head->weight().Rows(1, 1).data;
                     CHECK_OK(backend.WriteArray<uint16_t>(second_row, std::vector{bits}));
                     request.precision = Precision::kFast;
                   });
}

TEST_P(EngineTest, RoughProjectionsAgree) {
  if (!backend_->traits().is_hopper) GTEST_SKIP() << "needs Hopper's kernels";
  const auto fast = [](Backend&, Request& request) { request.precision = Precision::kFast; };
  const HeadSpec spec = {.vocab = 8301, .hidden = 80};
  for (const Objective& objective : {Objective(Jsd{}), Objective(CrossEntropy{})}) {
    const Outputs expected = Compute(*cpu_, {}, objective, spec, 800, {});
    const Outputs actual = Compute(*backend_, {}, objective, spec, 800, fast);
    EXPECT_NEAR(actual.loss, expected.loss, 1e-3 * expected.loss);
    EXPECT_LE(RelativeError(actual.grad_input, expected.grad_input), 1e-2);
    EXPECT_LE(RelativeError(actual.grad_weight, expected.grad_weight), 1e-2);
  }
}

TEST_P(EngineTest, OtherSourcesOfTeachersAgree) {
  const HeadSpec spec = {.vocab = 1003, .hidden = 13, .dtype = DType::kFloat32};
  ExpectAsOnTheCpu({1 << 20}, Jsd{}, spec, 9, [&](Backend& backend, Request& request) {
    HeadSpec normed = spec;
    normed.norm = {NormKind::kLayer, 1e-5};
    const std::shared_ptr<Head> head = NoisyHead(backend, normed, 6);
    FillWithNoise(backend, {head->norm(), DType::kFloat32, 2, spec.hidden}, 7);
    request.teachers = {{std::move(request.teacher_head), request.teacher_hidden.Rows(0, 4)},
                        {head, request.teacher_hidden.Rows(4, 5)}};
  });
  ExpectAsOnTheCpu({1 << 20}, Kl{}, spec, 2, [](Backend&, Request& request) {
    request.teacher_head = nullptr;
    request.batch.inputs["teacher_top_ids"] = std::vector<int64_t>{5, 1002, 0, -1};
    request.batch.inputs["teacher_top_log_probs"] = std::vector<float>{-1, -2, -0.5, 0};
  });
  ExpectAsOnTheCpu({1 << 20}, Jsd{}, spec, 7, [&](Backend& backend, Request& request) {
    HeadSpec other = spec;
    other.vocab = 1201;
    request.teacher_head = NoisyHead(backend, other, 6);
    std::vector<int64_t> classes(900);  // Of one token, of a few, and class 0 of many.
    for (int64_t token = 0; token < 900; ++token) classes[token] = 1 + token * 7 % 601;
    auto& inputs = request.batch.inputs;
    inputs["classes"] = inputs["teacher_classes"] = classes;
    inputs["span_positions"] = std::vector<int64_t>{-1, 0, -1, 1, 2, -1, 0};
    inputs["span_weights"] = std::vector<float>{0, 1, 0, 0, 0, 0, 2};
    inputs["span_log_probs"] = std::vector<float>(7, -1);
  });
}

TEST_P(EngineTest, ClassesThatOverflowSharedMemoryAgree) {
  const HeadSpec spec = {.vocab = 70003, .hidden = 8, .dtype = DType::kFloat32};
  ExpectAsOnTheCpu({32 << 20}, Jsd{}, spec, 2, [&](Backend&, Request& request) {
    std::vector<int64_t> classes(spec.vocab);
    for (int64_t token = 0; token < spec.vocab; ++token) classes[token] = 1 + token % 30011;
    request.batch.inputs["classes"] = request.batch.inputs["teacher_classes"] = classes;
  });
}

// Without a GEMM, so that racecheck sees our kernels alone.
TEST_P(EngineTest, RowKernelsAgree) {
  const auto score = [](Backend& backend, Queue& queue, const RowFunction& function, int vocab,
                        DType dtype) {
    const int64_t stride = PaddedVocab(vocab);
    std::vector<Buffer> buffers;
    const auto noisy = [&](DType type, int64_t cols) {
      Matrix matrix = {nullptr, type, 2, cols};
      matrix.data = buffers.emplace_back(backend.Allocate(matrix.bytes()).value()).get();
      FillWithNoise(backend, matrix, static_cast<int>(buffers.size()));
      return matrix;
    };
    const auto floats = [&](int64_t cols) {
      return static_cast<float*>(noisy(DType::kFloat32, cols).data);
    };
    const Matrix grad = noisy(dtype, stride);
    const Buffer labels = backend.Allocate(8).value();
    CHECK_OK(backend.WriteArray<int32_t>(labels.get(), std::vector{0, vocab - 1}));
    const bool with_teacher = std::visit([](auto f) { return f.kUsesTeacher; }, function);
    CHECK_OK(queue.Score(function,
                         {.rows = 2,
                          .vocab = vocab,
                          .stride = static_cast<int>(stride),
                          .student = floats(stride),
                          .teacher = with_teacher ? floats(stride) : nullptr,
                          .student_map = {.scale = 3},
                          .labels = reinterpret_cast<int32_t*>(labels.get()),
                          .grad = grad.data,
                          .grad_dtype = dtype,
                          .stats = reinterpret_cast<RowStats*>(floats(sizeof(RowStats) / 4))}));
    CHECK_OK(queue.Download({}, [] { return absl::OkStatus(); }));
    return ReadFloats(backend, grad);
  };
  const std::vector<RowFunction> functions = {
      LogProbRow{}, DistillationRow<Pointwise<JsdTerm<true>>>{{{0.3f}}, 0.5f, 1, 0.5f},
      DistillationRow<CosineDistance>{{1}, 1, 1, 0}};
  for (const RowFunction& function : functions) {
    for (const int vocab : {1003, 20001, 80002}) {
      const DType dtype = vocab == 20001 ? DType::kFloat16 : DType::kFloat32;
      const std::vector<float> expected = score(*cpu_, cpu_->queue(), function, vocab, dtype);
      // As on a card or a slice that runs only smaller clusters, or none.
      for (const int blocks : {16, 4, 2, 1}) {
        const auto queue = OpenQueue({.cuda_device = backend_->traits().is_cuda ? 0 : -1,
                                      .portable_kernels = GetParam().portable_kernels,
                                      .most_cluster_blocks = blocks})
                               .value();
        EXPECT_LE(RelativeError(score(*backend_, *queue, function, vocab, dtype), expected), 1e-4)
            << "function " << function.index() << ", vocab " << vocab << ", blocks " << blocks;
      }
    }
  }
}

// Each row function's tape, with and without the fused projections, and one that is cut into
// pieces.
TEST_P(EngineTest, ReplayedColumnsAgree) {
  const auto by_columns = [&](const Objective& objective, const HeadSpec& spec, int64_t rows) {
    const auto run = [&](Backend& backend, int64_t tile_columns) {
      const bool with_teacher = !std::holds_alternative<CrossEntropy>(objective);
      const auto job = Job::Create(NoisyRequest(backend, objective, spec, rows, with_teacher),
                                   {.grad_weight = spec.dtype}, backend.traits())
                           .value();
      Schedule schedule = MakeSchedule(job->shapes(), {}).value();
      if (tile_columns > 0) {
        schedule.route = HeadRoute::kAgainByColumns;
        schedule.tile_rows = 5;
        schedule.tile_columns = tile_columns;
      }
      std::vector<Buffer> buffers;  // Apart, so that a sanitizer sees the end of each.
      const auto take = [&](int64_t bytes) {
        return std::span(buffers.emplace_back(backend.Allocate(bytes).value()).get(), bytes);
      };
      Gradients out = {.head = {.weight = {nullptr, spec.dtype, spec.vocab, spec.hidden}}};
      out.head.weight.data = take(out.head.weight.bytes()).data();
      const std::span<std::byte> saved = take(SavedBytes(*job, schedule));
      Queue& queue = backend.queue();
      CHECK_OK(Forward(*job, schedule, queue,
                       {.saved = saved,
                        .workspace = take(schedule.ForwardBytes(job->shapes())),
                        .report = reinterpret_cast<float*>(take(4 * (16 + 8 * rows)).data()),
                        .gradients = &out}));
      CHECK_OK(Backward(*job, schedule, queue, {saved, take(schedule.BackwardBytes(job->shapes()))},
                        out));
      CHECK_OK(ReadResult(*job, queue));
      return ReadFloats(backend, out.head.weight);
    };
    EXPECT_LE(RelativeError(run(*backend_, spec.vocab > 4096 ? 4096 : 128), run(*cpu_, 0)), 4e-3)
        << "objective " << objective.index() << ", " << NameOf(spec.dtype);
  };
  for (const Objective& objective : std::vector<Objective>{
           Jsd{{.temperature = 2, .hard_weight = 0.5}}, Kl{}, Tvd{}, Cosine{}, CrossEntropy{}}) {
    by_columns(objective, {.vocab = 1003, .hidden = 16}, 14);
    by_columns(objective, {.vocab = 6503, .hidden = 8, .dtype = DType::kFloat16, .has_bias = true},
               4);
  }
}

TEST_P(EngineTest, ASequenceLongerThanTheWorkspaceIsRecomputed) {
  ExpectAsOnTheCpu({.workspace_bytes = 64 << 10, .chunk_rows = 8}, Dpo{},
                   {.vocab = 1003, .hidden = 16, .has_bias = true}, 60);
}

TEST_P(EngineTest, AHeadGradientSumsOverRunsUntilItIsCleared) {
  const HeadSpec spec = {.vocab = 70, .hidden = 8, .dtype = DType::kFloat32};
  const auto engine = Engine::Create(*backend_, {1 << 20}).value();
  const std::shared_ptr<HeadGradient> sum = HeadGradient::Allocate(*backend_, {70, 8}).value();
  Request request = NoisyRequest(*backend_, Jsd{}, spec, 5, /*with_teacher=*/true);
  ASSERT_TRUE(engine->Run(request, sum).ok());
  ASSERT_TRUE(engine->Run(request, sum).ok());
  const std::vector<float> twice = ReadFloats(*backend_, sum->weight());

  Engine::Clear(*sum);
  request.upstream_scale = 2;
  ASSERT_TRUE(engine->Run(request, sum).ok());
  EXPECT_LE(RelativeError(ReadFloats(*backend_, sum->weight()), twice), 1e-6);
}

TEST_P(EngineTest, ABadLabelIsRefusedBeforeAnyLaunch) {
  Request request = NoisyRequest(*backend_, CrossEntropy{}, {.vocab = 7, .hidden = 4}, 2, false);
  request.batch.inputs["labels"] = std::vector<int64_t>{0, 7};
  const absl::Status status =
      Engine::Create(*backend_, {1 << 20}).value()->Run(request, nullptr).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(std::string(status.message()), testing::HasSubstr("7 in row 1"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, EngineTest, testing::Values(BackendOptions{"cpu"}));
INSTANTIATE_TEST_SUITE_P(Cuda, EngineTest, testing::Values(BackendOptions{"cuda"}));
INSTANTIATE_TEST_SUITE_P(CudaPortable, EngineTest, testing::Values(BackendOptions{"cuda", true}));

}  // namespace
}  // namespace lossd::kernels
