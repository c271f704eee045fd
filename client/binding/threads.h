// Work without the interpreter's lock. No thread of the binding's own ever takes that lock.

#ifndef LOSSD_BINDING_THREADS_H_
#define LOSSD_BINDING_THREADS_H_

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "lossd/binding/python.h"

namespace lossd::binding {

void RunUnlocked(absl::FunctionRef<void()> work);

// Runs `work` while other Python threads may.
auto Unlocked(auto work) {
  std::optional<decltype(work())> result;
  RunUnlocked([&] { result.emplace(work()); });
  return *std::move(result);
}

void RunInterruptibly(absl::AnyInvocable<void()> work, const std::function<void()>& meanwhile);

// Runs `work`, which may wait for a server, in a client::StopScope on another thread, and raises
// unless it returns OK. If a signal's handler or `meanwhile` raises first, the work is told to stop
// and is left behind. So it must own all that it uses.
auto Blocking(auto work, const std::function<void()>& meanwhile = nullptr) {
  using Result = decltype(work());
  const auto result = std::make_shared<std::optional<Result>>();
  RunInterruptibly([work = std::move(work), result]() mutable { result->emplace(work()); },
                   meanwhile);
  if constexpr (std::is_same_v<Result, absl::Status>) {
    Check(**result);
  } else {
    return Value(*std::exchange(*result, std::nullopt));
  }
}

// Lets go of it on another thread, where that may wait for a server.
void Abandon(std::shared_ptr<void> object);

// Holds an array until the result is gone, which any thread may see to, without Python's lock.
std::shared_ptr<void> Hold(Array array);

// Frees now the arrays that nothing holds any more, as the main thread would do soon.
void FreeHeld();

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_THREADS_H_
