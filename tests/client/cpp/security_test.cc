// Tokens, TLS and the choice of a replica.

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "lossd/tests/client/cpp/fixture.h"

namespace lossd::client {
namespace {

using absl::StatusCode;

class SecurityTest : public testing::Test {
 protected:
  SecurityTest() { PCHECK(mkdtemp(folder_.data()) != nullptr); }
  ~SecurityTest() override {
    std::filesystem::remove_all(folder_);
    for (const char* name : {"LOSSD_TOKEN", "LOSSD_CA_FILE", "RANK"}) unsetenv(name);
  }

  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  std::string Write(const std::string& name, std::string_view contents) const {
    std::ofstream(Path(name), std::ios::binary) << contents;
    return Path(name);
  }

  // A self-signed NAME.crt for `host`, which is also its own CA, and NAME.key.
  std::string Certify(const std::string& name, const std::string& host) const {
    Child openssl({"openssl", "req", "-quiet", "-x509", "-newkey", "ec", "-pkeyopt",
                   "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=" + name, "-addext",
                   "subjectAltName=" + host, "-keyout", Path(name + ".key"), "-out",
                   Path(name + ".crt")});
    CHECK_EQ(openssl.Wait(), 0);
    return Path(name + ".crt");
  }

  std::vector<std::string> TlsFlags(const std::string& host) const {
    return {"--tls_cert=" + Certify("server", host), "--tls_key=" + Path("server.key")};
  }

  static void ExpectWorks(const Client& client) {
    const Case c(client, kLarge);  // Its lanes need the credentials too.
    c.ExpectAll(client.Compute(c.request), CrossEntropyOf(c));
  }

  static void ExpectRefused(const Server& server, const Credentials& credentials,
                            const char* words) {
    const Options options = {.connect_timeout = absl::Milliseconds(500),
                             .credentials = credentials};
    EXPECT_THAT(Connect(server.address(), options).ListHeads(),
                FailsWith(StatusCode::kUnavailable, words));
  }

