#pragma once

// A fast path that a machine lacks, or that fails there, gives way to the next one with a warning.

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

namespace conclave {

// What a machine lacks, all ranks usually lack. A failure may be one rank's alone.
enum class FallbackCause : std::uint8_t { lacking, failed };

using FallbackListener = std::function<void(FallbackCause, const std::string&)>;

// Returns the listener before it. The first one prints to standard error.
FallbackListener listen_for_fallbacks(FallbackListener listener);

void warn_of_fallback(FallbackCause cause, const std::string& message);

// The first line of the exception that is being handled. Running out of memory is no fault of a
// fast path, so that exception is thrown on instead, as is any while there are NoFallbacks.
std::string reason_for_fallback();

// For the capture of a CUDA graph: once that has failed, every launch fails, healthy or not.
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
