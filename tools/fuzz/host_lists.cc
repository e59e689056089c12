// The three readers of a host list must agree.

#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/tools/fuzz/fuzzer.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  if (const auto counts = unfold_counts(text)) expect(std::ssize(*counts) <= kMaxHosts);
  const std::string first = first_host(text);
  const int count = count_hosts(text);
  expect(count > 0 && count <= kMaxHosts);
  if (count > 4096) return;  // Expanding those would take all of the fuzzer's time.
  const std::vector<std::string> hosts = expand_host_list(text);
  expect(std::ssize(hosts) == count && hosts.front() == first);
}
