#include "lossd/tests/client/cpp/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/log/check.h"

namespace lossd::client {

Child::Child(std::vector<std::string> command) {
  int input[2];
  int output[2];
  PCHECK(pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  CHECK_EQ(posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ), 0)
      << "cannot run " << command[0];
  posix_spawn_file_actions_destroy(&actions);
  close(input[0]);
  close(output[1]);
  stdin_ = input[1];
  stdout_ = output[0];
}

Child::~Child() {
  if (pid_ != 0) {
    kill(pid_, SIGKILL);
    Wait();
  }
  close(stdin_);
  close(stdout_);
}

std::string Child::ReadLine() {
  std::string line;
  for (char c = 0; read(stdout_, &c, 1) == 1 && c != '\n';) line += c;
  return line;
}

int Child::Wait() {
  int status = 0;
  PCHECK(waitpid(std::exchange(pid_, 0), &status, 0) > 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

Server::Server(std::vector<std::string> flags) : flags_(std::move(flags)) { Restart(); }

void Server::Restart() {
  const char* program = std::getenv("LOSSD_SERVER");
  std::vector<std::string> command = {program != nullptr ? program : LOSSD_DEFAULT_SERVER,
                                      "--listen=" + address_, "--metrics_listen=", "--device=cpu",
                                      "--exit_with_stdin"};
  command.insert(command.end(), flags_.begin(), flags_.end());
  const std::string line = child_.emplace(std::move(command)).ReadLine();
  constexpr std::string_view kReady = "listening on ";
  CHECK(line.starts_with(kReady)) << "lossd-server did not start: " << line;
  address_ = line.substr(kReady.size());
}

}  // namespace lossd::client
