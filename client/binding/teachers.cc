// Teachers by name, for those who use them and for their workers.

#include "lossd/binding/teachers.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <string_view>
#include <utility>

#include "lossd/binding/host_tensor.h"
#include "lossd/binding/messages.h"
#include "lossd/binding/threads.h"
#include "lossd/client/client.h"
#include "lossd/client/heads/fingerprint.h"
#include "lossd/client/teachers/sequences.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::binding {
namespace {

using client::Client;
using client::Teacher;
using client::TeacherSession;
using client::TeacherTokens;
using namespace nb::literals;

struct IntegerCopy final : client::Storage {
  std::vector<int64_t> values;
};

void MakeTokens(TeacherTokens* self, std::vector<Teacher> teachers, const Integers& ids,
                const std::optional<Integers>& mask, const std::optional<Integers>& offsets,
                const std::optional<Integers>& scored) {
  TeacherTokens tokens = {std::move(teachers), ViewOf(ids)};
  if (mask) tokens.attention_mask = ViewOf(*mask);
  if (offsets) tokens.sequence_offsets = ViewOf(*offsets);
  if (scored) tokens.scored = ViewOf(*scored);
  Check(client::internal::Sequences::Pack(tokens).status());
  new (self) TeacherTokens(std::move(tokens));
}

Teacher GetTeacher(const Client& self, const std::string& name,
                   const std::optional<nb::bytes>& tokenizer,
                   const std::optional<nb::bytes>& version, double wait) {
  const client::TeacherOptions options = {StringOf(version), absl::Seconds(wait)};
  return Blocking([=, own = StringOf(tokenizer)] { return self.GetTeacher(name, own, options); });
}

void ReadTeacherHead(const Client& self, const Teacher& teacher, const HostTensor& weight,
                     const HostTensor* bias, const HostTensor* norm) {
  client::TeacherHead head = {weight.view()};
  if (bias != nullptr) head.bias = bias->view();
  if (norm != nullptr) head.norm = norm->view();
  Blocking([=] { return self.ReadTeacherHead(teacher, head); });
}

void PutTeacher(const Client& self, const nb::bytes& spec, const client::Head& head,
                const std::vector<std::pair<Integers, HostTensor>>& given) {
  std::vector<client::StoredSequence> sequences;
  sequences.reserve(given.size());
  for (const auto& [ids, states] : given) sequences.push_back({ViewOf(ids), states.view()});
  Blocking([self, parsed = Parse<v1::TeacherSpec>(spec), head, sequences] {
    return self.PutTeacher(parsed, head, sequences);
  });
}

void BindPut(nb::module_& module) {
  using client::TeacherPut;
  nb::class_<TeacherPut>(module, "TeacherPut")
      .def("add",
           [](const TeacherPut& self, const Integers& ids, const HostTensor& states) {
             const client::StoredSequence sequence = {ViewOf(ids), states.view()};
             Blocking([self, sequence] { return self.Add(sequence); });
           })
      .def("commit", [](const TeacherPut& self) { Blocking([self] { return self.Commit(); }); })
      .def("cancel", &TeacherPut::Cancel);
}

void BindSession(nb::module_& module) {
  using Tokens = std::vector<int32_t>;
  nb::class_<TeacherSession>(module, "TeacherSession")
      .def("receive",
           [](const TeacherSession& self) {
             return Serialize(Blocking([self] { return self.Receive(); }));
           })
      .def("pull", [](const TeacherSession& self,
                      int64_t tokens) { Blocking([=] { return self.Pull(tokens); }); })
      .def(
          "send_states",
          [](const TeacherSession& self, const Tokens& ids, const HostTensor& states,
             const Tokens& scored) {
            Blocking([=, view = states.view()] { return self.SendStates(ids, view, scored); });
          },
          "ids"_a, "states"_a, "scored"_a = Tokens())
      .def("send_failure", [](const TeacherSession& self, const Tokens& ids,
                              const std::string& reason, const Tokens& scored) {
        Blocking([=] { return self.SendFailure(ids, reason, scored); });
      });
}

}  // namespace

client::TensorView ViewOf(const Integers& array) {
  const auto copy = std::make_shared<IntegerCopy>();
  copy->values.assign(array.data(), array.data() + array.size());
  return {copy->values.data(),
          client::DType::kInt64,
          {array.shape_ptr(), array.shape_ptr() + array.ndim()},
          0,
          copy};
}

void BindTeachers(nb::module_& module) {
  BindPut(module);
  BindSession(module);
  nb::class_<Teacher>(module, "Teacher")
      .def("__init__",
           [](Teacher* self, const nb::bytes& info) {
             new (self) Teacher(Parse<v1::TeacherInfo>(info));
           })
      .def_prop_ro("info", [](const Teacher& self) { return Serialize(self.info()); });
  nb::class_<TeacherTokens>(module, "TeacherTokens")
      .def("__init__", MakeTokens, "teachers"_a, "ids"_a, "mask"_a.none(), "offsets"_a.none(),
           "scored"_a.none());
  module.def("refuse_padded_row", [](int64_t row) { Check(kernels::PaddedRowError(row)); });
  module.def("checksum", [](const nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>& data) {
    const std::string_view bytes(reinterpret_cast<const char*>(data.data()), data.size());
    const std::string sum = Unlocked([&] { return client::internal::Checksum(bytes); });
    return nb::bytes(sum.data(), sum.size());
  });
  module.def("tokenizer_fingerprint", [](const std::vector<std::pair<nb::bytes, int64_t>>& given) {
    std::vector<std::pair<std::string, int64_t>> vocab;
    vocab.reserve(given.size());
    for (const auto& [token, id] : given) vocab.emplace_back(StringOf(token), id);
    const std::string fingerprint = client::TokenizerFingerprint(std::move(vocab));
    return nb::bytes(fingerprint.data(), fingerprint.size());
  });

  nb::borrow<nb::class_<Client>>(nb::type<Client>())
      .def("teacher", GetTeacher, "name"_a, "tokenizer"_a.none(), "version"_a.none(), "wait"_a)
      .def("read_teacher_head", ReadTeacherHead, "teacher"_a, "weight"_a, "bias"_a.none(),
           "norm"_a.none())
      .def("put_teacher", PutTeacher)
      .def("begin_put_teacher",
           [](const Client& self, const nb::bytes& spec, const client::Head& head) {
             return Blocking([=, own = Parse<v1::TeacherSpec>(spec)] {
               return self.BeginPutTeacher(own, head);
             });
           })
      .def("prefetch",
           [](const Client& self, const TeacherTokens& tokens) {
             Blocking([=] { return self.Prefetch(tokens); });
           })
      .def("read_teacher_states",
           [](const Client& self, const TeacherTokens& tokens, const HostTensor& states) {
             Blocking([=, view = states.view()] { return self.ReadTeacherStates(tokens, view); });
           })
      .def("teach",
           [](const Client& self, const nb::bytes& spec) {
             return Blocking([=, own = Parse<v1::TeacherSpec>(spec)] { return self.Teach(own); });
           })
      .def("list_teachers",
           [](const Client& self) {
             return SerializeAll(Blocking([self] { return self.ListTeachers(); }));
           })
      .def(
          "drop_teacher",
          [](const Client& self, const std::string& name, const std::optional<nb::bytes>& given) {
            return Blocking(
                [=, version = StringOf(given)] { return self.DropTeacher(name, version); });
          },
          "name"_a, "version"_a.none());
}

}  // namespace lossd::binding
