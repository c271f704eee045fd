// What becomes of an option that the protocol has and the engine has not. Other messages stand in
// for one with such a field. tests/e2e/test_every_option.py has the options that exist.

#include "lossd/server/rpc/messages/decode.h"

#include <gtest/gtest.h>

namespace lossd::server {
namespace {

TEST(DecodeOptionsTest, AnOptionThatTheEngineLacksIsRefused) {
  v1::Kl options;
  options.set_reverse(true);
  EXPECT_TRUE(kernels::MakeObjective("kl", DecodeOptions(options).value()).ok());
  EXPECT_EQ(kernels::MakeObjective("tvd", DecodeOptions(options).value()).status(),
            absl::InvalidArgumentError("tvd has no option reverse of that type"));
}

TEST(DecodeOptionsTest, AFieldOfAnotherTypeIsRefused) {
  const auto expect_refused = [](const google::protobuf::Message& message, std::string_view field) {
    EXPECT_EQ(DecodeOptions(message).status(),
              absl::UnimplementedError(absl::StrFormat(
                  "lossd.v1.%s has a type that this server cannot pass to its engine", field)));
  };
  v1::ComputeHeader with_int32;
  with_int32.set_lanes(1);
  expect_refused(with_int32, "ComputeHeader.lanes");
  v1::NormSpec with_enum;
  with_enum.set_kind(v1::NORM_KIND_RMS);
  expect_refused(with_enum, "NormSpec.kind");
  v1::TensorSpec with_list;
  with_list.add_shape(1);
  expect_refused(with_list, "TensorSpec.shape");
  v1::HeadSpec with_message;
  with_message.mutable_ref();
  expect_refused(with_message, "HeadSpec.ref");
}

}  // namespace
}  // namespace lossd::server
