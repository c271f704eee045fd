// lossd-server: its flags, and its life from start to drain.

#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "lossd/kernels/byte_size.h"
#include "lossd/kernels/cpu/cpu_backend.h"
#include "lossd/server/base/log.h"
#include "lossd/server/rpc/server.h"
#include "lossd/server/rpc/supervisor.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"
#include "prometheus/exposer.h"

namespace {
const lossd::server::Options kDefaults;
}  // namespace

ABSL_FLAG(std::string, listen, "127.0.0.1:50551", "HOST:PORT for gRPC. Port 0 picks a free one.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Allow --listen beyond loopback without --tenants_file or --tls_client_ca.");
ABSL_FLAG(std::string, tls_cert, "", "The server's certificate chain, in PEM. Turns on TLS.");
ABSL_FLAG(std::string, tls_key, "", "Its private key, in PEM.");
ABSL_FLAG(std::string, tls_client_ca, "",
          "The authorities, in PEM, one of which must have signed a client's certificate.");
ABSL_FLAG(std::string, tenants_file, "",
          "YAML with each tenant's tokens, quota, and shared and exported teachers.");
ABSL_FLAG(std::string, health_listen, "",
          "HOST:PORT for gRPC's health service alone, without TLS, for probes.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:50552",
          "HOST:PORT for Prometheus's /metrics; empty for none.");
ABSL_FLAG(std::string, device, "auto",
          "cpu, cuda or cuda:N. With auto it takes the first GPU if there is one.");
ABSL_FLAG(bool, portable_kernels, false, "Use the row kernel for any GPU, even on Hopper.");
ABSL_FLAG(lossd::kernels::ByteSize, workspace, {},
          "Device memory for logits and their gradients, allocated at start. By default it is a "
          "quarter of the memory, at most 4 GiB on a GPU and 1 GiB on the CPU, and gradients that "
          "outgrow it may borrow from --open_call_memory.");
ABSL_FLAG(
    int64_t, chunk_rows, 0,
    "The most rows in one turn on the device. With 0 it is 1024 on a GPU and 512 on the CPU.");
ABSL_FLAG(lossd::kernels::ByteSize, resident_memory, {},
          "Device memory for heads and accumulators. By default it is half of what the workspace "
          "and the libraries leave.");
ABSL_FLAG(lossd::kernels::ByteSize, call_memory, {},
          "Device memory for calls' inputs and outputs, for which they queue. By default it is "
          "three tenths of what the workspace and the libraries leave.");
ABSL_FLAG(lossd::kernels::ByteSize, open_call_memory, {},
          "Device memory for calls that await a backward message. By default it is a fifth of what "
          "the workspace and the libraries leave.");
ABSL_FLAG(lossd::kernels::ByteSize, host_memory, {},
          "Host memory for requests: three eighths for gRPC's messages, an eighth for parsing "
          "them, and half for calls' records, past which callers are told to retry. By default it "
          "is a quarter of the host's.");
ABSL_FLAG(lossd::kernels::ByteSize, teacher_cache, {},
          "Host memory for teachers' hidden states, cached and stored. By default it is two fifths "
          "of the host's.");
ABSL_FLAG(absl::Duration, teacher_timeout, kDefaults.teacher_timeout,
          "How long a worker may be silent over its work, or a teacher be without one.");
ABSL_FLAG(
    int, max_queued_calls, kDefaults.max_queued_calls,
    "How many calls may wait for memory. Past its tenant's share, a caller is told to retry.");
ABSL_FLAG(int, max_streams, kDefaults.max_streams,
          "How many streams may be open, past which callers are told to retry. A client keeps one "
          "open between its calls.");
ABSL_FLAG(absl::Duration, idle_timeout, kDefaults.idle_timeout,
          "How long a client may stall in sending or reading.");
ABSL_FLAG(absl::Duration, open_call_timeout, kDefaults.open_call_timeout,
          "How long a call may await its backward message, from when its result is ready. It also "
          "bounds reading a teacher, and the wait for the next sequence of a put.");
ABSL_FLAG(absl::Duration, lease, kDefaults.lease,
          "How long an unused head, accumulator or teacher without workers is kept. Heads put with "
          "keep, and stored teachers, do not expire.");
ABSL_FLAG(absl::Duration, grace_period, absl::Seconds(25),
          "How long calls and accumulators may take to finish after SIGTERM.");
ABSL_FLAG(bool, exit_with_stdin, false, "Exit when standard input closes, as with a parent's end.");
ABSL_FLAG(bool, log_calls, false, "Log every call with its id, and not only those that fail.");

