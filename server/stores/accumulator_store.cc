#include "lossd/server/stores/accumulator_store.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"

namespace lossd::server {
namespace {

constexpr int64_t kBytesPerId = 192;  // Besides its text.

struct Reserved {
  Reservation reservation;
  std::unique_ptr<kernels::HeadGradient> gradient;
};

std::string Describe(const kernels::HeadGradientSpec& spec) {
  return absl::StrFormat("%s%s%s of a [%d, %d] head", spec.weight ? "grad_weight" : "",
                         spec.weight && spec.bias ? " and " : "", spec.bias ? "grad_bias" : "",
                         spec.vocab, spec.hidden);
}

std::string SeriesOf(const std::string& name) { return name.substr(0, name.rfind('/')); }

absl::Status CheckContributions(const std::string& name, int64_t count, int64_t expected) {
  if (count == expected) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("the accumulator %s has %d contributions, but %d were expected", Quote(name),
                      count, expected));
}

}  // namespace

absl::StatusOr<absl::Cord> AccumulatorStore::Reading::Copy(const Download::Piece& piece,
                                                           kernels::Backend& backend) const {
  const absl::ReaderMutexLock lock(tally_->mu);
  ABSL_RETURN_IF_ERROR(CheckContributions(name_, tally_->contributions, contributions_));
  return piece.Read(backend);
}

absl::StatusOr<AccumulatorStore::Sum> AccumulatorStore::Open(
    const std::string& name, const kernels::HeadGradientSpec& spec) {
  const absl::MutexLock lock(mu_);
  if (const auto found = entries_.find(name); found != entries_.end()) {
    if (Sum sum = found->second.sum.lock()) {
      if (sum->spec() != spec) {
        return absl::InvalidArgumentError(
            absl::StrFormat("the accumulator %s holds %s, but this call has %s", Quote(name),
                            Describe(sum->spec()), Describe(spec)));
      }
      found->second.last_used = absl::Now();
      found->second.left = false;
      return sum;
    }
  } else if (std::ssize(entries_) >= kMaxAccumulators) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "there are %d accumulators, which is the limit; drop some", kMaxAccumulators));
  }
  auto reserved = std::make_shared<Reserved>();
  ABSL_ASSIGN_OR_RETURN(reserved->reservation,
                        budget_.Reserve(spec.device_bytes(), "the accumulator"));
  ABSL_ASSIGN_OR_RETURN(reserved->gradient, kernels::HeadGradient::Allocate(backend_, spec));
  Sum sum(reserved, reserved->gradient.get());
  entries_[name] = {.sum = sum, .last_used = absl::Now()};
  return sum;
}

absl::Status AccumulatorStore::Record(const std::string& name, const Sum& sum,
                                      const std::string& id, absl::FunctionRef<void()> add) {
  const absl::MutexLock lock(mu_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.sum.lock() != sum) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the accumulator %s was dropped during the call", Quote(name)));
  }
  Entry& entry = found->second;
  entry.last_used = absl::Now();
  if (entry.ids.contains(id)) return absl::OkStatus();
  if (entry.sealed) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the accumulator %s has been read, and takes no more contributions", Quote(name)));
  }
  if (std::ssize(entry.ids) >= kMaxContributions) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the accumulator %s has %d contributions, the limit", Quote(name), kMaxContributions));
  }
  ABSL_ASSIGN_OR_RETURN(Reservation room,
                        host_.ReserveOrBusy(kBytesPerId + std::ssize(id), "the contribution's id"));
  entry.of_ids.push_back(std::move(room));
  entry.ids.insert(id);
  entry.kept = sum;
  {
    const absl::MutexLock copies_ended(entry.tally->mu);
    ++entry.tally->contributions;
  }
  add();
  return absl::OkStatus();
}

absl::StatusOr<AccumulatorStore::Reading> AccumulatorStore::BeginRead(
    const std::string& name, int64_t expected, bool keep_open,
    absl::FunctionRef<absl::Status(const kernels::HeadGradient&)> check) {
  const absl::MutexLock lock(mu_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.kept == nullptr) {
    return absl::NotFoundError(absl::StrFormat(
        "there is no accumulator %s: it was dropped, it expired, or the server has restarted",
        Quote(name)));
  }
  Entry& entry = found->second;
  ABSL_RETURN_IF_ERROR(CheckContributions(name, std::ssize(entry.ids), expected));
  ABSL_RETURN_IF_ERROR(check(*entry.kept));
  if (!keep_open) entry.sealed = true;
  entry.left = false;
  entry.last_used = absl::Now();
  return Reading(name, entry.kept, entry.tally, expected);
}

bool AccumulatorStore::Contains(const std::string& name) const {
  const absl::MutexLock lock(mu_);
  const auto found = entries_.find(name);
  return found != entries_.end() && found->second.kept != nullptr;
}

bool AccumulatorStore::Drop(const std::string& name) {
  const absl::MutexLock lock(mu_);
  const auto entry = entries_.extract(name);
  return !entry.empty() && entry.mapped().kept != nullptr;
}

void AccumulatorStore::MarkReleased(const std::string& series) {
  const absl::MutexLock lock(mu_);
  const auto end = entries_.lower_bound(series + "0");  // The character after "/".
  for (auto each = entries_.lower_bound(series + "/"); each != end; ++each) {
    if (SeriesOf(each->first) == series) each->second.left = true;
  }
}

bool AccumulatorStore::DropAbandoned(absl::FunctionRef<bool(const std::string&)> is_held) {
  const absl::MutexLock lock(mu_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& item) {
    const auto& [name, entry] = item;
    return entry.left && entry.kept.use_count() == 1 && !is_held(SeriesOf(name));
  });
  if (found == entries_.end()) return false;
  entries_.erase(found);
  return true;
}

void AccumulatorStore::Expire(absl::Time before) {
  const absl::MutexLock lock(mu_);
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = item.second;
    return entry.kept ? entry.last_used < before : entry.sum.expired();
  });
}

int64_t AccumulatorStore::size() const {
  const absl::MutexLock lock(mu_);
  return std::ranges::count_if(entries_, [](const auto& item) { return !item.second.ids.empty(); });
}

}  // namespace lossd::server
