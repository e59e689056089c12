#include "lockstep/job_files/internal/pbs.h"

#include <algorithm>
#include <numeric>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {
namespace {

/// Each NAME=VALUE of a list, as an option.
void add_resources(std::string_view list, char separator, int line, Options& resources) {
  for (const auto item : lockstep::internal::split(list, separator)) {
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos) continue;
    resources.add(
        {std::string(item.substr(0, equals)), {std::string(item.substr(equals + 1))}, line});
  }
}

int gpus_in(const Options& resources) {
  const Option* gpus = resources.find(resources.find("ngpus") != nullptr ? "ngpus" : "gpus");
  return gpus != nullptr ? gpus->number(0) : 0;
}

/// From select=2:ngpus=4:mpiprocs=4+1:ncpus=8, or nodes=2:ppn=4:gpus=4.
std::vector<Share> read_chunks(const Option& request, int gpus_otherwise) {
  std::vector<Share> shares;
  for (const auto chunk : lockstep::internal::split(request.text(), '+')) {
    Options resources;
    add_resources(chunk, ':', request.line, resources);
    const std::string_view first = chunk.substr(0, chunk.find(':'));
    const int count = lockstep::internal::parse_integer<int64_t>(first) ||
                              first.find_first_of("$<{") != std::string_view::npos
                          ? request.number(1, first)
                          : 1;
    const int gpus = gpus_in(resources);
    shares.insert(shares.end(), count,
                  {resources.count("mpiprocs").value_or(resources.count("ppn").value_or(1)),
                   gpus > 0 ? gpus : gpus_otherwise});
    if (shares.size() > kMaxProcesses) break;
  }
  return shares;
}

}  // namespace

Allocation submit_to_pbs(const Words& words, std::optional<int> gpus_per_node) {
  Options resources;
  Options variables;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& flag = words[i].text;
    if (!flag.starts_with("-l") && !flag.starts_with("-v")) continue;
    const std::string list =
        flag.size() > 2 || i + 1 == words.size() ? flag.substr(2) : words[++i].text;
    add_resources(list, ',', words[i].line, flag[1] == 'l' ? resources : variables);
  }
  const Option* chunks = resources.find(resources.find("select") != nullptr ? "select" : "nodes");
  const int gpus = gpus_in(resources);
  std::vector<Share> shares;
  std::string doubt;
  if (chunks != nullptr) {
    shares = read_chunks(*chunks, gpus);
    const Option* place = resources.find("place");
    if (shares.size() > 1 && chunks->name == "select" && shares.front().gpus > 0 &&
        (place == nullptr || place->text().find("scatter") == std::string::npos)) {
      doubt = "Without place=scatter, PBS may put several chunks on one host.";
    }
  } else {
    // These are the job's totals.
    const int per_node = std::max(gpus_per_node.value_or(8), 1);
    const int nodes = std::max((gpus + per_node - 1) / per_node, 1);
    shares.assign(nodes, {std::max(resources.count("ncpus").value_or(1) / nodes, 1), gpus / nodes});
    if (!gpus_per_node) {
      doubt =
          "The directives do not say how many nodes the job has. Give a node's GPUs with "
          "--gpus-per-node N.";
    }
  }
  Allocation allocation = allocate(shares, gpus_per_node);
  allocation.doubt = doubt;
  Variables& env = allocation.batch.env;
  for (const Option& variable : variables.all()) env[variable.name] = variable.values.front();
  env["PBS_JOBID"] = "1000.server";
  env["PBS_NODEFILE"] = "/pbs/1000.server";
  env["PBS_NUM_NODES"] = env["PBS_NNODES"] = std::to_string(shares.size());
  env["PBS_NUM_PPN"] = std::to_string(shares.front().slots);
  if (gpus > 0) env["PBS_NGPUS"] = std::to_string(gpus);
  allocation.launch.files[env["PBS_NODEFILE"]] = slot_list(allocation, '\n');
  return allocation;
}

}  // namespace lockstep::test::launchers
