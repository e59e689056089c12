#include "lockstep/job_files/internal/slurm_options.h"

#include <algorithm>
#include <cctype>

#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/unknown.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::lower_case;
using lockstep::internal::parse_integer;
using lockstep::internal::split;
using lockstep::internal::trim;

// Every option is listed, since that decides which abbreviations are ambiguous. Those that start
// with "container-" belong to Pyxis, a plugin that most GPU clusters have.
constexpr std::string_view kShared =
    "account|A= acctg-freq= bb= bbf= begin|b= chdir|D= cluster-constraint= clusters|cluster|M= "
    "comment= "
    "consolidate-segments constraint|C= container= container-id= contiguous core-spec|S= "
    "cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task|c= deadline= delay-boot= "
    "dependency|d= distribution|m= error|e= exclude|x= exclusive? export= extra= "
    "extra-node-info|B= gid= gpu-bind= gpu-freq= gpus|G= gpus-per-node= gpus-per-socket= "
    "gpus-per-task= gres= gres-flags= help|h hint= hold|H input|i= job-name|J= licenses|L= "
    "mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mem-update= "
    "mincpus= network= "
    "nice? no-kill|k? nodefile|F= nodelist|w= nodes|N= ntasks|n= ntasks-per-core= ntasks-per-gpu= "
    "ntasks-per-node|tasks-per-node= ntasks-per-socket= oom-kill-step? open-mode= output|o= "
    "overcommit|O oversubscribe|s partition|p= power= prefer= priority= profile= propagate? qos|q= "
    "quiet|Q reboot reservation= resources= resv-ports? runtime= context= ntasks-per-tres= "
    "segment= signal= sockets-per-node= spread-job "
    "spread-segments stepmgr switches= test-only thread-spec= threads-per-core= time|t= time-min= "
    "tmp= tres-bind= tres-per-task= uid= usage use-min-nodes verbose|v version|V wckey= "
    "container-image= container-mounts= container-workdir= container-name= container-save= "
    "container-env= container-mount-home no-container-mount-home container-remap-root "
    "no-container-remap-root container-entrypoint no-container-entrypoint container-writable "
    "container-readonly ";

constexpr std::string_view kSbatchOnly =
    "array|a= batch= external export-file= get-user-env? ignore-pbs kill-on-invalid-dep= "
    "no-requeue "
    "parsable requeue? wait|W wait-all-nodes= wrap=";

constexpr std::string_view kSrunOnly =
    "accel-bind= async ignore-signals= treewidth= parsable pack-group= bcast? bcast-exclude= "
    "compress? cpu-bind|cpu_bind= disable-status|X epilog= exact "
    "external-launcher het-group= immediate|I? jobid= kill-on-bad-exit|K? label|l mpi= "
    "msg-timeout= "
    "multi-prog no-allocate|Z overlap preserve-env|E prolog= pty? quit-on-interrupt relative|r= "
    "send-libs? slurmd-debug= task-epilog= task-prolog= threads|T= unbuffered|u wait|W= "
    "wait-for-children whole x11?";

constexpr std::string_view kMarker = "#SBATCH";

/// Why a line that was meant as a directive is only a comment. "##SBATCH" is one on purpose.
std::optional<std::string_view> flaw_in_marker(std::string_view line) {
  const std::string_view text = trim(line);
  const size_t word = text.find_first_not_of("#! \t");
  if (word == std::string_view::npos || lower_case(text.substr(word, 6)) != "sbatch") return {};
  const std::string_view lead = text.substr(0, word);
  if (std::ranges::count(lead, '#') != 1 || !trim(text.substr(word + 6)).starts_with('-'))
    return {};
  if (lead.front() != '#') return "the shell takes it for a command";
  if (lead != "#" && text.substr(word, 6) == "sbatch") return {};  // It says how to submit.
  if (lead != "#") return "something stands between '#' and SBATCH";
  if (!text.starts_with(kMarker)) return "SBATCH is not in capitals";
  return "it is indented";
}

std::optional<int> gres_gpus(const Option* gres) {
  if (gres == nullptr) return std::nullopt;
  if (lower_case(gres->text()) == "none") return 0;
  std::optional<int> gpus;
  for (const auto item : split(gres->text(), ',')) {
    const auto fields = split(item, ':');
    if (fields.front() != "gpu" && fields.front() != "gres/gpu") {
      // Sites define resources of their own, such as gpumem.
      const std::string name = lower_case(fields.front());
      if (!name.starts_with("gpu") ||
          name.find_first_not_of("s=0123456789", 3) != std::string::npos)
        continue;
      refuse(gres->line, "Slurm has no generic resource \"{}\". Write --gres=gpu:COUNT.", item);
    }
    // In gpu:a100 the second field is a type, and in gpu:4 a count.
    const bool has_count = fields.size() > 2 || parse_integer<int64_t>(fields.back()) ||
                           fields.back().starts_with('$') || fields.back().empty();
    gpus = std::min(gpus.value_or(0) + (has_count ? gres->number(0, fields.back()) : 1),
                    kMaxProcesses);
  }
  return gpus;
}

