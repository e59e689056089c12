#include "lockstep/job_files/internal/programs.h"

#include <algorithm>
#include <array>

#include "lockstep/job_files/internal/shell/files.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

struct Wrapper {
  std::string_view names;
  std::string_view subcommands;
  std::string_view options_with_values;
  size_t operands = 0;  ///< Such as a container's image.
};

constexpr auto kWrappers = std::to_array<Wrapper>({
    {"exec nohup setsid time nice ionice stdbuf numactl unbuffer", "", "-n -f -N -m -C"},
    {"shifter", "", "-V --volume -m --module -e --env -i --image"},
    {"timeout taskset", "", "-s -k", 1},
    {"conda mamba micromamba uv poetry pixi pipenv", "run",
     "-n --name -p --prefix -e --extra --with --project --python --group --directory"},
    {"singularity apptainer", "exec run",
     "-B --bind --overlay -o --env --env-file -H --home --pwd --cwd -W --workdir --mount "
     "--no-mount",
     1},
    {"nsys", "profile", "-o --output -t --trace -s -f -w -c"},
});

struct Spelling {
  std::string_view commands;
  std::string_view modules;
  std::string_view subcommand;
  LauncherKind kind;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {"srun", "", "", LauncherKind::kSrun},
    {"mpirun mpiexec mpiexec.hydra orterun", "", "", LauncherKind::kMpirun},
    {"jsrun", "", "", LauncherKind::kJsrun},
    {"ssh blaunch", "", "", LauncherKind::kRemoteShell},
    {"torchrun torchrun_jsc", "torch.distributed.run torch.distributed.launch torchrun_jsc", "",
     LauncherKind::kTorchrun},
    {"tune", "torchtune._cli.tune", "run", LauncherKind::kTune},
    {"accelerate", "accelerate.commands.accelerate_cli", "launch", LauncherKind::kAccelerate},
    {"accelerate-launch", "accelerate.commands.launch", "", LauncherKind::kAccelerate},
    {"deepspeed", "deepspeed.launcher.runner", "", LauncherKind::kDeepspeed},
});

/// Tells `--strategy deepspeed --lr 1` from `deepspeed train.py`.
bool is_followed_by_program(const LauncherCall& call) {
  return std::ranges::any_of(call.words, [&](const Word& word) {
    const std::string& text = word.text;
    return call.kind == LauncherKind::kTune || text.ends_with(".py") || is_python(text) ||
           is_among(text, "-m --module -n -np") || text.starts_with("--nproc") ||
           text.starts_with("--nnodes") || text.starts_with("--ntasks");
  });
}

}  // namespace

bool is_among(std::string_view word, std::string_view list) {
  for (size_t at = 0; !word.empty() && (at = list.find(word, at)) != std::string_view::npos; ++at) {
    const size_t end = at + word.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) {
      return word.find(' ') == std::string_view::npos;
    }
  }
  return false;
}

bool is_silent(std::string_view name) {
  return is_among(name,
                  "cd chmod chown cp ln mkdir ml module mv rm rmdir shopt sleep sync touch trap "
                  "ulimit umask");
}

bool is_housekeeping(std::string_view name) {
  return is_silent(name) ||
         is_among(
             name,
             "activate alias builtin getconf apt apt-get aws bsub cmake command conda curl date "
             "dcgmi deactivate "
             "df dig du find free git gsutil gzip hf host huggingface-cli ibstat id idrenv "
             "ifconfig ip "
             "kill killall ldd lfs ls lscpu lsof make mamba micromamba mktemp nc netstat nproc "
             "nslookup nvcc nvidia-cuda-mps-control ping pip pip3 pkill poetry popd printenv ps "
             "pushd pwd "
             "qstat qsub readlink realpath rocm-smi rsync sacct sbatch sbcast scancel scp "
             "seff sinfo spack squeue ss sstat tar tensorboard type uname unzip uv virtualenv "
             "wandb wget "
             "whoami yum zip");
}

