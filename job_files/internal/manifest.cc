#include "lockstep/job_files/internal/manifest.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/ranges.h>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::lower_case;

/// A node that may be absent. Only what is asked for is visited, so aliases are never expanded.
class Field {
 public:
  Field(std::optional<YAML::Node> node, std::string name)
      : node_(std::move(node)), name_(std::move(name)) {}

  explicit operator bool() const { return node_ && !node_->IsNull(); }
  int line() const { return node_ ? node_->Mark().line + 1 : 0; }
  bool is_map() const { return node_ && node_->IsMap(); }

  Field operator[](const std::string& key) const {
    if (!*this) return {std::nullopt, key};
    if (!is_map()) refuse(line(), "{} must be a map of keys and values.", name_);
    int merges_left = 64;
    return {find(*node_, key, merges_left), key};
  }

  std::vector<Field> items() const {
    constexpr size_t kMaxItems = 1024;
    if (!*this) return {};
    if (!node_->IsSequence()) refuse(line(), "{} must be a list.", name_);
    if (node_->size() > kMaxItems) refuse(line(), "{} has more than {} items.", name_, kMaxItems);
    std::vector<Field> fields;
    for (const YAML::Node& item : *node_) fields.emplace_back(item, "An item of " + name_);
    return fields;
  }

  std::vector<std::pair<std::string, int>> keys() const {
    std::vector<std::pair<std::string, int>> found;
    if (!is_map()) return found;
    for (const auto& entry : *node_)
      found.emplace_back(entry.first.Scalar(), entry.first.Mark().line + 1);
    return found;
  }

  /// For a map in which a mistyped key would silently change the job.
  void allow_only(std::initializer_list<std::string_view> known) const {
    for (const auto& [key, key_line] : keys()) {
      if (key == "<<" || std::ranges::count(known, key) > 0) continue;
      refuse(key_line, "Kubernetes does not know the key \"{}\" in {}, which takes {}.", key, name_,
             fmt::join(known, ", "));
    }
  }

  std::string text(const std::string& otherwise = "") const {
    if (!*this) return otherwise;
    if (!node_->IsScalar()) {
      refuse(line(),
             "{} must be a single value. If it is a template's placeholder, fill it in first.",
             name_);
    }
    return node_->Scalar();
  }

  int number(int otherwise) const {
    if (!*this) return otherwise;
    const auto value = lockstep::internal::parse_integer(text());
    if (!value || *value < 0 || *value > kMaxProcesses) {
      refuse(
          line(), "{} must be a whole number up to {}, but is \"{}\".{}", name_, kMaxProcesses,
          text(),
          text().find_first_of("$<") != std::string::npos ? " Fill in the placeholder first." : "");
    }
    return *value;
  }

 private:
  static std::optional<YAML::Node> find(const YAML::Node& map, const std::string& key,
                                        int& merges_left) {
    if (--merges_left < 0) refuse(map.Mark().line + 1, "A map merges more than 64 others.");
    std::set<std::string> seen;
    std::optional<YAML::Node> found;
    std::vector<YAML::Node> merged;
    for (const auto& entry : map) {
      const std::string& name = entry.first.Scalar();
      const int line = entry.first.Mark().line + 1;
      if (!seen.insert(name).second) refuse(line, "The key \"{}\" appears twice. Keep one.", name);
      if (name == key) {
        found.emplace(entry.second);
      } else if (lower_case(name) == lower_case(key)) {
        refuse(line, "Kubernetes does not know the key \"{}\". Write {}.", name, key);
      } else if (name == "<<" && entry.second.IsSequence()) {
        for (const YAML::Node& item : entry.second) merged.push_back(item);
      } else if (name == "<<") {
        merged.push_back(entry.second);
      }
    }
    if (found) return found;
    for (const YAML::Node& other : merged) {
      if (!other.IsMap()) continue;
      if (auto inherited = find(other, key, merges_left)) return inherited;
    }
    return std::nullopt;
  }

  std::optional<YAML::Node> node_;
  std::string name_;
};

Field find_job(const std::vector<YAML::Node>& documents) {
  std::vector<Field> jobs;
  for (const YAML::Node& node : documents) {
    const Field document(node, "A document");
    if (!document.is_map()) continue;
    for (const Field& object :
         document["kind"].text() == "List" ? document["items"].items() : std::vector{document}) {
      const std::string kind = object["kind"].text();
      if (kind == "PyTorchJob") {
        jobs.push_back(object);
      } else if (lower_case(kind) == "pytorchjob") {
        refuse(object["kind"].line(), "Kubernetes does not know the kind \"{}\". Write PyTorchJob.",
               kind);
      }
    }
  }
  if (jobs.empty())
    refuse(0, "No document has \"kind: PyTorchJob\", the one kind that is simulated.");
  if (jobs.size() > 1)
    refuse(jobs[1].line(), "A second PyTorchJob starts here. Give each its own file.");
  return jobs.front();
}

