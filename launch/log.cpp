#include "launch/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace conclave::log {

void start(bool is_leader) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("conclave"));
  spdlog::set_pattern("%H:%M:%S %^%v%$");
  spdlog::set_level(is_leader ? spdlog::level::info : spdlog::level::err);
}

void info(const std::string& message) { spdlog::info(message); }
void warn(const std::string& message) { spdlog::warn("warning: " + message); }
void error(const std::string& message) { spdlog::error("error: " + message); }

}  // namespace conclave::log
