#include "lossd/server/teachers/states_put.h"

#include <cstring>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/names.h"

namespace lossd::server {

absl::StatusOr<std::unique_ptr<StatesPut>> StatesPut::Open(TeacherStore& store, Teacher teacher,
                                                           ReserveQuota reserve_quota) {
  const absl::MutexLock lock(store.mu_);
  ABSL_ASSIGN_OR_RETURN(const TeacherStore::Entry* known, store.CheckRegister(teacher));
  std::unique_ptr<StatesPut> put(new StatesPut(
      store,
      known != nullptr ? known->teacher : std::make_shared<const Teacher>(std::move(teacher)),
      std::move(reserve_quota)));
  store.puts_.push_back(put.get());
  return put;
}

StatesPut::~StatesPut() {
  const absl::MutexLock lock(store_.mu_);
  store_.puts_.remove(this);
}

SequencePtr StatesPut::FindKnown(const Tokens& tokens) const {
  const auto find = [&](const Teacher& teacher, const StoredStates& states) -> SequencePtr {
    if (!teacher.IsSameVersion(*teacher_) || !teacher.CheckMatches(*teacher_).ok()) return nullptr;
    const auto found = states.find(absl::MakeConstSpan(tokens));
    return found == states.end() ? nullptr : found->second;
  };
  for (const StatesPut* put : store_.puts_) {
    if (SequencePtr found = find(*put->teacher_, put->arrived_)) return found;
  }
  const TeacherStore::Entry* const entry = store_.FindVersion(*teacher_);
  return entry == nullptr ? nullptr : find(*entry->teacher, entry->stored);
}

absl::Status StatesPut::Differs() const {
  return absl::InvalidArgumentError(absl::StrFormat(
      "sequence %d has other states than this version of the teacher %s was given for the same "
      "tokens, so nothing was stored; give another version, drop the teacher first, or put each "
      "sequence once",
      begun_ - 1, Quote(teacher_->name)));
}

absl::Status StatesPut::Begin(Tokens tokens, const ScoredTokens& scored) {
  if (!scored.is_whole()) {
    return absl::InvalidArgumentError("a stored sequence must have the states of all its tokens");
  }
  ABSL_RETURN_IF_ERROR(teacher_->CheckNoneMissing(missing_bytes_));
  ABSL_RETURN_IF_ERROR(teacher_->CheckSequence(tokens));
  ++begun_;
  TeacherQuery query = {teacher_, std::move(tokens)};
  const int64_t bytes = StateCache::Bytes(query);
  {
    const absl::MutexLock lock(store_.mu_);
    receiving_ = FindKnown(query.tokens);
    is_known_ = receiving_ != nullptr;
    if (!is_known_) receiving_ = store_.Allocate(std::move(query), teacher_->owner, 0);
  }
  if (receiving_ == nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the states do not fit, so nothing was stored: sequence %d needs %d bytes, and the rest of "
        "the %d that --teacher_cache allows is stored, in use, or other tenants' share",
        begun_ - 1, bytes, store_.budget_.limit_bytes()));
  }
  if (!is_known_) {
    ABSL_ASSIGN_OR_RETURN(receiving_->of_quota, reserve_quota_(bytes), _ << "nothing was stored");
    receiving_->states = std::make_unique_for_overwrite<char[]>(receiving_->state_bytes());
    receiving_->stage = Sequence::Stage::kReady;  // Nobody else sees it until it is.
  }
  missing_bytes_ = receiving_->state_bytes();
  return absl::OkStatus();
}

absl::Status StatesPut::Append(const absl::Cord& bytes) {
  ABSL_RETURN_IF_ERROR(teacher_->CheckPiece(static_cast<int64_t>(bytes.size()), missing_bytes_));
  if (bytes.empty()) return absl::OkStatus();
  const int64_t all = receiving_->state_bytes();
  char* const at = receiving_->states.get() + (all - missing_bytes_);
  if (is_known_ && bytes != std::string_view(at, bytes.size())) return Differs();
  if (!is_known_) std::ignore = absl::CopyCordToSpan(bytes, {at, bytes.size()});
  missing_bytes_ -= static_cast<int64_t>(bytes.size());
  if (missing_bytes_ > 0) return absl::OkStatus();

  SequencePtr whole = std::move(receiving_);
  const absl::MutexLock lock(store_.mu_);
  // Another put may have been sending it at the same time.
  if (SequencePtr known = FindKnown(whole->query.tokens); known != nullptr && known != whole) {
    if (std::memcmp(known->states.get(), whole->states.get(), all) != 0) return Differs();
    whole = std::move(known);
  }
  arrived_.try_emplace(absl::MakeConstSpan(whole->query.tokens), whole);
  return absl::OkStatus();
}

absl::Status StatesPut::Commit() {
  ABSL_RETURN_IF_ERROR(teacher_->CheckNoneMissing(missing_bytes_));
  const absl::MutexLock lock(store_.mu_);
  ABSL_ASSIGN_OR_RETURN(TeacherStore::Entry* const entry, store_.Register(teacher_));
  for (const auto& [tokens, sequence] : std::exchange(arrived_, {})) {
    if (!entry->stored.try_emplace(tokens, sequence).second) continue;
    entry->stored_bytes += StateCache::Bytes(sequence->query);
    store_.counts_.tokens += sequence->length();
  }
  return absl::OkStatus();
}

}  // namespace lossd::server
