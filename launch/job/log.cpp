#include "launch/job/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <thread>

namespace conclave::log {

namespace {

std::atomic<std::chrono::steady_clock::time_point>& held_until() {
  static std::atomic<std::chrono::steady_clock::time_point> time;
  return time;
}

// A private logger, because spdlog's default logger belongs to the program that links the library.
spdlog::logger& logger() {
  static spdlog::logger own("conclave", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  std::this_thread::sleep_until(held_until().load());
  return own;
}

}  // namespace

void start(bool is_leader) {
  logger().set_pattern("%H:%M:%S %^%v%$");
  logger().set_level(is_leader ? spdlog::level::info : spdlog::level::err);
}

void hold_back(std::chrono::milliseconds time) {
  held_until() = std::chrono::steady_clock::now() + time;
}

void info(const std::string& message) { logger().info(message); }
void warn(const std::string& message) { logger().warn("warning: " + message); }
void warn_from_any_rank(const std::string& message) { logger().error("warning: " + message); }
void error(const std::string& message) { logger().error("error: " + message); }

}  // namespace conclave::log
