#include "lossd/binding/threads.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <list>
#include <stop_token>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "lossd/client/stop.h"

namespace lossd::binding {
namespace {

constexpr absl::Duration kSignalPeriod = absl::Milliseconds(50);
constexpr absl::Duration kIdleLife = absl::Seconds(30);
constexpr absl::Duration kExitPatience = absl::Seconds(1);

// All that a forked child must begin anew. It is never destroyed.
struct Shared {
  absl::Mutex mu;
  std::deque<absl::AnyInvocable<void()>> tasks ABSL_GUARDED_BY(mu);
  int64_t threads ABSL_GUARDED_BY(mu) = 0;
  int64_t unfinished ABSL_GUARDED_BY(mu) = 0;  // Tasks, queued or running.
  std::list<Array> let_go ABSL_GUARDED_BY(mu);
  int64_t returning ABSL_GUARDED_BY(mu) = 0;  // Threads on their way back into the interpreter.
  std::optional<std::thread::id> exiting ABSL_GUARDED_BY(mu);
  std::stop_source exit;
};

Shared* shared = new Shared;

void Serve(Shared& state) {
  const auto has_task = [&] { return !state.tasks.empty(); };
  while (true) {
    absl::AnyInvocable<void()> task;
    {
      absl::MutexLock lock(state.mu);
      if (!state.mu.AwaitWithTimeout(absl::Condition(&has_task), kIdleLife)) {
        --state.threads;
        return;
      }
      task = std::move(state.tasks.front());
      state.tasks.pop_front();
    }
    std::exchange(task, nullptr)();
    absl::MutexLock lock(state.mu);
    --state.unfinished;
  }
}

// No task waits for another's thread.
void Post(absl::AnyInvocable<void()> task) {
  absl::MutexLock lock(shared->mu);
  shared->tasks.push_back(std::move(task));
  if (++shared->unfinished <= shared->threads) return;
  ++shared->threads;
  std::thread(Serve, std::ref(*shared)).detach();
}

// Python runs a signal's handler only in the main thread. While that waits in C for another, as in
// PyTorch's backward pass on a GPU, the other takes Ctrl-C in its place.
thread_local bool stands_for_main = false;
std::atomic<int> standing = 0;
std::atomic<bool> interrupted = false;
std::atomic<void (*)(int)> pythons_handler = nullptr;

void OnInterrupt(int signal) {
  interrupted = true;
  if (standing == 0 && interrupted.exchange(false)) pythons_handler.load()(signal);
}

void CatchInterrupts() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  // Any other than the first may be one that calls ours.
  void (*first)(int) = nullptr;
  if (!pythons_handler.compare_exchange_strong(first, handler) && first != handler) return;
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

// Stops the work that is left, so that none is running when the libraries are torn down.
void AtExit() {
  Shared& state = *shared;
  RunUnlocked([&] {
    {
      absl::MutexLock lock(state.mu);
      state.exiting = std::this_thread::get_id();
    }
    state.exit.request_stop();
    const auto is_quiet = [&] { return state.unfinished == 0 && state.returning == 0; };
    absl::MutexLock lock(state.mu);
    state.mu.AwaitWithTimeout(absl::Condition(&is_quiet), kExitPatience);
  });
}

bool IsExiting() {
  absl::MutexLock lock(shared->mu);
  return shared->exiting.has_value();
}

}  // namespace

void RunUnlocked(absl::FunctionRef<void()> work) {
  const absl::Cleanup returned = [] {
    absl::MutexLock lock(shared->mu);
    --shared->returning;
  };
  const nb::gil_scoped_release unlocked;
  // An interpreter that is exiting would end a daemon thread by unwinding it, and so abort.
  const absl::Cleanup returning = [] {
    const std::thread::id self = std::this_thread::get_id();
    const auto may_return = [self] { return shared->exiting.value_or(self) == self; };
    absl::MutexLock lock(shared->mu, absl::Condition(&may_return));
    ++shared->returning;
  };
  work();
}

void RunInterruptibly(absl::AnyInvocable<void()> work, const std::function<void()>& meanwhile) {
  std::stop_source stop;
  const auto done = std::make_shared<absl::Notification>();
  // What a later exit handler asks for must still be done.
  Post([work = std::move(work), stop, done,
        exit = IsExiting() ? std::stop_token() : shared->exit.get_token()]() mutable {
    const std::stop_callback at_exit(exit, [&] { stop.request_stop(); });
    const client::StopScope scope(stop.get_token());
    std::exchange(work, nullptr)();
    done->Notify();
  });
  absl::Cleanup leave_behind = [&] { stop.request_stop(); };
  while (!Unlocked([&] { return done->WaitForNotificationWithTimeout(kSignalPeriod); })) {
    if (stands_for_main && interrupted.exchange(false)) {
      PyErr_SetNone(PyExc_KeyboardInterrupt);
      throw nb::python_error();
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (meanwhile) meanwhile();
  }
  std::move(leave_behind).Cancel();
  FreeHeld();
  if (meanwhile) meanwhile();
}

void Abandon(std::shared_ptr<void> object) {
  if (object != nullptr) Post([object = std::move(object)] {});
}

std::shared_ptr<void> Hold(Array array) {
  auto* held = new std::list<Array>;
  held->push_back(std::move(array));
  return {held, [](std::list<Array>* own) {
            absl::MutexLock lock(shared->mu);
            const auto free = [](void* /*unused*/) { return FreeHeld(), 0; };
            if (shared->let_go.empty() && !shared->exiting) Py_AddPendingCall(free, nullptr);
            shared->let_go.splice(shared->let_go.end(), *own);
            delete own;
          }};
}

void FreeHeld() {
  std::list<Array> arrays;  // Freed after the mutex, since that may run any Python code.
  absl::MutexLock lock(shared->mu);
  arrays.swap(shared->let_go);
}

void BindThreads(nb::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { shared = new Shared; });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(AtExit));
  module.def("stand_for_main", [](bool on) {
    if (std::exchange(stands_for_main, on) == on) return;
    if (on) CatchInterrupts();
    standing += on ? 1 : -1;
    if (!on && interrupted.exchange(false)) OnInterrupt(SIGINT);  // It came outside a wait.
  });
}

}  // namespace lossd::binding
