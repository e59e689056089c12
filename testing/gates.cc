#include "lockstep/testing/gates.h"

#include <cstdlib>

#include <fmt/format.h>

#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/mocks/process/processes.h"

namespace lockstep::test {
namespace {

class GpuTwin : public ::testing::Test {
 public:
  GpuTwin(int gpus, void (*body)()) : gpus_(gpus), body_(body) {}

  void TestBody() override {
    LOCKSTEP_SKIP_UNLESS({.min_gpus = gpus_, .backend = "nccl"});
    const ScopedMode mode(RunMode::kGpu);
    body_();
  }

 private:
  int gpus_;
  void (*body_)();
};

}  // namespace

bool is_standalone() { return std::getenv("LOCKSTEP_STANDALONE") != nullptr; }

std::optional<std::string> reason_to_skip(const Needs& needs) {
  if (!needs.backend.empty()) lockstep::internal::check_backend(needs.backend);
  if (auto reason = why_no_real_gpus(needs.min_gpus)) return reason;
  if (needs.backend == "nccl") {
    if (!lockstep::internal::has_nccl()) return "It needs NCCL, and so a build with --config=cuda.";
    if (auto reason = why_no_real_gpus(1)) return reason;
  }
  if (default_mode() == RunMode::kGpu && internal::shares_one_gpu(needs.separate_gpus)) {
    return fmt::format("It needs {} separate GPUs, and here they would be one.",
                       needs.separate_gpus);
  }
  if (needs.standalone && !is_standalone()) {
    return "It needs a process of its own. Run it with tools/standalone.py.";
  }
  return std::nullopt;
}

bool internal::register_gpu_twin(const std::string& suite, const char* name, int gpus,
                                 void (*body)(), std::source_location place) {
  if (!is_standalone()) return false;
  ::testing::RegisterTest(("Gpu/" + suite).c_str(), name, nullptr, nullptr, place.file_name(),
                          static_cast<int>(place.line()), [=] { return new GpuTwin(gpus, body); });
  return true;
}

}  // namespace lockstep::test