bool is_other_launcher(std::string_view name) {
  return is_among(
      name,
      "aprun colossalai horovodrun ibrun lrun mpirun_rsh parallel pbsdsh pbs_tmrsh pdsh "
      "ray salloc torchx");
}

bool is_python(std::string_view word) {
  if (is_mark(word))
    return shown(word).find("PYTHON") != std::string::npos &&
           shown(word).find("PYTHON_") == std::string::npos;
  const std::string_view name = base_name(word);
  return name.starts_with("python") &&
         name.find_first_not_of("0123456789.", 6) == std::string_view::npos;
}

bool is_shell(std::string_view name) { return is_among(name, "bash sh zsh dash"); }

bool names_shell_script(std::string_view word) {
  const size_t dot = word.rfind('.');
  return dot != std::string_view::npos && is_among(word.substr(dot + 1), "sh bash slurm sbatch");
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

Interpreted read_python_command(std::span<const Word> words) {
  using Form = Interpreted::Form;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& text = words[i].text;
    if (!text.starts_with('-')) return {Form::kScript, words.subspan(i)};
    if (text == "-") break;
    if (text == "-W" || text == "-X") {
      ++i;
    } else if (!text.starts_with("--") && text.size() <= 4 && i + 1 < words.size()) {
      if (text.ends_with('m')) return {Form::kModule, words.subspan(i + 1)};
      if (text.ends_with('c')) return {Form::kText, words.subspan(i + 1)};
    }
  }
  return {};
}

Interpreted read_shell_command(std::span<const Word> words) {
  auto form = Interpreted::Form::kScript;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& text = words[i].text;
    if (!text.starts_with('-')) return {form, words.subspan(i)};
    if (text.starts_with("--")) continue;
    if (text.find('c') != std::string::npos) form = Interpreted::Form::kText;
    if (text.ends_with('o')) ++i;
  }
  return {};
}

std::optional<LauncherCall> find_launcher(std::span<const Word> words) {
  const int line = words.front().line;
  bool as_module = false;
  if (is_python(words.front().text) ||
      (is_mark(words.front().text) && words.size() > 1 && words[1].text == "-m")) {
    const Interpreted python = read_python_command(words);
    as_module = python.form == Interpreted::Form::kModule;
    if (!as_module && python.form != Interpreted::Form::kScript) return std::nullopt;
    words = python.words;
  }
  const std::string_view name = base_name(words.front().text);
  for (const auto& [commands, modules, subcommand, kind] : kSpellings) {
    if (!is_among(name, as_module ? modules : commands)) continue;
    if (!subcommand.empty() && (words.size() < 2 || words[1].text != subcommand)) continue;
    const std::string_view said = kind == LauncherKind::kTune         ? "tune run"
                                  : kind == LauncherKind::kAccelerate ? "accelerate launch"
                                  : as_module ? commands.substr(0, commands.find(' '))
                                              : name;
    return LauncherCall{kind, std::string(said), words.subspan(subcommand.empty() ? 1 : 2), line};
  }
  return std::nullopt;
}

std::optional<size_t> find_wrapped_launcher(std::span<const Word> words) {
  constexpr size_t kMaxWrapperWords = 200;
  for (size_t i = 1; i + 1 < std::min(words.size(), kMaxWrapperWords); ++i) {
    if (is_shell(base_name(words[i].text))) return i;
    const auto call = find_launcher(words.subspan(i));
    if (call && call->kind != LauncherKind::kRemoteShell && is_followed_by_program(*call) &&
        !is_among(words[i - 1].text, "--launcher --strategy --backend")) {
      return i;
    }
    if (is_python(words[i].text) || words[i].text.ends_with(".py")) break;
  }
  return std::nullopt;
}

std::string program_name(std::span<const Word> words) {
  if (words.empty()) return "";
  const std::string& first = words.front().text;
  const auto inner = is_python(first)             ? read_python_command(words).words
                     : is_shell(base_name(first)) ? read_shell_command(words).words
                                                  : words;
  return shown(inner.empty() ? first : inner.front().text);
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

}  // namespace lockstep::test::launchers
