#pragma once

namespace conclave {

// Makes SIGINT, SIGTERM and SIGHUP remove temporary files (TempPaths, AtomicOutput) before they end
// the process. Also ignores SIGXFSZ, so that exceeding `ulimit -f` is a write error. Only the
// executable may call this, not the library.
void handle_fatal_signals();

}  // namespace conclave
