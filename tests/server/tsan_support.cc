// Abseil's libraries are built without ThreadSanitizer, which therefore cannot see their locks. In
// such a build the linker routes each lock and unlock through here, to tell it of them.

#ifdef __SANITIZE_THREAD__

#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

using absl::synchronization_internal::KernelTimeout;

void absl::Mutex::Dtor() {}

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