/// It becomes part of each pod's host name.
std::string read_name(const Field& field) {
  std::string name = field.text("job");
  if (name.size() > 253 ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") != std::string::npos) {
    refuse(field.line(),
           "Kubernetes refuses the name \"{}\". Use up to 253 lower-case letters, digits and '-'.",
           name);
  }
  return name;
}

Field find_container(const Field& spec) {
  for (const Field& container : spec["template"]["spec"]["containers"].items()) {
    if (container["name"].text() == "pytorch") return container;
  }
  refuse(spec.line(),
         "The operator refuses replicas with no container named \"pytorch\". Rename it.");
}

Replicas read_replicas(const Field& spec) {
  if (!spec) return {};
  const Field container = find_container(spec);
  Replicas replicas{.count = spec["replicas"].number(1), .gpus = 0, .line = spec.line()};
  for (const char* bound : {"requests", "limits"}) {
    for (const char* resource : {"nvidia.com/gpu", "amd.com/gpu"}) {
      replicas.gpus = container["resources"][bound][resource].number(*replicas.gpus);
    }
  }
  spec.allow_only({"replicas", "restartPolicy", "template"});
  container["resources"].allow_only({"claims", "limits", "requests"});
  for (const Field& port : container["ports"].items()) {
    if (port["name"].text() == "pytorchjob-port")
      replicas.port = port["containerPort"].number(replicas.port);
  }
  size_t bytes = 0;
  const auto bounded = [&](std::string text, int line) {
    bytes += text.size();
    if (bytes > size_t{1} << 20) refuse(line, "A container's command and variables pass 1 MiB.");
    return text;
  };
  for (const Field& variable : container["env"].items()) {
    if (variable["valueFrom"]) continue;
    replicas.env[variable["name"].text()] =
        bounded(substitute(variable["value"].text(), replicas.env), variable.line());
  }
  for (const char* part : {"command", "args"}) {
    for (const Field& word : container[part].items()) {
      replicas.command.push_back({bounded(word.text(), word.line()), word.line()});
    }
  }
  // Without a command, the arguments go to the image's entry point, unless they are one.
  if (!container["command"] && !replicas.command.empty() &&
      replicas.command.front().text.starts_with('-')) {
    replicas.command.insert(replicas.command.begin(), {"./entrypoint", container.line()});
  }
  return replicas;
}

Variables read_elastic_policy(const Field& policy, const PyTorchJob& job) {
  Variables env;
  if (policy["minReplicas"] || policy["maxReplicas"]) {
    env["PET_NNODES"] = fmt::format("{}:{}", policy["minReplicas"].number(job.workers.count),
                                    policy["maxReplicas"].number(job.workers.count));
  }
  env["PET_RDZV_ENDPOINT"] = fmt::format("{}:{}", policy["rdzvHost"].text(job.name + "-worker-0"),
                                         policy["rdzvPort"].number(job.workers.port));
  for (const auto& [key, variable] : {std::pair{"rdzvBackend", "PET_RDZV_BACKEND"},
                                      {"rdzvId", "PET_RDZV_ID"},
                                      {"maxRestarts", "PET_MAX_RESTARTS"},
                                      {"nProcPerNode", "PET_NPROC_PER_NODE"}}) {
    if (policy[key]) env[variable] = policy[key].text();
  }
  if (lower_case(policy["standalone"].text()) == "true") env["PET_STANDALONE"] = "1";
  return env;
}

}  // namespace

PyTorchJob read_manifest(const std::string& text) {
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(text);
  } catch (const YAML::DeepRecursion& error) {
    refuse(error.mark.line + 1, "Lists and maps nest more than {} deep.", error.depth());
  } catch (const YAML::Exception& error) {
    refuse(error.mark.line + 1, "This is not valid YAML: {}.", error.msg);
  }
  const Field root = find_job(documents);
  const Field spec = root["spec"];
  const Field replicas = spec["pytorchReplicaSpecs"];
  PyTorchJob job{.name = read_name(root["metadata"]["name"]),
                 .nproc_per_node = spec["nprocPerNode"].text("auto")};
  // The operator takes these two names in any letter case.
  std::string master = "Master";
  std::string worker = "Worker";
  for (const auto& [key, line] : replicas.keys()) {
    if (lower_case(key) == "master") {
      master = key;
    } else if (lower_case(key) == "worker") {
      worker = key;
    } else if (key != "<<") {
      refuse(line, "The operator refuses the replica type \"{}\". Use Master or Worker.", key);
    }
  }
  job.master = read_replicas(replicas[master]);
  job.workers = read_replicas(replicas[worker]);
  if (replicas[master] && job.master.count != 1) {
    refuse(replicas[master]["replicas"].line(),
           "The operator refuses {} Master replicas. Have one, and make the rest Workers.",
           job.master.count);
  }
  if (job.master.count + job.workers.count == 0) {
    refuse(root.line(),
           "The PyTorchJob has no replicas under spec.pytorchReplicaSpecs. Add a Master.");
  }
  if (spec["elasticPolicy"]) job.elastic = read_elastic_policy(spec["elasticPolicy"], job);
  return job;
}

}  // namespace lockstep::test::launchers
