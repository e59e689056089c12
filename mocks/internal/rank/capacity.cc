#include "lockstep/mocks/internal/rank/capacity.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
// Measured on the smallest job. A larger model needs more.
constexpr int64_t kBytesPerProcess = 128 << 10;
// Each thread has a stack and a guard page. The rest is for libraries and the heap.
constexpr int64_t kMappingsPerProcess = 2;
constexpr int64_t kOtherMappings = 4096;

int64_t number_in(const char* file) {
  int64_t value = 0;
  return std::ifstream(file) >> value ? value : kUnlimited;
}

int64_t resource_limit(int resource) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, kUnlimited));
}

int64_t stack_bytes() {
  pthread_attr_t attributes;
  size_t bytes = 0;
  ::pthread_getattr_default_np(&attributes);
  ::pthread_attr_getstacksize(&attributes, &bytes);
  ::pthread_attr_destroy(&attributes);
  return static_cast<int64_t>(bytes);
}

std::pair<int64_t, const char*> tightest_limit() {
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  const int64_t address_space = resource_limit(RLIMIT_AS) - number_in("/proc/self/statm") * page;
  return std::ranges::min(
      std::initializer_list<std::pair<int64_t, const char*>>{
          {(number_in("/proc/sys/vm/max_map_count") - kOtherMappings) / kMappingsPerProcess,
           "vm.max_map_count"},
          {number_in("/proc/sys/kernel/threads-max"), "kernel.threads-max"},
          {number_in("/proc/sys/kernel/pid_max"), "kernel.pid_max"},
          {number_in("/sys/fs/cgroup/pids.max"), "the control group's pids.max"},
          {::geteuid() == 0 ? kUnlimited : resource_limit(RLIMIT_NPROC), "ulimit -u"},
          {address_space / stack_bytes(), "ulimit -v, divided by ulimit -s"},
          {number_in("/sys/fs/cgroup/memory.max") / kBytesPerProcess,
           "the control group's memory.max"},
          {::sysconf(_SC_PHYS_PAGES) * page / kBytesPerProcess, "its memory"}},
      {}, &std::pair<int64_t, const char*>::first);
}

}  // namespace

void check_capacity(int64_t processes) {
  constexpr int64_t kAlwaysFit = 64;
  if (processes <= kAlwaysFit) return;
  static const auto limit = tightest_limit();
  if (processes <= limit.first) return;
  throw MisconfigurationError(
      fmt::format("The job has {} processes, but this machine can simulate {}, a limit set by {}.",
                  processes, limit.first, limit.second));
}

}  // namespace lockstep::test::internal
