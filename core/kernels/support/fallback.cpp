#include "core/kernels/support/fallback.h"

#include <c10/util/Exception.h>

#include <atomic>
#include <iostream>
#include <utility>

namespace conclave {
namespace {

std::atomic<int> bans = 0;

FallbackListener& current_listener() {
  static FallbackListener listener = [](FallbackCause /*cause*/, const std::string& message) {
    std::cerr << "warning: " << message << "\n";
  };
  return listener;
}

}  // namespace

FallbackListener listen_for_fallbacks(FallbackListener listener) {
  return std::exchange(current_listener(), std::move(listener));
}

void warn_of_fallback(FallbackCause cause, const std::string& message) {
  current_listener()(cause, message);
}

NoFallbacks::NoFallbacks() { ++bans; }
NoFallbacks::~NoFallbacks() { --bans; }

std::string reason_for_fallback() {
  if (bans > 0) throw;
  try {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    return first_line(error);
  }
}

std::string first_line(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch ? from_torch->what_without_backtrace() : error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace conclave
