#include "lossd/server/state/state.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/host_limits.h"

namespace lossd::server {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

absl::StatusOr<Options> FillInSizes(Options options, const kernels::Backend& backend) {
  const bool on_cpu = !backend.traits().is_cuda;
  const int64_t memory = backend.memory_bytes();
  if (options.chunk_rows == 0) options.chunk_rows = on_cpu ? 512 : 1024;
  if (options.chunk_rows < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("chunk_rows is %d, but must be at least 1", options.chunk_rows));
  }
  if (options.workspace_bytes == 0) {
    options.workspace_bytes = std::min(memory / 4, on_cpu ? kGiB : Workspace::kDefaultBytes);
    options.workspace_overflows = true;
  }
  const int64_t host = kernels::HostMemoryBytes() - (on_cpu ? memory : 0);
  if (options.host_bytes == 0) options.host_bytes = host / 4;
  if (options.teacher_cache_bytes == 0) options.teacher_cache_bytes = host / 5 * 2;
  if (options.host_bytes + options.teacher_cache_bytes > host) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--host_memory and --teacher_cache come to %d bytes, but the host has %d for them",
        options.host_bytes + options.teacher_cache_bytes, host));
  }
  // The budgets that were not set share what is left, less a twentieth for the libraries' own use.
  const std::pair<int64_t*, int64_t> shares[] = {
      {&options.resident_bytes, 5}, {&options.call_bytes, 3}, {&options.open_call_bytes, 2}};
  int64_t left = memory - memory / 20 - options.workspace_bytes;
  int64_t parts = 0;
  for (const auto& [bytes, share] : shares) {
    left -= *bytes;
    if (*bytes == 0) parts += share;
  }
  if (left < parts) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the workspace and memory flags ask for %d bytes more than %s has to give",
                        parts - left, backend.description()));
  }
  for (const auto& [bytes, share] : shares) {
    if (*bytes == 0) *bytes = left / parts * share;
  }
  return options;
}

}  // namespace

Tenant::Tenant(std::string name, kernels::Backend& backend, MemoryBudget& resident,
               MemoryBudget& host)
    : name(std::move(name)),
      quota("the tenant's quota", INT64_MAX, 0, &resident),
      heads(backend, quota),
      accumulators(backend, quota, host) {}

absl::StatusOr<std::unique_ptr<State>> State::Create(Options options,
                                                     std::unique_ptr<kernels::Backend> backend) {
  ABSL_ASSIGN_OR_RETURN(options, FillInSizes(options, *backend));
  ABSL_ASSIGN_OR_RETURN(Workspace workspace,
                        Workspace::Allocate(*backend, options.workspace_bytes));
  std::unique_ptr<State> state(
      new State(std::move(options), std::move(backend), std::move(workspace)));
  ABSL_RETURN_IF_ERROR(state->access.Reload());
  return state;
}

State::State(Options options_in, std::unique_ptr<kernels::Backend> backend, Workspace workspace)
    : options(std::move(options_in)),
      backend(std::move(backend)),
      resident("--resident_memory", options.resident_bytes),
      calls("--call_memory", options.call_bytes, options.max_queued_calls),
      open_calls("--open_call_memory", options.open_call_bytes),
      host("half of --host_memory", options.host_bytes - options.message_bytes()),
      teacher_cache("--teacher_cache", options.teacher_cache_bytes),
      access(options.tenants_file),
      teachers(teacher_cache),
      turns(*this->backend, std::move(workspace), options.chunk_rows,
            options.workspace_overflows ? &open_calls : nullptr),
      workers(std::clamp(kernels::HostCpus(), 4, 16)),
      scheduler(turns) {}

Tenant& State::GetTenant(const std::string& name, int64_t quota_bytes) {
  const absl::MutexLock lock(mu_);
  Tenant& tenant = tenants_.try_emplace(name, name, *backend, resident, host).first->second;
  tenant.quota.set_limit_bytes(quota_bytes == 0 ? INT64_MAX : quota_bytes);
  return tenant;
}

std::vector<Tenant*> State::AllTenants() {
  const absl::MutexLock lock(mu_);
  std::vector<Tenant*> all;
  for (auto& [name, tenant] : tenants_) all.push_back(&tenant);
  return all;
}

void State::Release(const Holds::Key& key) {
  holds.Remove(key);
  if (key.kind == Holds::Kind::kTeacher)
    return teachers.MarkReleased(key.owner, key.name, key.version);
  const std::vector<Tenant*> all = AllTenants();
  Tenant& tenant = **std::ranges::find(all, key.owner, &Tenant::name);
  if (key.kind == Holds::Kind::kHead) return tenant.heads.MarkReleased({key.name, key.version});
  tenant.accumulators.MarkReleased(key.name);
}

bool State::MakeRoom(Tenant& tenant, int64_t bytes, bool on_device) {
  if (bytes > tenant.quota.limit_bytes() || (on_device && bytes > resident.limit_bytes()))
    return false;
  // Other tenants' things are of no use against its quota, or the limit on their number.
  const bool of_any =
      on_device && bytes <= tenant.quota.free_bytes() && bytes > resident.free_bytes();
  const std::vector<Tenant*> owners = of_any ? AllTenants() : std::vector{&tenant};
  const auto accumulator = [&](Tenant* owner) {
    return owner->accumulators.DropAbandoned([&](const std::string& series) {
      return holds.Has({Holds::Kind::kAccumulators, owner->name, series});
    });
  };
  const auto head = [&](Tenant* owner) {
    return owner->heads.DropAbandoned([&](const HeadKey& key) {
      return holds.Has({Holds::Kind::kHead, owner->name, key.name, key.version});
    });
  };
  const auto teacher = [&](const Tenant* owner) {
    return teachers.DropAbandoned(owner->name, [&](const Teacher& it) {
      return holds.Has({Holds::Kind::kTeacher, it.owner, it.name, it.version});
    });
  };
  // A teacher goes last, since its cached states go with it.
  return std::ranges::any_of(owners, accumulator) || std::ranges::any_of(owners, head) ||
         std::ranges::any_of(owners, teacher);
}

void State::Expire(absl::Time now) {
  teachers.Expire(now - options.lease, now - options.teacher_timeout);
  for (Tenant* tenant : AllTenants()) {
    tenant->heads.Expire(now - options.lease, now - options.idle_timeout);
    tenant->accumulators.Expire(now - options.lease);
  }
}

int64_t State::CountHeads() {
  int64_t count = 0;
  for (const Tenant* tenant : AllTenants()) count += std::ssize(tenant->heads.List(std::nullopt));
  return count;
}

int64_t State::CountAccumulators() {
  int64_t count = 0;
  for (const Tenant* tenant : AllTenants()) count += tenant->accumulators.size();
  return count;
}

}  // namespace lossd::server
