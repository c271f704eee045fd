// Programs run as children of the test. A failure to start one ends the test program.

#ifndef LOSSD_TESTS_CLIENT_CPP_CHILD_H_
#define LOSSD_TESTS_CLIENT_CPP_CHILD_H_

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace lossd::client {

class Child {
 public:
  explicit Child(std::vector<std::string> command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();  // Kills it, if it has not been waited for.

  // The next line of its stdout, without the newline; empty at the end.
  std::string ReadLine();

  // Its exit code, or -1 after a signal.
  int Wait();

 private:
  pid_t pid_ = 0;
  int stdin_ = -1;
  int stdout_ = -1;
};

// The real lossd-server, from $LOSSD_SERVER or else this build, on the CPU and a free loopback
// port.
class Server {
 public:
  explicit Server(std::vector<std::string> flags = {});

  const std::string& address() const { return address_; }

  void Kill() { child_.reset(); }

  // Kills it, and starts an empty one at the same address.
  void Restart();

 private:
  const std::vector<std::string> flags_;
  std::string address_ = "127.0.0.1:0";
  std::optional<Child> child_;
};

}  // namespace lossd::client

#endif  // LOSSD_TESTS_CLIENT_CPP_CHILD_H_
