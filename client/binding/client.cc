// lossd::client::Client, its heads and its accumulators.

#include "lossd/client/client.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <map>

#include "lossd/binding/host_tensor.h"
#include "lossd/binding/messages.h"
#include "lossd/binding/threads.h"
#include "lossd/client/transport/credentials.h"

namespace lossd::binding {
namespace {

using client::Accumulator;
using client::Client;
using client::Credentials;
using Version = std::optional<nb::bytes>;
using namespace nb::literals;

// As in a PutHeadHeader, and with the bias in float32.
struct HeadParts {
  static client::TensorView Floats(const std::string& bytes) {
    return {bytes.data(), client::DType::kFloat32, {std::ssize(bytes) / 4}};
  }

  client::HeadOptions Options() const {
    const v1::HeadSpec& spec = header.spec();
    client::HeadOptions options = {.logit_scale = spec.logit_scale(), .keep = header.keep()};
    if (spec.has_bias()) options.bias = Floats(bias);
    if (spec.has_softcap()) options.softcap = spec.softcap();
    if (!spec.has_norm()) return options;
    client::Norm& norm = options.norm.emplace(spec.norm().kind(), Floats(header.norm_weight()));
    if (!header.norm_bias().empty()) norm.bias = Floats(header.norm_bias());
    if (spec.norm().has_eps()) norm.eps = spec.norm().eps();
    if (spec.norm().has_alpha()) norm.alpha = spec.norm().alpha();
    return options;
  }

  v1::PutHeadHeader header;
  std::string bias;
};

client::Head PutHead(const Client& self, const nb::bytes& header, const HostTensor& weight,
                     const nb::bytes& bias, std::optional<std::pair<uint64_t, uint64_t>> digest,
                     const nb::object& progress, const std::optional<client::Head>& base) {
  const auto sent = std::make_shared<std::atomic<int64_t>>();
  const HeadParts parts = {Parse<v1::PutHeadHeader>(header), StringOf(bias)};
  const auto put = [self, parts, view = weight.view(), digest, sent, base] {
    client::HeadOptions options = parts.Options();
    if (digest) options.digest = {digest->first, digest->second};
    options.base = base;
    options.progress = [&](int64_t bytes) { *sent += bytes; };
    return self.PutHead(parts.header.spec().ref().name(), view, options);
  };
  return Blocking(put, [&] {
    if (*sent > 0 && !progress.is_none()) progress(sent->exchange(0));
  });
}

void BindOptions(nb::module_& module) {
  nb::class_<Credentials>(module, "Credentials")
      .def(
          "__init__",
          [](Credentials* self, std::map<std::string, std::string> text, std::optional<bool> tls,
             std::optional<bool> encrypted_link) {
            new (self) Credentials(Value(client::internal::CompleteCredentials(
                {text["token"], text["token_file"], text["ca_file"], text["cert_file"],
                 text["key_file"], text["server_name"], tls, encrypted_link})));
          },
          "text"_a, "tls"_a.none(), "encrypted_link"_a.none())
      .def_ro("token", &Credentials::token)
      .def_ro("token_file", &Credentials::token_file)
      .def_ro("ca_file", &Credentials::ca_file)
      .def_ro("cert_file", &Credentials::cert_file)
      .def_ro("key_file", &Credentials::key_file)
      .def_ro("server_name", &Credentials::server_name)
      .def_ro("tls", &Credentials::tls)
      .def_ro("encrypted_link", &Credentials::encrypted_link);
  module.attr("DEFAULT_ADDRESS") = client::kDefaultAddress;
  module.def("replicas", [](const std::string& address) {
    return Blocking([address] { return client::Replicas(address); });
  });
}

template <absl::Status (Accumulator::*kMethod)(const client::ReadOptions&) const>
void ReadWith(const Accumulator& self, const HostTensor* weight, const HostTensor* bias,
              std::optional<int64_t> expected) {
  client::ReadOptions options = {.expected = expected};
  if (weight != nullptr) options.grad_weight = weight->view();
  if (bias != nullptr) options.grad_bias = bias->view();
  Blocking([self, options] { return (self.*kMethod)(options); });
}

void BindAccumulator(nb::module_& module) {
  nb::class_<Accumulator> bound(module, "Accumulator");
  for (const auto& [name, read] : {std::pair("read", ReadWith<&Accumulator::Read>),
                                   std::pair("peek", ReadWith<&Accumulator::Peek>),
                                   std::pair("replay", ReadWith<&Accumulator::Replay>)}) {
    bound.def(name, read, "weight"_a.none(), "bias"_a.none(), "expected"_a.none());
  }
  bound.def_prop_ro("contributions", &Accumulator::contributions)
      .def("discard", [](const Accumulator& self) { Blocking([self] { return self.Discard(); }); })
      .def("next_step",
           [](const Accumulator& self) { Blocking([self] { return self.NextStep(); }); });
}

}  // namespace

void BindClient(nb::module_& module) {
  BindOptions(module);
  BindAccumulator(module);
  nb::class_<client::Head>(module, "Head")
      .def_prop_ro("spec", [](const client::Head& self) { return Serialize(self.spec()); })
      .def("release",
           [](const client::Head& self) { Blocking([self] { return self.Release(); }); });

  const auto create = [](Client* self, const std::string& address, int connections, double timeout,
                         double connect_timeout, const Credentials& credentials,
                         std::optional<int64_t> rank, int64_t replay_bytes) {
    new (self) Client(Value(Client::Create({address, connections, absl::Seconds(timeout),
                                            absl::Seconds(connect_timeout), /*use_proxy=*/false,
                                            credentials, rank, replay_bytes})));
  };
  nb::class_<Client>(module, "Client")
      .def("__init__", create, "address"_a, "connections"_a, "timeout"_a, "connect_timeout"_a,
           "credentials"_a, "rank"_a.none(), "replay_bytes"_a)
      .def("close", &Client::Close)
      .def("server", [](const Client& self) { return Blocking([self] { return self.Server(); }); })
      .def("server_info",
           [](const Client& self) {
             return Serialize(Blocking([self] { return self.ServerInfo(); }));
           })
      .def("accumulator",
           [](const Client& self, const std::string& name) { return self.NewAccumulator(name); })
      .def("put_head", PutHead, "header"_a, "weight"_a, "bias"_a, "digest"_a.none(),
           "progress"_a.none(), "base"_a.none())
      .def(
          "get_head",
          [](const Client& self, const std::string& name, const Version& given) {
            return Blocking([=, version = StringOf(given)] { return self.GetHead(name, version); });
          },
          "name"_a, "version"_a.none())
      .def(
          "drop_head",
          [](const Client& self, const std::string& name, const Version& given) {
            return Blocking(
                [=, version = StringOf(given)] { return self.DropHead(name, version); });
          },
          "name"_a, "version"_a.none())
      .def("list_heads", [](const Client& self) {
        return SerializeAll(Blocking([self] { return self.ListHeads(); }));
      });
}

}  // namespace lossd::binding
