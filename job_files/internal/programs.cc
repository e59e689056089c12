#include "lockstep/job_files/internal/programs.h"

#include <algorithm>
#include <array>

#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

bool is_among(std::string_view word, std::string_view list) {
  return word.find(' ') == std::string_view::npos &&
         fmt::format(" {} ", list).find(fmt::format(" {} ", word)) != std::string::npos;
}

struct Wrapper {
  std::string_view names;
  std::string_view subcommands;
  std::string_view options_with_values;
  size_t operands = 0;  ///< Such as a container's image.
};

constexpr auto kWrappers = std::to_array<Wrapper>({
    {"exec nohup time nice ionice stdbuf numactl shifter", "", "-n -f -N -m -C --image"},
    {"timeout taskset", "", "-s -k", 1},
    {"conda mamba micromamba uv poetry pixi pipenv", "run",
     "-n --name -p --prefix -e --extra --with --project"},
    {"singularity apptainer", "exec run",
     "-B --bind --overlay -o --env --env-file -H --home --pwd -W --workdir", 1},
    {"nsys", "profile", "-o --output -t --trace -s -f -w -c"},
});

}  // namespace

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_housekeeping(std::string_view name) {
  return is_among(
      name,
      ". activate alias apt apt-get basename bc cat cd chmod cmake command conda cp curl "
      "date deactivate df dirname du env export find free git grep gzip id ifconfig ip jq "
      "kill ldd ln ls lscpu make mamba micromamba mkdir mktemp ml module mv nvcc "
      "nvidia-smi pip pip3 popd printenv ps pushd pwd readlink realpath rm rmdir rsync "
      "sacct sbatch sbcast scancel scontrol scp shopt sinfo sleep source spack squeue "
      "sstat sync tar tee touch trap type ulimit umask uname uniq unzip uv wandb wget "
      "which whoami xargs");
}

bool is_python(std::string_view name) {
  return name.starts_with("python") &&
         name.find_first_not_of("0123456789.", 6) == std::string_view::npos;
}

std::optional<std::span<const Word>> unwrap(std::span<const Word> words) {
  const auto wrapper = std::ranges::find_if(kWrappers, [&](const Wrapper& candidate) {
    return is_among(base_name(words.front().text), candidate.names);
  });
  if (wrapper == kWrappers.end()) return std::nullopt;
  size_t at = 1;
  if (!wrapper->subcommands.empty()) {
    if (words.size() < 2 || !is_among(words[at++].text, wrapper->subcommands)) return std::nullopt;
  }
  while (at < words.size() && words[at].text.starts_with('-')) {
    at += is_among(words[at].text, wrapper->options_with_values) ? 2 : 1;
  }
  return words.subspan(std::min(at + wrapper->operands, words.size()));
}

std::string program_name(std::span<const Word> words) {
  if (words.empty()) return "";
  const std::string_view first = base_name(words.front().text);
  if (is_python(first) || first == "bash" || first == "sh" || first == "accelerate") {
    const auto script = std::ranges::find_if(words.subspan(1), [&](const Word& word) {
      return first == "accelerate" ? word.text.ends_with(".py") : !word.text.starts_with('-');
    });
    if (script != words.end()) return shown(script->text);
  }
  return shown(words.front().text);
}

std::optional<Word> find_argument(std::span<const Word> words,
                                  std::initializer_list<std::string_view> names) {
  std::optional<Word> found;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& text = words[i].text;
    const size_t start = std::min(text.find_first_not_of("-+"), text.size());
    const size_t equals = text.find('=');
    std::string name = text.substr(start, equals - start);
    std::ranges::replace(name, '-', '_');
    if (std::ranges::count(names, name) == 0) continue;
    if (equals != std::string::npos) {
      found = Word{text.substr(equals + 1), words[i].line};
    } else if (start > 0 && i + 1 < words.size()) {
      found = words[i + 1];
    }
  }
  return found;
}

Options accelerate_as_torchrun(std::span<const Word> words, int line) {
  const auto given = [&](std::string_view name, std::string as) -> std::optional<Option> {
    const auto word = find_argument(words, {name});
    if (!word) return std::nullopt;
    return Option{std::move(as), {word->text}, word->line};
  };
  const auto processes = given("num_processes", "num_processes");
  const auto machines = given("num_machines", "num_machines");
  if (!processes && find_argument(words, {"config_file"})) {
    refuse(line,
           "accelerate takes the process count from its --config_file, which is not read here. "
           "Give --num_processes and --num_machines too.");
  }
  const int nodes = machines ? machines->number(1) : 1;
  if (processes && processes->number(1) < nodes) {
    refuse(processes->line, "accelerate's {} is the total, and must cover {} machines.",
           processes->written(), nodes);
  }
  Options options;
  options.add({"nnodes", {std::to_string(nodes)}, line});
  options.add({"nproc-per-node",
               {processes ? std::to_string(processes->number(1) / nodes) : "auto"},
               line});
  if (nodes == 1) return options;

  if (const auto rank = given("machine_rank", "node-rank")) options.add(*rank);
  if (const auto backend = given("rdzv_backend", "rdzv-backend")) options.add(*backend);
  if (auto endpoint = given("main_process_ip", "rdzv-endpoint")) {
    endpoint->values.front() +=
        ":" + find_argument(words, {"main_process_port"}).value_or(Word{"29500"}).text;
    options.add(*endpoint);
  }
  return options;
}

}  // namespace lockstep::test::launchers
