#ifndef LOSSD_SERVER_STORES_HEAD_STORE_H_
#define LOSSD_SERVER_STORES_HEAD_STORE_H_

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/base/range_set.h"

namespace lossd::server {

struct HeadKey {
  std::string name;
  std::string version;

  auto operator<=>(const HeadKey&) const = default;
};

// The heads of one tenant. A head is visible once all its rows have arrived, and never changes
// after that. Thread-safe.
class HeadStore {
  struct Entry;

 public:
  // One stream's part of an upload. If it is destroyed unfinished, and no other is under way, the
  // incomplete head goes with it.
  class Upload {
   public:
    Upload(const Upload&) = delete;
    ~Upload();

    // Whether the whole head is there, perhaps from others.
    bool complete() const;

    // The next bytes. INVALID_ARGUMENT if they overrun the rows.
    absl::Status Append(const absl::Cord& weight, const absl::Cord& bias);

    // Adds the rows to the head. INVALID_ARGUMENT if bytes are missing.
    absl::Status Finish();

   private:
    friend class HeadStore;

    struct Part {
      const char* name;
      std::byte* data;
      int64_t bytes;
      int64_t received = 0;
    };

    Upload(HeadStore& store, HeadKey key, std::shared_ptr<Entry> entry,
           std::shared_ptr<const kernels::Head> base, int64_t begin, int64_t end);
    absl::Status AppendTo(Part& part, const absl::Cord& bytes);
    // Puts the base's rows and those that were sent side by side.
    absl::Status Join();

    HeadStore& store_;
    HeadKey key_;
    std::shared_ptr<Entry> entry_;
    std::shared_ptr<const kernels::Head> base_;
    int64_t begin_;
    int64_t end_;
    Part weight_;
    Part bias_;
    bool finished_ = false;
  };

  enum class Claim : uint8_t { kComplete, kGranted, kInProgress };

  struct UploadOptions {
    std::string norm;  // As Head::norm(), if the spec has one.
    bool keep;         // Exempts the head from Expire and DropAbandoned.
    // Has the frozen columns, if the spec has any. Only the others are then sent.
    std::shared_ptr<const kernels::Head> base;
  };

  // What the store takes from its budget for such a head.
  static int64_t BytesOf(const kernels::HeadSpec& spec);

  HeadStore(kernels::Backend& backend, MemoryBudget& budget) : backend_(backend), budget_(budget) {}

  // Of the callers that lack a version, picks one to upload it.
  Claim ClaimUpload(const HeadKey& key) ABSL_LOCKS_EXCLUDED(mu_);

  // Starts or joins the upload of a version, to send its rows [begin, end).
  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(const HeadKey& key,
                                                      const kernels::HeadSpec& spec, int64_t begin,
                                                      int64_t end,
                                                      const UploadOptions& options = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // The result keeps the head in memory, dropped or not. NOT_FOUND if the name is unknown, and
  // FAILED_PRECONDITION if only the version is.
  absl::StatusOr<std::shared_ptr<const kernels::Head>> Find(const HeadKey& key)
      ABSL_LOCKS_EXCLUDED(mu_);

  std::vector<std::pair<HeadKey, kernels::HeadSpec>> List(
      const std::optional<std::string>& name) const ABSL_LOCKS_EXCLUDED(mu_);

  // Returns the number of versions dropped.
  int Drop(const std::string& name, const std::optional<std::string>& version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // A client that held it has gone.
  void MarkReleased(const HeadKey& key) ABSL_LOCKS_EXCLUDED(mu_);

  // Drops the one that has gone longest unused, of those that are abandoned. False if there is
  // none.
  bool DropAbandoned(absl::FunctionRef<bool(const HeadKey&)> is_held) ABSL_LOCKS_EXCLUDED(mu_);

  // Drops the heads last used before `heads`, and uploads last continued before `uploads`.
  void Expire(absl::Time heads, absl::Time uploads) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  kernels::Backend& backend_;
  MemoryBudget& budget_;
  mutable absl::Mutex mu_;
  std::map<HeadKey, std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mu_);
  std::map<HeadKey, absl::Time> claims_ ABSL_GUARDED_BY(mu_);  // When each was granted.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORES_HEAD_STORE_H_
