#include "launch/job/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace conclave::log {

namespace {

// A private logger, because spdlog's default logger belongs to the program that links the library.
spdlog::logger& logger() {
  static spdlog::logger own("conclave", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  return own;
}

}  // namespace

void start(bool is_leader) {
  logger().set_pattern("%H:%M:%S %^%v%$");
  logger().set_level(is_leader ? spdlog::level::info : spdlog::level::err);
}

void info(const std::string& message) { logger().info(message); }
void warn(const std::string& message) { logger().warn("warning: " + message); }
void warn_from_any_rank(const std::string& message) { logger().error("warning: " + message); }
void error(const std::string& message) { logger().error("error: " + message); }

}  // namespace conclave::log
