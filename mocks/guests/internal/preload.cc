// LD_PRELOAD puts this into every process of a simulated command. It gives virtual GPUs to a
// program that links LibTorch, and costs any other nothing. So it must itself need nothing but the
// C library.

#include <dlfcn.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

[[gnu::constructor]] void load_guest_library() {
  const char* path = std::getenv("LOCKSTEP_LIBRARY");
  if (path == nullptr || ::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  // The command has virtual GPUs of its own, and a test under it may start it again.
  if (std::strcmp(program_invocation_short_name, "lockstep") == 0) return;
  void* library = ::dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) {
    std::fprintf(
        stderr,
        "lockstep: this program's LibTorch is not the one that Lockstep was built for: %s\n",
        ::dlerror());
    std::_Exit(EXIT_FAILURE);
  }
  reinterpret_cast<void (*)()>(::dlsym(library, "lockstep_start_compiled"))();
}

}  // namespace
