#pragma once

namespace conclave {

// From here on SIGINT, SIGTERM and SIGHUP remove the drafts before they end the process, and
// passing `ulimit -f` is an error of the write, not a signal. For the program, not the library.
void handle_fatal_signals();

}  // namespace conclave
