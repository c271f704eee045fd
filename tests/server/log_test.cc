#include "lossd/server/base/log.h"

#include "gtest/gtest.h"

namespace lossd::server {
namespace {

TEST(OneLineTest, KeepsPrintableText) { EXPECT_EQ(OneLine("a \"é\" 名 😀"), "a \"é\" 名 😀"); }

TEST(OneLineTest, EscapesBreaksAndControls) {
  EXPECT_EQ(OneLine("\n\x1b\x7f\xc2\x85\u2028\u2029"), R"(\x0a\x1b\x7f\u0085\u2028\u2029)");
}

TEST(OneLineTest, EscapesEachByteThatIsNotUtf8) {
  EXPECT_EQ(OneLine("\x85"), R"(\x85)");
  EXPECT_EQ(OneLine("\xe2\x80"), R"(\xe2\x80)");
  EXPECT_EQ(OneLine("\xe2\n\n"), R"(\xe2\x0a\x0a)");
  EXPECT_EQ(OneLine("\xc0\x8a"), R"(\xc0\x8a)");  // An overlong line feed.
  EXPECT_EQ(OneLine("\xed\xa0\x80\xff"), R"(\xed\xa0\x80\xff)");
}

}  // namespace
}  // namespace lossd::server
