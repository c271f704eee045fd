#include "lossd/server/stores/head_store.h"

#include <atomic>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"

namespace lossd::server {

namespace {

constexpr absl::Duration kClaimLasts = absl::Seconds(10);

// The weight's columns that are sent.
kernels::Matrix SentColumns(const kernels::HeadSpec& spec, void* data) {
  return {data, spec.dtype, spec.vocab, spec.trained_columns()};
}

absl::Status CheckBase(const kernels::HeadSpec& spec, const kernels::Head* base) {
  if (base == nullptr) {
    if (spec.frozen_columns == 0) return absl::OkStatus();
    return absl::NotFoundError("the server lacks the head's base; upload that first");
  }
  const kernels::Matrix own = base->weight();
  if (own.rows == spec.vocab && own.cols == spec.frozen_columns && own.dtype == spec.dtype) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the base has shape [%d, %d] in %s, but the head's frozen columns are [%d, %d] in %s",
      own.rows, own.cols, NameOf(own.dtype), spec.vocab, spec.frozen_columns, NameOf(spec.dtype)));
}

}  // namespace

int64_t HeadStore::BytesOf(const kernels::HeadSpec& spec) {
  return spec.device_bytes() + (spec.frozen_columns > 0 ? SentColumns(spec, nullptr).bytes() : 0);
}

struct HeadStore::Entry {
  Reservation reservation;
  std::unique_ptr<kernels::Head> head;
  kernels::Buffer sent;  // With a base, where the other columns arrive.
  // Shared while bytes are written, and exclusive to set `complete`, so that none come after it.
  absl::Mutex writing;
  std::atomic<bool> complete = false;
  RangeSet rows ABSL_GUARDED_BY(writing);
  // Under the store's lock.
  int uploads = 0;
  bool keep = false;
  bool left = false;  // By a client, since its last use.
  absl::Time last_used;

  void Use() {
    left = false;
    last_used = absl::Now();
  }
};

HeadStore::Upload::Upload(HeadStore& store, HeadKey key, std::shared_ptr<Entry> entry,
                          std::shared_ptr<const kernels::Head> base, int64_t begin, int64_t end)
    : store_(store),
      key_(std::move(key)),
      entry_(std::move(entry)),
      base_(std::move(base)),
      begin_(begin),
      end_(end) {
  const kernels::Head& head = *entry_->head;
  const kernels::Matrix rows =
      SentColumns(head.spec(), base_ ? entry_->sent.get() : head.weight().data)
          .Rows(begin, end - begin);
  weight_ = {"weight", static_cast<std::byte*>(rows.data), rows.bytes()};
  bias_ = {"bias", nullptr, 0};
  if (head.bias() != nullptr) {
    bias_ = {"bias", reinterpret_cast<std::byte*>(head.bias() + begin), rows.rows * 4};
  }
}

HeadStore::Upload::~Upload() {
  const absl::MutexLock lock(store_.mu_);
  entry_->last_used = absl::Now();
  if (complete() || !finished_) store_.claims_.erase(key_);
  if (--entry_->uploads > 0 || finished_ || complete()) return;
  const auto found = store_.entries_.find(key_);
  if (found != store_.entries_.end() && found->second == entry_) store_.entries_.erase(found);
}

bool HeadStore::Upload::complete() const { return entry_->complete; }

absl::Status HeadStore::Upload::Append(const absl::Cord& weight, const absl::Cord& bias) {
  ABSL_RETURN_IF_ERROR(AppendTo(bias_, bias));
  return AppendTo(weight_, weight);
}

absl::Status HeadStore::Upload::AppendTo(Part& part, const absl::Cord& bytes) {
  const auto size = static_cast<int64_t>(bytes.size());
  if (size == 0) return absl::OkStatus();
  if (size > part.bytes - part.received) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d bytes of %s were sent, but rows [%d, %d) have %d", part.received + size,
                        part.name, begin_, end_, part.bytes));
  }
  std::byte* const to = part.data + std::exchange(part.received, part.received + size);
  const absl::ReaderMutexLock lock(entry_->writing);
  return complete() ? absl::OkStatus() : store_.backend_.Write(to, bytes);
}

absl::Status HeadStore::Upload::Join() {
  const kernels::HeadSpec& spec = entry_->head->spec();
  const int64_t count = end_ - begin_;
  const kernels::Matrix rows = entry_->head->weight().Rows(begin_, count);
  const absl::ReaderMutexLock lock(entry_->writing);
  if (complete()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(store_.backend_.Copy(base_->weight().Rows(begin_, count),
                                            rows.Columns(0, spec.frozen_columns)));
  return store_.backend_.Copy(SentColumns(spec, entry_->sent.get()).Rows(begin_, count),
                              rows.Columns(spec.frozen_columns, spec.trained_columns()));
}

absl::Status HeadStore::Upload::Finish() {
  for (const Part& part : {weight_, bias_}) {
    if (part.received == part.bytes) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("the upload ended after %d bytes of %s, but rows [%d, %d) have %d",
                        part.received, part.name, begin_, end_, part.bytes));
  }
  if (base_) ABSL_RETURN_IF_ERROR(Join());
  const absl::MutexLock lock(entry_->writing);
  if (entry_->rows.ranges() >= kMaxGaps) {
    return absl::ResourceExhaustedError("the upload has too many separate ranges of rows");
  }
  finished_ = true;
  entry_->rows.Add(begin_, end_);
  entry_->complete = entry_->rows.Prefix() == entry_->head->spec().vocab;
  return absl::OkStatus();
}