std::optional<int> gpus_of(const Option* option) {
  return option != nullptr ? std::optional(typed_gpu_count(*option)) : std::nullopt;
}

std::optional<int> tres_gpus(const Option* tres) {
  if (tres == nullptr) return std::nullopt;
  for (const auto item : split(tres->text(), ',')) {
    if (item.starts_with("gres/gpu"))
      return tres->number(0, item.substr(item.find_last_of("=:") + 1));
  }
  return std::nullopt;
}

std::vector<std::string> hosts_in(const Option& list) {
  std::string text(trim(list.text()));
  if (text.empty()) return {};
  if (text.find('/') != std::string::npos) {
    cannot_tell(list.line, "The hosts in the file of {} are not read. List them.", list.written());
  }
  std::ranges::replace_if(text, [](char c) { return c == ' ' || c == '\n'; }, ',');
  try {
    return expand_host_list(text);
  } catch (const MisconfigurationError& error) {
    throw Refusal(list.line, error.what());
  }
}

}  // namespace

const OptionTable& sbatch_table() {
  static const OptionTable table("sbatch", std::string(kShared) += kSbatchOnly,
                                 {.others = OptionTable::Others::kPlugins});
  return table;
}

const OptionTable& srun_table() {
  static const OptionTable table("srun", std::string(kShared) += kSrunOnly,
                                 {.others = OptionTable::Others::kPlugins});
  return table;
}

Words split_directive(std::string_view text, int line) {
  Words words;
  bool in_word = false;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && c == '#') break;
    if (quote == 0 && (c == ' ' || c == '\t' || c == '\n')) {
      in_word = false;
      continue;
    }
    if (!in_word) {
      if (c == ':') refuse(line, "sbatch refuses a word that starts with ':'. Remove it.");
      words.push_back({"", line});
      in_word = true;
    }
    if (const size_t mark = mark_length(text.substr(i))) {
      words.back().text += text.substr(i, mark);
      i += mark - 1;
    } else if (c == '\\' && i + 1 < text.size()) {
      words.back().text += text[++i];
    } else if (c == quote || (quote == 0 && (c == '"' || c == '\''))) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back().text += c;
    }
  }
  if (quote != 0) refuse(line, "sbatch refuses a {} that is never closed. Close it.", quote);
  return words;
}

Options read_directives(std::string_view script, int first_line, Remarks& remarks) {
  if (script.starts_with("\xEF\xBB\xBF")) {
    refuse(first_line,
           "sbatch refuses a script that starts with a byte-order mark. Save it without one.");
  }
  // A script without directives may not be meant for sbatch.
  if (!script.starts_with("#!") && script.find(kMarker) != std::string_view::npos) {
    refuse(first_line,
           "sbatch refuses a script whose first line does not start with #!. Add #!/bin/bash.");
  }
  if (const size_t at = script.find("\r\n"); at != std::string_view::npos) {
    refuse(
        first_line + static_cast<int>(std::ranges::count(script.substr(0, at), '\n')),
        "sbatch refuses DOS line breaks (CRLF). Save the script with UNIX ones, or run dos2unix.");
  }
  Words words;
  int number = first_line - 1;
  int first_command = 0;
  for (const auto line : split(script, '\n')) {
    ++number;
    if (line.starts_with(kMarker) && first_command == 0) {
      for (Word& word : split_directive(line.substr(kMarker.size()), number)) {
        if (lower_case(word.text) == "hetjob") {
          cannot_tell(number,
                      "Heterogeneous jobs are not simulated. Check each component on its own.");
        }
        words.push_back(std::move(word));
      }
    } else if (line.starts_with(kMarker)) {
      remarks.warn("ignored_directive", number,
                   fmt::format("sbatch ignores \"{}\", because it follows the first command, on "
                               "line {}. Move it above that line.",
                               trim(line), first_command % kLinesPerFile));
    } else if (const auto flaw = flaw_in_marker(line)) {
      remarks.warn("ignored_directive", number,
                   fmt::format("sbatch ignores \"{}\", because {}. Start the line with #SBATCH, or "
                               "with ##SBATCH to turn it off.",
                               trim(line), *flaw));
    }
    if (first_command == 0 && !trim(line).empty() && !trim(line).starts_with('#')) {
      first_command = number;
    }
  }
  Options options = sbatch_table().parse_all(words);
  options.keep_last();
  return options;
}

