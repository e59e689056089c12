// A DDP step on two real processes over Gloo. Usage: gloo_benchmark small|large

#include <iostream>

#include "lockstep/tools/benchmarks/jobs.h"

int main(int count, char** arguments) {
  using namespace lockstep::benchmarks;
  const bool large = count > 1 && std::string_view(arguments[1]) == "large";
  const Widths widths = large ? Widths(kFourMillion) : Widths(kSmall);
  const int64_t steps = large ? 60 : 2000;
  Regression model(widths);
  const lockstep::DataLoader loader(samples(widths, 4 * (steps + kWarmUpSteps)), {.batch_size = 2});
  if (const auto seconds = timed_fit({.devices = 2, .strategy = "ddp"}, model, loader, steps)) {
    std::cout << R"({"us_per_step": )" << *seconds * 1e6 << "}\n";
  }
}
