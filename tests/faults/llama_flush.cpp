// Preloaded into llama.cpp's programs. They print through a logging thread and exit without waiting
// for it, so on a busy machine the end of their text is lost.

#include <dlfcn.h>

// Weak, since the shell that starts such a program loads this too.
struct common_log;
[[gnu::weak]] common_log* common_log_main();
[[gnu::weak]] void common_log_flush(common_log* log);

// A program calls this after its last line.
extern "C" [[gnu::visibility("default")]] void llama_backend_free() {
  common_log_flush(common_log_main());
  reinterpret_cast<void (*)()>(dlsym(RTLD_NEXT, "llama_backend_free"))();
}
