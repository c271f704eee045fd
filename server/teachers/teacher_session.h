#ifndef LOSSD_SERVER_TEACHERS_TEACHER_SESSION_H_
#define LOSSD_SERVER_TEACHERS_TEACHER_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "lossd/server/base/options.h"
#include "lossd/server/teachers/teacher_store.h"

namespace lossd::server {

// One worker's connection to a teacher. Use it from one thread at a time. Destroying it hands the
// sequences that calls wait for to the other workers.
class TeacherSession {
 public:
  // `wake` is called, in any thread, when there is work or the session must end. It must not block.
  static absl::StatusOr<std::unique_ptr<TeacherSession>> Open(TeacherStore& store, Teacher teacher,
                                                              std::function<void()> wake);
  TeacherSession(const TeacherSession&) = delete;
  ~TeacherSession();

  absl::Status Pull(int64_t max_tokens);

  // The answer to the oldest pull, if it has one.
  std::optional<std::vector<TeacherQuery>> TakeWork();

  // Starts on a sequence's states, asked for or not. A whole sequence may answer for some of its
  // tokens, here and in Fail.
  absl::Status Begin(Tokens tokens, ScoredTokens scored = {});

  // Their next bytes. With the last, those who wait for them go on.
  absl::Status Append(const absl::Cord& bytes);

  // The worker cannot run one of its sequences.
  absl::Status Fail(Tokens tokens, ScoredTokens scored, std::string_view reason);

  // INVALID_ARGUMENT in the middle of a sequence's states.
  absl::Status CheckBetweenSequences() const;

  // Not OK once the teacher has been dropped.
  absl::Status status() const;

  // When to give up on the worker; never while it only waits for work.
  absl::Time deadline(const Options& options) const;

 private:
  TeacherSession(TeacherStore& store, TeacherPtr teacher)
      : store_(store), teacher_(std::move(teacher)) {}

  // The sequence that the worker holds and that this query answers, or null.
  SequencePtr FindHeld(const TeacherQuery& query) const;

  // Copies what `receiving_` wants of the next bytes.
  void Keep(const absl::Cord& bytes) const;

  TeacherStore& store_;
  const TeacherPtr teacher_;
  WorkQueue::Worker worker_;  // Under the store's lock.
  // Null while bytes are passed over, as another has sent or will send them.
  SequencePtr receiving_;
  int64_t all_bytes_ = 0;  // That the worker sends for it.
  int64_t missing_bytes_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_TEACHER_SESSION_H_
