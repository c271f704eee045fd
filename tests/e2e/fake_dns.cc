// For LD_PRELOAD. A name's records are the lines of the file $FAKE_DNS/NAME, and only numeric
// addresses resolve otherwise.

#include <dlfcn.h>
#include <netdb.h>

#include <cstdlib>
#include <fstream>
#include <string>

extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* hints,
                           addrinfo** records) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  addrinfo numeric = hints == nullptr ? addrinfo{} : *hints;
  numeric.ai_flags |= AI_NUMERICHOST;
  std::ifstream file(std::string(std::getenv("FAKE_DNS")) + "/" + (name == nullptr ? "-" : name));
  if (!file) return real(name, service, &numeric, records);
  for (std::string ip; file >> ip;) {
    if (const int error = real(ip.c_str(), service, &numeric, records)) return error;
    while (*records != nullptr) records = &(*records)->ai_next;
  }
  return 0;
}