HeadStore::Claim HeadStore::ClaimUpload(const HeadKey& key) {
  const absl::MutexLock lock(mu_);
  if (const auto found = entries_.find(key); found != entries_.end()) {
    found->second->Use();
    if (found->second->complete) return Claim::kComplete;
    if (found->second->uploads > 0) return Claim::kInProgress;
  }
  if (claims_.contains(key)) return Claim::kInProgress;
  if (std::ssize(claims_) < kMaxHeads) claims_[key] = absl::Now();
  return Claim::kGranted;
}

absl::StatusOr<std::unique_ptr<HeadStore::Upload>> HeadStore::BeginUpload(
    const HeadKey& key, const kernels::HeadSpec& spec, int64_t begin, int64_t end,
    const UploadOptions& options) {
  ABSL_RETURN_IF_ERROR(spec.Check());
  if (begin < 0 || begin >= end || end > spec.vocab) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rows is [%d, %d), but must be a part of [0, %d), and not empty", begin, end, spec.vocab));
  }
  const absl::MutexLock lock(mu_);
  auto found = entries_.find(key);
  if (found == entries_.end() || !found->second->complete) {
    const absl::Status of_base = CheckBase(spec, options.base.get());
    if (!of_base.ok()) claims_.erase(key);
    ABSL_RETURN_IF_ERROR(of_base);
  }
  if (found == entries_.end()) {
    auto claim = claims_.extract(key);  // A refusal ends it.
    if (std::ssize(entries_) >= kMaxHeads) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("there are %d heads, which is the limit; release some", kMaxHeads));
    }
    auto entry = std::make_shared<Entry>();
    ABSL_ASSIGN_OR_RETURN(entry->reservation, budget_.Reserve(BytesOf(spec), "the head"),
                          _ << "release the versions that are no longer needed");
    ABSL_ASSIGN_OR_RETURN(entry->head, kernels::Head::Allocate(backend_, spec));
    if (options.base) {
      ABSL_ASSIGN_OR_RETURN(entry->sent, backend_.Allocate(SentColumns(spec, nullptr).bytes()));
    }
    if (spec.norm)
      ABSL_RETURN_IF_ERROR(backend_.Write(entry->head->norm(), absl::Cord(options.norm)));
    claims_.insert(std::move(claim));
    found = entries_.emplace(key, std::move(entry)).first;
  } else if (found->second->head->spec() != spec) {
    return absl::InvalidArgumentError(
        absl::StrFormat("that version of the head %s exists with another shape, dtype or options",
                        Quote(key.name)));
  }
  ++found->second->uploads;
  found->second->keep |= options.keep;
  return std::unique_ptr<Upload>(new Upload(*this, key, found->second, options.base, begin, end));
}

absl::StatusOr<std::shared_ptr<const kernels::Head>> HeadStore::Find(const HeadKey& key) {
  {
    const absl::MutexLock lock(mu_);
    if (const auto found = entries_.find(key); found != entries_.end() && found->second->complete) {
      found->second->Use();
      return std::shared_ptr<const kernels::Head>(found->second, found->second->head.get());
    }
  }
  if (List(key.name).empty()) {
    return absl::NotFoundError(absl::StrFormat("there is no head %s; upload it", Quote(key.name)));
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "the server holds other versions of the head %s, but not this one", Quote(key.name)));
}

std::vector<std::pair<HeadKey, kernels::HeadSpec>> HeadStore::List(
    const std::optional<std::string>& name) const {
  const absl::MutexLock lock(mu_);
  std::vector<std::pair<HeadKey, kernels::HeadSpec>> heads;
  for (const auto& [key, entry] : entries_) {
    if (entry->complete && (!name || key.name == *name)) {
      heads.emplace_back(key, entry->head->spec());
    }
  }
  return heads;
}

int HeadStore::Drop(const std::string& name, const std::optional<std::string>& version) {
  const absl::MutexLock lock(mu_);
  return static_cast<int>(std::erase_if(entries_, [&](const auto& entry) {
    return entry.first.name == name && (!version || entry.first.version == *version);
  }));
}

void HeadStore::MarkReleased(const HeadKey& key) {
  const absl::MutexLock lock(mu_);
  if (const auto found = entries_.find(key); found != entries_.end()) found->second->left = true;
}

bool HeadStore::DropAbandoned(absl::FunctionRef<bool(const HeadKey&)> is_held) {
  const absl::MutexLock lock(mu_);
  auto oldest = entries_.end();
  for (auto each = entries_.begin(); each != entries_.end(); ++each) {
    const auto& [key, entry] = *each;
    if (!entry->left || entry->keep || entry.use_count() > 1 || is_held(key)) continue;
    if (oldest == entries_.end() || entry->last_used < oldest->second->last_used) oldest = each;
  }
  if (oldest == entries_.end()) return false;
  entries_.erase(oldest);
  return true;
}

void HeadStore::Expire(absl::Time heads, absl::Time uploads) {
  const absl::MutexLock lock(mu_);
  std::erase_if(entries_, [&](const auto& item) {
    const std::shared_ptr<Entry>& entry = item.second;
    if (entry->keep && entry->complete) return false;
    return entry.use_count() == 1 && entry->last_used < (entry->complete ? heads : uploads);
  });
  const absl::Time lapsed = absl::Now() - kClaimLasts;
  std::erase_if(claims_, [&](const auto& claim) { return claim.second < lapsed; });
}

}  // namespace lossd::server
