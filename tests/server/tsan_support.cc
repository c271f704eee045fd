// Abseil's libraries are built without ThreadSanitizer, so it cannot see their locks. In such a
// build these definitions take their place, and put absl::Mutex's state changes in its view.

#ifdef __SANITIZE_THREAD__

#include "absl/synchronization/mutex.h"

void absl::Mutex::Dtor() {}

#endif
