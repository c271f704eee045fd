#ifndef LOSSD_CLIENT_TEACHER_PUT_H_
#define LOSSD_CLIENT_TEACHER_PUT_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "lossd/client/teacher.h"

namespace lossd::client {

namespace internal {
class StatesPut;
}  // namespace internal

// States on their way to a stored teacher, from Client::BeginPutTeacher. It is not retried and has
// no timeout. Nothing is stored unless Commit succeeds. Use it from one thread at a time.
class TeacherPut {
 public:
  // Blocks while the server is behind. It fails soon after the server has refused a sequence.
  absl::Status Add(const StoredSequence& sequence) const;

  absl::Status Commit() const;

  // Gives it up, as destroying the last copy does. Thread-safe.
  void Cancel() const;

 private:
  friend class Client;

  explicit TeacherPut(std::shared_ptr<internal::StatesPut> put) : put_(std::move(put)) {}

  std::shared_ptr<internal::StatesPut> put_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_TEACHER_PUT_H_
