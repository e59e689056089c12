#include "lockstep/framework/host/internal/flight_recorder.h"

#include <cstdlib>

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch/version.h>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/nccl.h"

namespace lockstep::internal {
namespace {

std::string pytorchs_dump_prefix() {
  std::string cache = current_variable("HOME").value_or("/tmp") + "/.cache";
#if TORCH_VERSION_MINOR > 10
  cache = current_variable("XDG_CACHE_HOME").value_or(cache);
#endif
  return c10d::getCvarString({"TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"},
                             (cache + "/torch/comm_lib_trace_rank_").c_str());
}

std::string gloo_ring() {
  return c10d::dump_fr_trace(/*includeCollectives=*/true, /*includeStackTraces=*/true,
                             /*onlyActive=*/false);
}

}  // namespace

FlightRecorder::FlightRecorder(int rank) : rank_(rank), prefix_(pytorchs_dump_prefix()) {
  if (!current_variable("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    ::setenv("TORCH_FR_BUFFER_SIZE", "2000", /*overwrite=*/0);
  dumps_ = c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 0) > 0 &&
           c10d::getCvarBool({"TORCH_NCCL_DUMP_ON_TIMEOUT"}, true);
}

void FlightRecorder::dump(int64_t calls_started) {
  const std::scoped_lock lock(mutex_);
  if (!dumps_ || std::exchange(dumped_at_, calls_started) == calls_started) return;
  // Gloo's first, since NCCL's asks a GPU that may be broken.
  if (has_gloo_) write("gloo_", gloo_ring);
  if (has_nccl_) write("", nccl_ring);
}

void FlightRecorder::write(const std::string& infix, std::string (*ring)()) const try {
  DiskFileSystem disk;
  write_atomically(disk, prefix_ + infix + std::to_string(rank_), ring());
} catch (const std::exception& error) {
  fmt::print(stderr,
             "lockstep: warning: rank {} leaves no dump. {} TORCH_FR_DUMP_TEMP_FILE says where "
             "dumps go.\n",
             rank_, error.what());
}

std::string FlightRecorder::advice() const {
  if (!dumps_) return {};
  return fmt::format(
      "lockstep: each rank dumps its last collectives to {}* on its node. Gather the files, and "
      "run `lockstep explain` on them.\n",
      prefix_);
}

}  // namespace lockstep::internal
