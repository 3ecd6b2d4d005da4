#pragma once

// When a fast path is unavailable or fails, the code warns and falls back to a slower one.

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

namespace conclave {

// `unavailable`: the machine does not have the fast path, which is usually true on all ranks.
// `failed`: the fast path failed, perhaps on this rank only.
enum class FallbackCause : std::uint8_t { unavailable, failed };

using FallbackListener = std::function<void(FallbackCause, const std::string&)>;

// Installs a listener and returns the previous one. The default listener prints to standard error.
FallbackListener listen_for_fallbacks(FallbackListener listener);

void warn_of_fallback(FallbackCause cause, const std::string& message);

// Call this in a catch block. Returns the first line of the current exception, or rethrows it if
// falling back is wrong: on running out of memory, or while a NoFallbacks exists.
std::string reason_for_fallback();

// Disables fallbacks while it exists. It is used during CUDA graph capture, where one failure makes
// every later launch fail, and working fast paths would be disabled by mistake.
class NoFallbacks {
 public:
  NoFallbacks();
  ~NoFallbacks();
  NoFallbacks(const NoFallbacks&) = delete;
  NoFallbacks& operator=(const NoFallbacks&) = delete;
};

// The exception's first line, without LibTorch's backtrace.
std::string first_line(const std::exception& error);

}  // namespace conclave
