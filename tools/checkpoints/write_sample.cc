// write_sample FOLDER
//
// Runs the sample job to step 5, and leaves single.ckpt, sharded.ckpt and the logs of two loggers.

#include <iostream>

#include "lockstep/framework/checkpoint/samples/job.h"
#include "lockstep/testing/run.h"

int main(int count, char** arguments) try {
  using namespace lockstep;
  if (count != 2) throw Error("Usage: write_sample FOLDER");
  const auto write = [&](const std::function<void()>& job) {
    const test::Report report = test::run({.working_directory = arguments[1]}, job);
    if (report.outcome != test::Outcome::kCompleted) throw Error(report.message);
  };
  write([] {
    samples::fit(5, {}, "single.ckpt", {.name = "ddp"}, {},
                 {std::make_shared<CsvLogger>(), std::make_shared<TensorBoardLogger>()});
  });
  write([] {
    // With a bucket for each tensor, the ranks' parts meet in the middle of a row.
    samples::fit(5, {}, "sharded.ckpt", {.name = "zero", .bucket_cap_mb = 1e-6},
                 {.format = CheckpointFormat::kSharded});
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
