#ifndef LOSSD_CLIENT_TRANSPORT_HOLDS_H_
#define LOSSD_CLIENT_TRANSPORT_HOLDS_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/hold.pb.h"

namespace lossd::client::internal {

// What this client is using, and the stream that tells the server so. That ends with the client or
// its process, however they end, and the server may then give the room to others. Thread-safe.
class Holds {
 public:
  explicit Holds(Connections& connections);
  ~Holds();

  // A head is held until it is dropped, since it can be looked up by its name.
  void AddHead(const v1::HeadRef& ref) ABSL_LOCKS_EXCLUDED(mu_);
  void RemoveHead(std::string_view name, std::optional<std::string_view> version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Holds those for as long as the result exists.
  std::shared_ptr<const void> Add(v1::HoldRequest things) ABSL_LOCKS_EXCLUDED(mu_);

  // Tells the server, if there is news or the stream has broken off, which takes a round trip. A
  // failure is for the next Renew to mend.
  void Renew(const Deadline& deadline) ABSL_LOCKS_EXCLUDED(mu_);

  // Ends the stream.
  void Close() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Stream;

  Connections& connections_;
  absl::Mutex mu_;
  std::set<std::pair<std::string, std::string>> heads_ ABSL_GUARDED_BY(mu_);
  std::vector<std::weak_ptr<const v1::HoldRequest>> others_ ABSL_GUARDED_BY(mu_);
  bool changed_ ABSL_GUARDED_BY(mu_) = false;
  std::unique_ptr<Stream> stream_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_HOLDS_H_
