// Seeded heads and requests for tests that drive the engine in process.

#ifndef LOSSD_TESTS_KERNELS_FIXTURES_H_
#define LOSSD_TESTS_KERNELS_FIXTURES_H_

#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "absl/log/check.h"
#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/engine.h"

namespace lossd::kernels {

inline std::vector<float> Noise(int64_t count, int seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return values;
}

inline std::string NoiseBytes(int64_t count, DType dtype, int seed) {
  std::string bytes(count * SizeOf(dtype), 0);
  FromFloat(Noise(count, seed).data(), count, dtype, bytes.data());
  return bytes;
}

inline void FillWithNoise(Backend& backend, const Matrix& matrix, int seed) {
  CHECK_OK(backend.Write(matrix.data,
                         absl::Cord(NoiseBytes(matrix.rows * matrix.cols, matrix.dtype, seed))));
}

inline std::vector<float> ReadFloats(Backend& backend, const Matrix& matrix) {
  const std::string bytes(backend.Read(matrix.data, matrix.bytes()).value());
  std::vector<float> values(matrix.rows * matrix.cols);
  ToFloat(bytes.data(), std::ssize(values), matrix.dtype, values.data());
  return values;
}

inline double RelativeError(const std::vector<float>& actual, const std::vector<float>& expected) {
  CHECK_EQ(actual.size(), expected.size());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

inline std::shared_ptr<Head> NoisyHead(Backend& backend, const HeadSpec& spec, int seed) {
  std::shared_ptr<Head> head = Head::Allocate(backend, spec).value();
  FillWithNoise(backend, head->weight(), seed);
  if (spec.has_bias) FillWithNoise(backend, {head->bias(), DType::kFloat32, spec.vocab, 1}, seed);
  return head;
}

// With every third row ignored, and room for grad_input. It owns its memory.
inline Request NoisyRequest(Backend& backend, const Objective& objective, const HeadSpec& spec,
                            int64_t rows, bool with_teacher) {
  const auto buffers = std::make_shared<std::vector<Buffer>>();
  const auto new_rows = [&](int seed) {
    Matrix matrix = {nullptr, spec.dtype, rows, spec.hidden};
    matrix.data = buffers->emplace_back(backend.Allocate(matrix.bytes()).value()).get();
    FillWithNoise(backend, matrix, seed);
    return matrix;
  };
  Request request = {.objective = objective,
                     .head = NoisyHead(backend, spec, 1),
                     .hidden = new_rows(2),
                     .grad_input = new_rows(3),
                     .owner = buffers};
  if (with_teacher) {
    request.teacher_head = NoisyHead(backend, spec, 4);
    request.teacher_hidden = new_rows(5);
  }
  std::vector<int64_t> labels(rows);
  for (int64_t row = 0; row < rows; ++row)
    labels[row] = row % 3 == 2 ? -100 : row * 7919 % spec.vocab;
  request.batch.inputs["labels"] = labels;
  return request;
}

}  // namespace lossd::kernels

#endif  // LOSSD_TESTS_KERNELS_FIXTURES_H_
