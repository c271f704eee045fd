// Abseil's libraries are built without ThreadSanitizer, which therefore cannot see how they
// synchronise. In such a build the linker routes their locks, and the counting of references to a
// Status, through here.

#ifdef __SANITIZE_THREAD__

#include <sanitizer/tsan_interface.h>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

using absl::status_internal::StatusRep;
using absl::synchronization_internal::KernelTimeout;

void absl::Mutex::Dtor() {}

// Copies of a Status share one StatusRep, which the last thread to let go of it frees.
void StatusRep::Unref() const {
  if (ref_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}

StatusRep* StatusRep::CloneAndUnref(absl::optional_ref<absl::string_view> message, bool payloads,
                                    bool locations) const {
  Ref();  // Or Clone could find, unseen, that there is no other owner, and return this.
  StatusRep* copy = Clone(message, payloads, locations);
  Unref();
  Unref();
  return copy;
}

// CMakeLists.txt defines these macros as the functions' mangled names.
#define LOSSD_JOIN(a, b) a##b
#define LOSSD_REAL(name) LOSSD_JOIN(__real_, name)
#define LOSSD_WRAP(name) LOSSD_JOIN(__wrap_, name)

#define LOSSD_WRAP_PAIR(lock, unlock)         \
  void LOSSD_REAL(lock)(absl::Mutex*);        \
  void LOSSD_REAL(unlock)(absl::Mutex*);      \
  void LOSSD_WRAP(lock)(absl::Mutex * mu) {   \
    LOSSD_REAL(lock)(mu);                     \
    __tsan_acquire(mu);                       \
  }                                           \
  void LOSSD_WRAP(unlock)(absl::Mutex * mu) { \
    __tsan_release(mu);                       \
    LOSSD_REAL(unlock)(mu);                   \
  }

extern "C" {

// The pool that seeds absl::BitGen is private to its library, and has a spin lock.
const char* __tsan_default_suppressions() {
  return "called_from_lib:libabsl_random_internal_entropy_pool.so\n";
}

LOSSD_WRAP_PAIR(MUTEX_LOCK, MUTEX_UNLOCK)
LOSSD_WRAP_PAIR(MUTEX_LOCK_SHARED, MUTEX_UNLOCK_SHARED)

bool LOSSD_REAL(CONDVAR_WAIT)(absl::CondVar*, absl::Mutex*, KernelTimeout);
bool LOSSD_WRAP(CONDVAR_WAIT)(absl::CondVar* condition, absl::Mutex* mu, KernelTimeout timeout) {
  __tsan_release(mu);
  const bool timed_out = LOSSD_REAL(CONDVAR_WAIT)(condition, mu, timeout);
  __tsan_acquire(mu);
  return timed_out;
}

}  // extern "C"

#endif