void warn_of_foreign_options(const Options& options, std::string_view program, Remarks& remarks) {
  for (const auto& [name, line] : options.foreign) {
    remarks.warn("site_option", line,
                 fmt::format("{} itself has no option {}. It is taken to be one that a plugin of "
                             "the site adds, and to leave the layout alone.",
                             program, name));
  }
}

void check_conflicts(const Options& options, std::string_view program, Remarks& remarks) {
  for (const auto& [one, other] : {std::pair{"mem", "mem-per-cpu"},
                                   {"mem", "mem-per-gpu"},
                                   {"mem-per-cpu", "mem-per-gpu"},
                                   {"exclusive", "oversubscribe"}}) {
    if (options.find(one) == nullptr || options.find(other) == nullptr) continue;
    refuse(std::max(options.line(one), options.line(other)),
           "{} refuses --{} beside --{}. Keep one.", program, one, other);
  }
  const auto warn = [&](const char* one, const char* other) {
    remarks.warn("site_option", std::max(options.line(one), options.line(other)),
                 fmt::format("Newer releases of Slurm refuse --{} beside --{}.", one, other));
  };
  if (options.find("cpus-per-task") && options.find("cpus-per-gpu"))
    warn("cpus-per-task", "cpus-per-gpu");
  if (options.find("gpus-per-node") && gres_gpus(options.find("gres")))
    warn("gpus-per-node", "gres=gpu");
}

Options submission_options(const Variables& env, std::string_view command_line) {
  Options options;
  for (const auto& [variable, option] : {std::pair{"SBATCH_DISTRIBUTION", "distribution"},
                                         {"SBATCH_GPUS", "gpus"},
                                         {"SBATCH_GPUS_PER_NODE", "gpus-per-node"},
                                         {"SBATCH_GPUS_PER_TASK", "gpus-per-task"},
                                         {"SBATCH_GPU_BIND", "gpu-bind"},
                                         {"SBATCH_GRES", "gres"},
                                         {"SBATCH_JOB_NAME", "job-name"},
                                         {"SBATCH_SIGNAL", "signal"},
                                         {"SBATCH_TIMELIMIT", "time"}}) {
    if (env.contains(variable)) options.add({option, {env.at(variable)}});
  }
  options.add(sbatch_table().parse_all(split_directive(command_line, 0)));
  return options;
}

int typed_gpu_count(const Option& option) {
  int gpus = 0;
  for (const auto item : split(option.text(), ',')) {
    // A type alone, such as a100, means one.
    const bool only_type = item.find(':') == std::string_view::npos && !item.empty() &&
                           std::isalpha(static_cast<unsigned char>(item.front())) != 0;
    gpus =
        std::min(gpus + (only_type ? 1 : option.number(0, split(item, ':').back())), kMaxProcesses);
  }
  return gpus;
}

Resources::Resources(const Options& options)
    : tasks(options.count("ntasks")),
      tasks_per_node(options.count("ntasks-per-node")),
      tasks_per_gpu(options.count("ntasks-per-gpu")),
      gpus(gpus_of(options.find("gpus"))),
      gpus_per_node(gres_gpus(options.find("gres"))),
      gpus_per_task(gpus_of(options.find("gpus-per-task"))) {
  if (!gpus_per_node) gpus_per_node = gpus_of(options.find("gpus-per-node"));
  if (!gpus_per_task) gpus_per_task = tres_gpus(options.find("tres-per-task"));
  if (gpus == 0) gpus.reset();
  if (gpus_per_task == 0) gpus_per_task.reset();
  if (const Option* nodes = options.find("nodes")) {
    const std::string_view range = nodes->text();
    const size_t dash = range.find('-');
    if (range.find_first_of(",:") != std::string_view::npos) {
      // Of a list of sizes, such as 2,4 or 2-8:2, the smallest is taken.
      for (const auto size : split(range, ',')) {
        min_nodes = max_nodes =
            std::min(min_nodes.value_or(kMaxProcesses), nodes->number(1, split(size, '-').front()));
      }
    } else {
      min_nodes = nodes->number(1, range.substr(0, dash));
      max_nodes = dash == std::string_view::npos
                      ? *min_nodes
                      : nodes->number(*min_nodes, range.substr(dash + 1));
    }
  }
  if (const Option* list = options.find("nodelist")) {
    hosts = hosts_in(*list);
    std::ranges::sort(hosts, [](const std::string& a, const std::string& b) {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    });
    hosts.erase(std::unique(hosts.begin(), hosts.end()), hosts.end());
    // Slurm chooses among more names than nodes.
    if (max_nodes && std::ssize(hosts) > *max_nodes) hosts.resize(*max_nodes);
  }
  if (const Option* list = options.find("exclude")) {
    for (std::string& host : hosts_in(*list)) excluded.insert(std::move(host));
  }
}

}  // namespace lockstep::test::launchers