namespace lossd::server {
namespace {

Options OptionsFromFlags() {
  return {.backend = {absl::GetFlag(FLAGS_device), absl::GetFlag(FLAGS_portable_kernels)},
          .workspace_bytes = absl::GetFlag(FLAGS_workspace).bytes,
          .chunk_rows = absl::GetFlag(FLAGS_chunk_rows),
          .resident_bytes = absl::GetFlag(FLAGS_resident_memory).bytes,
          .call_bytes = absl::GetFlag(FLAGS_call_memory).bytes,
          .open_call_bytes = absl::GetFlag(FLAGS_open_call_memory).bytes,
          .host_bytes = absl::GetFlag(FLAGS_host_memory).bytes,
          .teacher_cache_bytes = absl::GetFlag(FLAGS_teacher_cache).bytes,
          .max_queued_calls = absl::GetFlag(FLAGS_max_queued_calls),
          .max_streams = absl::GetFlag(FLAGS_max_streams),
          .idle_timeout = absl::GetFlag(FLAGS_idle_timeout),
          .open_call_timeout = absl::GetFlag(FLAGS_open_call_timeout),
          .lease = absl::GetFlag(FLAGS_lease),
          .teacher_timeout = absl::GetFlag(FLAGS_teacher_timeout),
          .tenants_file = absl::GetFlag(FLAGS_tenants_file)};
}

RpcServer::Options RpcOptionsFromFlags() {
  return {.listen = absl::GetFlag(FLAGS_listen),
          .allow_unauthenticated = absl::GetFlag(FLAGS_allow_unauthenticated),
          .tls = {absl::GetFlag(FLAGS_tls_cert), absl::GetFlag(FLAGS_tls_key),
                  absl::GetFlag(FLAGS_tls_client_ca)},
          .health_listen = absl::GetFlag(FLAGS_health_listen)};
}

absl::StatusOr<std::unique_ptr<prometheus::Exposer>> Expose(
    const std::string& listen, const std::shared_ptr<Metrics>& metrics) {
  if (listen.empty()) return nullptr;
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(listen);
    exposer->RegisterCollectable(metrics);
    LOG(INFO) << "metrics on port " << exposer->GetListeningPorts().front();
    return exposer;
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s: the port is in use, or that is no HOST:PORT of this machine; "
        "choose another with --metrics_listen",
        listen));
  }
}

absl::Status Serve(const sigset_t& signals) {
  const Options options = OptionsFromFlags();
  kernels::FitThreadsToHost();
  auto backend = kernels::OpenBackend(options.backend);
  if (absl::IsFailedPrecondition(backend.status()) && options.backend.device.starts_with("cuda")) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s; --device=cpu runs without a GPU", backend.status().message()));
  }
  ABSL_RETURN_IF_ERROR(backend.status());
  ABSL_ASSIGN_OR_RETURN(const auto state, State::Create(options, *std::move(backend)));
  LOG(INFO) << "lossd " << LOSSD_VERSION << " on " << state->backend->description() << ", with "
            << (state->options.workspace_bytes >> 20) << " MiB of workspace";
  const auto metrics = std::make_shared<Metrics>(*state);
  ABSL_ASSIGN_OR_RETURN(const auto server,
                        RpcServer::Start(RpcOptionsFromFlags(), *state, *metrics));
  ABSL_ASSIGN_OR_RETURN(const auto exposer, Expose(absl::GetFlag(FLAGS_metrics_listen), metrics));
  std::cout << "listening on " << server->address() << '\n' << std::flush;
  return Supervise(*state, *server, absl::GetFlag(FLAGS_grace_period),
                   [&](absl::Duration patience) {
                     const timespec timeout = absl::ToTimespec(patience);
                     return sigtimedwait(&signals, nullptr, &timeout);
                   });
}

}  // namespace
}  // namespace lossd::server

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("serves fused-linear losses over gRPC");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](std::string_view file) { return file.ends_with("main.cc"); };
  usage.normalize_filename = [](std::string_view file) {
    return std::string(file.substr(file.rfind('/') + 1));
  };
  usage.version_string = [] { return "lossd-server " LOSSD_VERSION "\n"; };
  absl::SetFlagsUsageConfig(usage);
  std::vector<char*> words;
  std::vector<absl::UnrecognizedFlag> unknown;
  absl::ParseAbseilFlagsOnly(argc, argv, words, unknown);
  if (words.size() > 1 || !unknown.empty()) {
    absl::ReportUnrecognizedFlags(unknown);
    if (unknown.empty()) std::cerr << "lossd-server: \"" << words[1] << "\" is not a flag\n";
    std::cerr << "See lossd-server --help\n";
    return EXIT_FAILURE;
  }
  absl::InitializeLog();
  lossd::server::LogToStandardError();
  if (absl::GetFlag(FLAGS_log_calls)) absl::SetVLogLevel("call_report", 1);

  // Messages are allocated and freed by the megabyte. Left alone, malloc would hand each back to
  // the kernel and fault it in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);

  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // Before any thread starts, so all inherit it.
  if (absl::GetFlag(FLAGS_exit_with_stdin)) {
    std::thread([] {
      for (char byte = 0; read(STDIN_FILENO, &byte, 1) > 0;) {
      }
      kill(getpid(), SIGINT);
    }).detach();
  }

  const absl::Status status = lossd::server::Serve(signals);
  if (!status.ok()) std::cerr << "lossd-server: " << status.message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
