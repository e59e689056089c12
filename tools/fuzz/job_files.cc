// A script or a manifest, and after a zero byte sbatch's options. A job that is accepted must run
// on its own cluster.

#include "lockstep/job_files/job_file.h"
#include "lockstep/tools/fuzz/fuzzer.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  const size_t end = std::min(text.find('\0'), text.size());
  const test::JobFile job =
      test::parse_job_file(text.substr(0, end), "job",
                           {.sbatch_options = text.substr(std::min(end + 1, text.size())),
                            .variables = {{"GIVEN", "2"}},
                            .arguments = text.starts_with("#") ? std::vector<std::string>{"-n", "2"}
                                                               : std::vector<std::string>{}});
  expect(!job.launch.processes.empty());
  for (const test::ProcessSpec& process : job.launch.processes) {
    expect(process.node >= 0 && process.node < std::ssize(job.cluster.nodes));
  }
}
