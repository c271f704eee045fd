#ifndef LOSSD_CLIENT_STOP_H_
#define LOSSD_CLIENT_STOP_H_

#include <stop_token>
#include <utility>

namespace lossd::client {

// While it lasts, a stop that is requested through `token` ends this thread's blocking operations
// with CANCELLED.
class StopScope {
 public:
  explicit StopScope(std::stop_token token) : outer_(std::exchange(Token(), std::move(token))) {}
  ~StopScope() { Token() = std::move(outer_); }

  StopScope(const StopScope&) = delete;

  static std::stop_token Current() { return Token(); }

 private:
  static std::stop_token& Token() {
    thread_local std::stop_token token;
    return token;
  }

  std::stop_token outer_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_STOP_H_
