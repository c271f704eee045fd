// What the client's tests share: a server, a client, and a problem with its views.

#ifndef LOSSD_TESTS_CLIENT_CPP_FIXTURE_H_
#define LOSSD_TESTS_CLIENT_CPP_FIXTURE_H_

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lossd/client/client.h"
#include "lossd/tests/client/cpp/child.h"
#include "lossd/tests/client/cpp/proxy.h"
#include "lossd/tests/client/cpp/reference.h"

namespace lossd::client {

// The relative error allowed in float32, and where G or a result is rounded to 16 bits.
inline constexpr double kFloat32Bound = 2e-5;
inline constexpr double kFloat16Bound = 1e-3;
inline constexpr double kBFloat16Bound = 8e-3;

// Enough traffic for four streams, in rows that do not divide a piece, and little arithmetic.
inline constexpr Sizes kLarge = {.rows = 3000, .hidden = 1000, .vocab = 11, .ignored = 0.2};

// The same for uploading the head and reading its gradient.
inline constexpr Sizes kLargeHead = {.rows = 5, .hidden = 1000, .vocab = 4501, .ignored = 0};

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& value) {
  return value.status();
}

MATCHER(Succeeds, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

MATCHER_P2(FailsWith, code, words, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).code() == code && StatusOf(arg).message().find(words) != std::string::npos;
}

inline TensorView View(const std::vector<float>& values) {
  return {values.data(), DType::kFloat32, {std::ssize(values)}};
}
inline TensorView View(const std::vector<int64_t>& values) {
  return {values.data(), DType::kInt64, {std::ssize(values)}};
}

inline Client Connect(std::string address, Options options = {.timeout = absl::Minutes(1)}) {
  options.address = std::move(address);
  return Client::Create(std::move(options)).value();
}

inline int64_t ReservedBytes(const Client& client, const std::string& use) {
  return client.ServerInfo().value().reserved_bytes().at(use);
}

// The server frees memory a moment after it has answered, and has no event to wait on.
inline void ExpectReservedToFall(const Client& client, const std::string& use, int64_t bytes = 0) {
  const absl::Time give_up = absl::Now() + absl::Minutes(1);
  while (ReservedBytes(client, use) != bytes) {
    ASSERT_LT(absl::Now(), give_up) << "the server keeps its memory for " << use;
  }
}

// A problem whose head has been uploaded, with a cross-entropy request for all three gradients.
// Their memory starts as NaN, so that whatever is not written shows.
struct Case : Problem {
  explicit Case(const Client& client, const Sizes& sizes = {}, std::string_view name = "student")
      : Problem(sizes),
        grad_input(hidden.size(), NAN),
        grad_weight(weight.size(), NAN),
        grad_bias(bias.size(), NAN) {
    const absl::StatusOr<Head> head = client.PutHead(
        name, {weight.data(), DType::kFloat32, {vocab, width}}, {.bias = View(bias)});
    CHECK_OK(head.status());
    request = {.hidden = {hidden.data(), DType::kFloat32, {rows, width}},
               .head = *head,
               .labels = View(labels),
               .grad_input = {{grad_input.data(), DType::kFloat32, {rows, width}}},
               .grad_weight = {{grad_weight.data(), DType::kFloat32, {vocab, width}}},
               .grad_bias = {{grad_bias.data(), DType::kFloat32, {vocab}}}};
    request.objective.mutable_cross_entropy();
  }
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  // The request, with the head's gradients going to `accumulator`.
  Request Into(const Accumulator& accumulator) const {
    Request into = request;
    into.grad_weight.reset();
    into.grad_bias.reset();
    into.accumulator = accumulator;
    return into;
  }

  ReadOptions Sums() const { return {request.grad_weight, request.grad_bias}; }

  void ExpectHeadGradient(const Expected& expected, double scale = 1) const {
    EXPECT_LT(RelativeError(grad_weight, expected.grad_weight, scale), kFloat32Bound);
    EXPECT_LT(RelativeError(grad_bias, expected.grad_bias, scale), kFloat32Bound);
  }

  void ExpectForward(const absl::StatusOr<Result>& result, const Expected& expected) const {
    ASSERT_THAT(result, Succeeds());
    EXPECT_NEAR(result->loss, expected.loss, kFloat32Bound * std::abs(expected.loss));
    EXPECT_LT(RelativeError(grad_input, expected.grad_input), kFloat32Bound);
  }

  void ExpectAll(const absl::StatusOr<Result>& result, const Expected& expected) const {
    ExpectForward(result, expected);
    ExpectHeadGradient(expected);
  }

  std::vector<float> grad_input, grad_weight, grad_bias;
  Request request;
};

// A server of the test's own, and a client that reaches it through a proxy.
class ProxiedTest : public testing::Test {
 protected:
  explicit ProxiedTest(std::vector<std::string> flags = {}) : server_(std::move(flags)) {}

  Server server_;
  Proxy proxy_{server_.address()};
  const Client client_ = Connect(proxy_.address());
};

}  // namespace lossd::client

#endif  // LOSSD_TESTS_CLIENT_CPP_FIXTURE_H_