  std::string folder_ = testing::TempDir() + "lossd-XXXXXX";
};

TEST_F(SecurityTest, ATokenNamesATenantAndItsFileMayChange) {
  const Server server({"--tenants_file=" + Write("tenants.yaml",
                                                 "tenants:\n"
                                                 "  alice: {tokens: [alice-0123456789ab]}\n"
                                                 "  bob: {tokens: [bob-0123456789abcd]}\n")});
  for (const char* token : {"", "nobody-0123456789ab"}) {
    EXPECT_THAT(Connect(server.address(), {.credentials = {.token = token}}).ListHeads(),
                FailsWith(StatusCode::kUnauthenticated, "$LOSSD_TOKEN"));
  }
  const std::string file = Write("token",
                                 "\xEF\xBB\xBF"
                                 "alice-0123456789ab\r\n");
  const Client client = Connect(server.address(), {.credentials = {.token_file = file}});
  ExpectWorks(client);
  Write("token", "");
  EXPECT_EQ(client.ListHeads().value().size(), 1);
  Write("token", "bob-0123456789abcd\n");
  EXPECT_EQ(client.ListHeads().value().size(), 0);
  setenv("LOSSD_TOKEN", "alice-0123456789ab", 1);
  EXPECT_EQ(Connect(server.address()).ListHeads().value().size(), 1);
}

TEST_F(SecurityTest, TlsChecksTheServersAuthorityAndName) {
  const Server server(TlsFlags("DNS:lossd.test"));
  const std::string ca = Path("server.crt");
  ExpectRefused(server, {}, "if it speaks TLS, set ca_file");
  ExpectRefused(server, {.ca_file = ca}, "check server_name");
  ExpectRefused(server,
                {.ca_file = Certify("other", "DNS:lossd.test"), .server_name = "lossd.test"},
                "check ca_file");
  ExpectRefused(Server(), {.ca_file = ca}, "speak");
  setenv("LOSSD_CA_FILE", ca.c_str(), 1);
  ExpectWorks(Connect(server.address(), {.credentials = {.server_name = "lossd.test"}}));
}

TEST_F(SecurityTest, MutualTlsWantsItsOwnCertificateWhichMayBeReplaced) {
  std::vector<std::string> flags = TlsFlags("IP:127.0.0.1");
  flags.push_back("--tls_client_ca=" + Certify("client", "DNS:client"));
  Server server(flags);
  const Credentials ours = {.ca_file = Path("server.crt"),
                            .cert_file = Path("client.crt"),
                            .key_file = Path("client.key")};
  Credentials theirs = ours;
  theirs.cert_file = Certify("other", "DNS:client");
  ExpectRefused(server, theirs, "the key is not the certificate's");
  theirs.key_file = Path("other.key");
  ExpectRefused(server, theirs, "cert_file");
  ExpectRefused(server, {.ca_file = ours.ca_file}, "cert_file");

  const Client client = Connect(server.address(), {.credentials = ours});
  ExpectWorks(client);
  Certify("client", "DNS:client");
  server.Restart();
  EXPECT_THAT(client.ListHeads(), Succeeds());
}

TEST_F(SecurityTest, CredentialsThatCannotWorkAreNamed) {
  const auto expect_invalid = [](const Credentials& credentials, const char* words) {
    const auto client = Client::Create({.address = "127.0.0.1:0", .credentials = credentials});
    EXPECT_THAT(client.ok() ? client->Server().status() : client.status(),
                FailsWith(StatusCode::kInvalidArgument, words));
  };
  expect_invalid({.token = "a", .token_file = "b"}, "give one of them");
  expect_invalid({.token = "two\nlines"}, "one line");
  expect_invalid({.token_file = Path("none")}, "cannot read the token_file");
  expect_invalid({.ca_file = Write("ca.der", "\x30\x82")}, "holds no certificate");
  expect_invalid({.cert_file = "a"}, "together");
  expect_invalid({.ca_file = "a", .tls = false}, "TLS is off");
}

// Server() picks a replica and connects to nothing, and none of these names is looked up.
TEST_F(SecurityTest, ATokenGoesInTheClearOnlyWithinThisMachine) {
  const auto pick = [](const char* address, Options options) {
    options.address = address;
    return Client::Create(std::move(options)).value().Server();
  };
  const Credentials plain = {.token = "secret"};
  const auto refused = FailsWith(StatusCode::kInvalidArgument, "in the clear");
  for (const char* address :
       {"127.0.0.1:1", "127.9.9.9:1", "0.0.0.0:1", "[::1]:1", "LocalHost:1", "[::ffff:127.0.0.1]:1",
        "unix:/a", "unix-abstract:a", "dns:///localhost:1", "ipv4:127.0.0.1:1,127.0.0.2:1"}) {
    EXPECT_THAT(pick(address, {.credentials = plain}), Succeeds()) << address;
  }
  for (const char* address :
       {"192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1", "127.0.0.1:1,192.0.2.1:1",
        "ipv4:127.0.0.1:1,192.0.2.1:1", "dns:///localhost.invalid:1", "dns:///127.0.0.1.invalid:1",
        "dns://192.0.2.1/localhost:1"}) {
    EXPECT_THAT(pick(address, {.credentials = plain}), refused) << address;
    EXPECT_THAT(pick(address, {}), Succeeds()) << address;
    EXPECT_THAT(pick(address, {.credentials = {.token = "secret", .encrypted_link = true}}),
                Succeeds())
        << address;
  }
  EXPECT_THAT(pick("localhost:1", {.use_proxy = true, .credentials = plain}), refused);
}

TEST_F(SecurityTest, RanksSpreadOverReplicasInSortedOrder) {
  const Server a, b;
  const std::string both = b.address() + ", " + a.address();
  const std::vector<std::string> sorted = Replicas(both).value();
  EXPECT_THAT(sorted, testing::ElementsAre(std::min(a.address(), b.address()),
                                           std::max(a.address(), b.address())));
  EXPECT_EQ(Connect(both, {.rank = 2}).Server().value(), sorted[0]);
  setenv("RANK", "3", 1);
  ExpectWorks(Connect(both));
  EXPECT_EQ(Connect(sorted[0]).ListHeads().value().size(), 0);
  EXPECT_EQ(Connect(sorted[1]).ListHeads().value().size(), 1);
  for (const char* one : {"localhost:1", "unix:/a", "dns:///a:1", "ipv4:127.0.0.1:1,127.0.0.2:1"}) {
    EXPECT_THAT(Replicas(one).value(), testing::ElementsAre(one));
  }
}

}  // namespace
}  // namespace lossd::client
