#include <cstdint>

#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

/// Open MPI 4 runs one daemon on each node, of which number 0 is mpirun itself.
struct Daemon {
  uint32_t job;
  int number;
  std::string address;
};

/// From a URI such as "1531576320.0;tcp://10.0.0.1,10.1.0.1:34911".
std::optional<Daemon> read_daemon(const Machine& machine, const char* name) {
  const std::string uri = machine.env(name).value_or("");
  const auto parts = internal::split(uri, ';');
  const auto id = internal::split(parts.front(), '.');
  const auto job = internal::parse_integer<uint32_t>(id.front());
  const auto number = internal::parse_integer(id.back());
  if (id.size() != 2 || !job || !number) return std::nullopt;
  for (auto part : parts) {
    constexpr std::string_view kScheme = "tcp://";
    if (!part.starts_with(kScheme)) continue;
    part.remove_prefix(kScheme.size());
    return Daemon{*job, *number, std::string(part.substr(0, part.find_first_of(",:")))};
  }
  return std::nullopt;
}

/// The node that equal nodes imply, whether ranks fill one node at a time or alternate.
std::optional<int> node_from_ranks(int rank, int local_rank, int size, int local_size) {
  if (size % local_size != 0) return std::nullopt;
  const int nodes = size / local_size;
  if (rank % local_size == local_rank) return rank / local_size;
  if (rank / nodes == local_rank) return rank % nodes;
  return std::nullopt;
}

/// The variables in which one MPI's launcher tells a rank who it is.
struct Dialect {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Dialect kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Dialect kHydra = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Dialect kCray = {"PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"};

const Dialect* find_dialect(const Machine& machine) {
  if (internal::all_set(machine, {kOpenMpi.rank, kOpenMpi.size})) return &kOpenMpi;
  // srun sets PMI's variables too, for a program that links MPI.
  if (internal::all_set(machine, {kHydra.rank, kHydra.size, kHydra.local_rank})) return &kHydra;
  const bool cray = internal::all_set(machine, {kCray.rank, kCray.size, kCray.local_rank});
  return cray && !machine.env("SLURM_STEP_ID") ? &kCray : nullptr;
}

}  // namespace

bool MpiEnvironment::detect(const Machine& machine) { return find_dialect(machine) != nullptr; }

ClusterFacts MpiEnvironment::read(const Machine& machine) const {
  const Dialect* found = find_dialect(machine);
  const Dialect& names = found != nullptr ? *found : kOpenMpi;
  const int rank = internal::require_index(machine, names.rank, "mpirun");
  const int size = internal::require_count(machine, names.size, "mpirun");
  ClusterFacts facts{
      .creates_processes_externally = true,
      .global_rank = rank,
      .local_rank = internal::require_index(machine, names.local_rank, "mpirun"),
      .world_size = size,
      .local_world_size = internal::read_count(machine, {names.local_size}),
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
  };
  const auto mpirun = read_daemon(machine, "OMPI_MCA_orte_hnp_uri");
  const auto daemon = read_daemon(machine, "OMPI_MCA_orte_local_daemon_uri");
  // The upper half of a job id tells one mpirun from another.
  if (!facts.main_port && mpirun) facts.main_port = 15000 + (mpirun->job >> 16U) % 10000;
  if (facts.local_world_size == size) {
    facts.num_nodes = 1;
    return facts;
  }

  // OMPI_COMM_WORLD_NODE_RANK is no help: it numbers the processes of a node, not the nodes.
  auto node_rank = internal::read_index(machine, {"NODE_RANK"});
  if (!node_rank && daemon) node_rank = daemon->number;
  if (!node_rank && facts.local_world_size) {
    node_rank = node_from_ranks(rank, facts.local_rank, size, *facts.local_world_size);
  }
  facts.node_rank = node_rank.value_or(0);
  if (!node_rank && rank != facts.local_rank) {
    facts.obstacle = fmt::format(
        "mpirun does not say which node rank {} is on, and the nodes run unequal numbers of ranks. "
        "Set NODE_RANK on each node, or use --map-by ppr:N:node.",
        rank);
  }

  const bool rank_zero_is_elsewhere = rank == 0 && daemon && daemon->number != 0;
  if (!facts.main_address && mpirun && !rank_zero_is_elsewhere) {
    facts.main_address = mpirun->address;
  }
  const bool open_mpi = &names == &kOpenMpi;
  if (const auto hosts = machine.env("SLURM_JOB_NODELIST");
      hosts && !facts.main_address && !open_mpi) {
    facts.main_address = first_host(*hosts);
  }
  if (!facts.main_address && facts.local_world_size) {
    facts.obstacle = fmt::format(
        "The job spans several nodes, and mpirun does not say where rank 0 is. Add "
        "{} MASTER_ADDR=<the first host> to the mpirun command.",
        open_mpi ? "-x" : "-genv");
  }
  return facts;
}

std::string MpiEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("run mpirun with --map-by ppr:{0}:node (with MPICH or Intel MPI, -ppn {0})",
                     per_node);
}

std::vector<std::string> MpiEnvironment::requeue_command(const Machine& machine) const {
  return SlurmEnvironment().requeue_command(machine);
}

}  // namespace lockstep
