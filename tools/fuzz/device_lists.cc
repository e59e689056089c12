// CUDA_VISIBLE_DEVICES, `devices` and `gpus` may select only GPUs that exist, each of them once.

#include <set>

#include "lockstep/framework/devices/internal/selection.h"
#include "lockstep/job_files/visible_devices.h"
#include "lockstep/tools/fuzz/fuzzer.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  const auto expect_some_of_four = [](const std::vector<int>& gpus) {
    expect(std::set(gpus.begin(), gpus.end()).size() == gpus.size());
    for (const int gpu : gpus) expect(gpu >= 0 && gpu < 4);
  };
  expect_some_of_four(test::visible_gpus(text, std::vector{0, 1, 2, 3}));
  const auto selection = text.starts_with('g') ? internal::parse_devices({}, text.substr(1))
                                               : internal::parse_devices(text, {});
  expect_some_of_four(internal::select_gpus(selection, 4));
}
