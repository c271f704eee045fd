#ifndef LOSSD_SERVER_BASE_LOG_H_
#define LOSSD_SERVER_BASE_LOG_H_

#include <string>
#include <string_view>

namespace lossd::server {

// With escapes for whatever could end a line, steer a terminal or reorder the text around it, and
// for bytes that are not UTF-8.
std::string OneLine(std::string_view text);

// From now on the process logs to standard error, each entry as OneLine, whoever wrote it and
// whatever text of a client's it holds. Call it once, after absl::InitializeLog.
void LogToStandardError();

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_LOG_H_
