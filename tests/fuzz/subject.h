#ifndef LOSSD_TESTS_FUZZ_SUBJECT_H_
#define LOSSD_TESTS_FUZZ_SUBJECT_H_

#include <future>
#include <memory>
#include <utility>

#include "absl/log/check.h"
#include "absl/time/clock.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"
#include "lossd/tests/server/fallible_backend.h"

namespace lossd::fuzz {

// The server without gRPC, with two tenants, and so little memory that every budget can run out.
class Subject {
 public:
  // Lets the workers and the scheduler do all that they can, which makes inputs repeatable.
  void Settle() {
    int64_t fences = 0;
    do {
      fences = backend.fences();
      state->workers.WaitUntilIdle();
      const auto done = std::make_shared<std::promise<void>>();
      std::future<void> future = done->get_future();
      state->scheduler.Settle(marker_, [done](const absl::Status&) { done->set_value(); });
      future.wait();
    } while (backend.fences() > fences + 1);
  }

  // Repeats `attempt` until it says true. Threads may still be letting go of what they held.
  void Eventually(std::string_view what, absl::FunctionRef<bool()> attempt) {
    const absl::Time deadline = absl::Now() + absl::Seconds(30);
    while (!attempt()) {
      CHECK(absl::Now() < deadline) << "never happened: " << what;
      Settle();
    }
  }

  void CheckAllMemoryIsReserved() {
    Eventually("all device memory in use is reserved", [&] {
      return backend.allocated_bytes() - own_bytes_ <= state->resident.reserved_bytes() +
                                                           state->calls.reserved_bytes() +
                                                           state->open_calls.reserved_bytes();
    });
  }

  // With no stream open, all but kept heads and stored teachers must expire.
  void CheckAllIsReturned() {
    for (server::Tenant* tenant : tenants) {
      for (const auto& [key, spec] : tenant->heads.List({})) tenant->heads.Drop(key.name, {});
    }
    for (const auto& listing : state->teachers.List()) {
      const server::Teacher& teacher = *listing.teacher;
      if (teacher.stored) state->teachers.Drop(teacher.owner, teacher.name, teacher.version);
    }
    Eventually("every reservation is returned", [&] {
      state->Expire(absl::InfiniteFuture());
      int64_t held = backend.allocated_bytes() - own_bytes_ + state->calls.waiting() +
                     state->teachers.CountSessions();
      for (const auto& [use, budget] : state->budgets()) held += budget->reserved_bytes();
      return held == 0;
    });
    state->draining = false;
    backend.RefuseAllocation(0);
  }

  server::FallibleBackend& backend = *new server::FallibleBackend;
  const std::unique_ptr<server::State> state =
      server::State::Create({.workspace_bytes = 64 << 10,
                             .chunk_rows = 3,
                             .resident_bytes = 12 << 10,
                             .call_bytes = 80 << 10,
                             .open_call_bytes = 80 << 10,
                             .host_bytes = 320 << 10,
                             .teacher_cache_bytes = 3 << 10,
                             .max_queued_calls = 2},
                            std::unique_ptr<kernels::Backend>(&backend))
          .value();
  server::Tenant* const tenants[2] = {&state->GetTenant("first"),
                                      &state->GetTenant("second", 2 << 10)};
  server::Metrics metrics{*state};

 private:
  const server::Scheduler::Target marker_ =
      kernels::HeadGradient::Allocate(backend, {.vocab = 1, .hidden = 1}).value();
  const int64_t own_bytes_ = backend.allocated_bytes();
};

}  // namespace lossd::fuzz

#endif  // LOSSD_TESTS_FUZZ_SUBJECT_H_
