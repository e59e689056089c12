// write_sample CHECKPOINT [WEIGHTS]
//
// Saves the sample job at step 5. Then loads WEIGHTS, or else that checkpoint, into a new module,
// and prints its tensors as JSON.

#include <iostream>

#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/samples/job.h"
#include "lockstep/testing/run.h"

int main(int count, char** arguments) try {
  using namespace lockstep;
  if (count < 2) throw Error("Usage: write_sample CHECKPOINT [WEIGHTS]");
  const auto path = std::filesystem::absolute(arguments[1]);
  const test::Report report = test::run({}, [&] { samples::fit(5, {}, path); });
  if (report.outcome != test::Outcome::kCompleted) throw Error(report.message);

  samples::Model model;
  load_from_checkpoint(model, arguments[count - 1]);
  const State tensors = state_dict(model);
  std::vector<std::string> entries;
  for (const std::string& name : tensors.keys()) {
    const at::Tensor values = tensors.get<at::Tensor>(name).to(at::kDouble).contiguous();
    entries.push_back(
        fmt::format(R"("{}": {})", name, std::span(values.data_ptr<double>(), values.numel())));
  }
  std::cout << fmt::format("{{{}}}\n", fmt::join(entries, ", "));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
