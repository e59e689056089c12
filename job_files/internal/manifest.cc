#include "lockstep/job_files/internal/manifest.h"

#include <algorithm>
#include <utility>

#include <yaml-cpp/depthguard.h>

#include "lockstep/job_files/internal/yaml_field.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::lower_case;

std::string with_given(std::string_view text, Surroundings& world) {
  std::string result;
  for (size_t at = 0; (at = text.find('$')) != std::string_view::npos;) {
    result += text.substr(0, at);
    text.remove_prefix(at);
    const size_t braces = text.starts_with("${") ? 1 : 0;
    const std::string name(text.substr(1 + braces, name_length(text.substr(1 + braces))));
    const auto given = world.given.find(name);
    const bool replaced = given != world.given.end() &&
                          (braces == 0 || text.substr(2 + name.size()).starts_with('}'));
    result += replaced ? given->second : "$";
    if (replaced) world.budget.spend(std::ssize(given->second), 0);
    text.remove_prefix(replaced ? 1 + name.size() + 2 * braces : 1);
  }
  return result += text;
}

struct Object {
  std::string kind;
  Field root;
};

/// The parser takes microseconds for each value, and cannot be stopped on its way.
void limit_entries(std::string_view text) {
  constexpr int64_t kMaxEntries = 75'000;
  int64_t entries = 0;
  for (const std::string_view line : lockstep::internal::split(text, '\n')) {
    const std::string_view rest = lockstep::internal::trim(line);
    if (!rest.empty() && !rest.starts_with('#')) entries += 1 + std::ranges::count(rest, ',');
  }
  if (entries > kMaxEntries)
    cannot_tell(0, "The manifest is above the limit of {} lines and commas.", kMaxEntries);
}

std::vector<Object> read_objects(const std::string& text) {
  limit_entries(text);
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(text);
  } catch (const YAML::DeepRecursion& error) {
    cannot_tell(error.mark.line + 1, "Lists and maps nest more than {} deep.", error.depth());
  } catch (const YAML::Exception& error) {
    refuse(error.mark.line + 1, "This is not valid YAML: {}.", error.msg);
  }
  std::vector<Object> objects;
  for (const YAML::Node& node : documents) {
    const Field document(node, "A document");
    const std::string kind = document.is_map() ? document["kind"].text() : "";
    if (!kind.empty()) objects.push_back({kind, document});
    if (kind != "List") continue;
    for (const Field& item : document["items"].items())
      objects.push_back({item["kind"].text(), item});
  }
  return objects;
}

Object find_job(const std::vector<Object>& objects) {
  std::vector<Object> jobs;
  for (const auto& [kind, object] : objects) {
    for (const char* known : {"PyTorchJob", "TrainJob", "JobSet"}) {
      if (kind == known) {
        jobs.push_back({kind, object});
      } else if (lower_case(kind) == lower_case(known)) {
        refuse(object["kind"].line(), "Kubernetes does not know the kind \"{}\". Write {}.", kind,
               known);
      }
    }
  }
  if (jobs.empty()) {
    cannot_tell(
        0, "No document has one of the kinds that are simulated: PyTorchJob, TrainJob and JobSet.");
  }
  if (jobs.size() > 1) {
    cannot_tell(jobs[1].root.line(), "A second {} starts here. Check each in a file of its own.",
                jobs[1].kind);
  }
  return jobs.front();
}

/// It becomes the name of a Service, and so must be a DNS-1035 label.
std::string read_name(const Field& field) {
  std::string name = field.text("job");
  if (name.find_first_of("$<{") != std::string::npos) return "job";  // A placeholder.
  if (name.empty() || name.size() > 63 || name.front() < 'a' || name.back() == '-' ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos) {
    refuse(field.line(),
           "Kubernetes refuses the name \"{}\". Use up to 63 lower-case letters, digits and '-', "
           "with a letter first.",
           name);
  }
  return name;
}

int read_gpus(const Field& resources, int otherwise) {
  resources.allow_only({"claims", "limits", "requests"});
  for (const char* bound : {"requests", "limits"}) {
    for (const char* resource : {"nvidia.com/gpu", "amd.com/gpu"}) {
      otherwise = resources[bound][resource].number(otherwise);
    }
  }
  return otherwise;
}

/// Reads a container's variables and command over those that `replicas` has.
void read_process(const Field& container, Replicas& replicas) {
  size_t bytes = 0;
  const auto bounded = [&](std::string text, int line) {
    bytes += text.size();
    if (bytes > size_t{1} << 20)
      cannot_tell(line, "A container's command and variables pass 1 MiB.");
    return text;
  };
  for (const Field& variable : container["env"].items()) {
    const std::string name = bounded(variable["name"].text(), variable.line());
    const std::string path = variable["valueFrom"]["fieldRef"]["fieldPath"].text();
    if (path.ends_with("job-completion-index']") || path.ends_with("replica-index']")) {
      replicas.index_variables.push_back(name);
    } else if (path == "metadata.name" || path == "status.podIP") {
      replicas.name_variables.push_back(name);
    } else if (variable["valueFrom"]) {
      replicas.env[name] = held_by(unknown("the valueFrom of " + name), name);
    } else {
      replicas.env[name] =
          bounded(substitute(variable["value"].text(), replicas.env), variable.line());
    }
  }
  if (container["command"]) replicas.command.clear();
  for (const char* part : {"command", "args"}) {
    for (const Field& word : container[part].items()) {
      replicas.command.push_back({bounded(word.text(), word.line()), word.line()});
    }
  }
  // Without a command, the arguments go to the image's entry point, unless they are one.
  if (replicas.command.empty() || replicas.command.front().text.starts_with('-')) {
    replicas.command.insert(replicas.command.begin(), {kEntryPoint, container.line()});
  }
}

std::vector<Field> containers_of(const Field& owner) {
  std::vector<Field> containers = owner["template"]["spec"]["containers"].items();
  for (const Field& container : containers) {
    if (container["image"]) continue;
    refuse(container.line(), "Kubernetes refuses a container without an image. Give it one.");
  }
  return containers;
}

Replicas read_replicas(const Field& spec) {
  if (!spec) return {};
  const std::vector<Field> containers = containers_of(spec);
  const auto container = std::ranges::find_if(
      containers, [](const Field& each) { return each["name"].text() == "pytorch"; });
  if (container == containers.end()) {
    refuse(spec.line(),
           "The operator refuses replicas with no container named \"pytorch\". Rename it.");
  }
  Replicas replicas{.count = spec["replicas"].number(1),
                    .gpus = read_gpus((*container)["resources"], 0),
                    .line = spec.line()};
  spec.allow_only({"replicas", "restartPolicy", "template"});
  for (const Field& port : (*container)["ports"].items()) {
    if (port["name"].text() == "pytorchjob-port")
      replicas.port = port["containerPort"].number(replicas.port);
  }
  read_process(*container, replicas);
  return replicas;
}

Variables read_elastic_policy(const Field& spec, const PyTorchJob& job) {
  const Field policy = spec["elasticPolicy"];
  if (job.workers.line == 0) {
    refuse(policy.line(),
           "The operator refuses an elasticPolicy without Worker replicas. Add them.");
  }
  if (policy["nProcPerNode"] && spec["nprocPerNode"]) {
    refuse(policy["nProcPerNode"].line(),
           "The operator refuses nProcPerNode beside spec.nprocPerNode. Keep the latter.");
  }
  Variables env;
  if (policy["minReplicas"] || policy["maxReplicas"]) {
    // A bound that is left out equals the other.
    const int most = policy["maxReplicas"].number(policy["minReplicas"].number(0));
    env["PET_NNODES"] = fmt::format("{}:{}", policy["minReplicas"].number(most), most);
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

void read_pytorch_job(const Field& root, Manifest& manifest) {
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
  if (spec["elasticPolicy"]) job.elastic = read_elastic_policy(spec, job);
  if (job.elastic && job.master.count > 0) {
    manifest.doubt =
        "An elasticPolicy counts only Workers, so the job may go on with a pod left out.";
  }
  manifest.pods = pods_of(job);
}

void read_job_set(const Field& root, Manifest& manifest) {
  const std::string name = read_name(root["metadata"]["name"]);
  const std::vector<Field> groups = root["spec"]["replicatedJobs"].items();
  if (groups.size() > 16) cannot_tell(root.line(), "The JobSet has more than 16 replicatedJobs.");
  for (const Field& group : groups) {
    const Field spec = group["template"]["spec"];
    const std::vector<Field> containers = containers_of(spec);
    if (containers.empty())
      refuse(group.line(), "Kubernetes refuses a pod without a container. Add one.");
    const Field& container = *std::ranges::max_element(
        containers, {}, [](const Field& each) { return read_gpus(each["resources"], 0); });
    const int at_once = spec["parallelism"].number(1);
    Replicas replicas{.count = std::min(at_once, spec["completions"].number(at_once)),
                      .gpus = read_gpus(container["resources"], 0),
                      .line = group.line()};
    read_process(container, replicas);
    const std::string prefix = fmt::format("{}-{}", name, group["name"].text().substr(0, 63));
    for (int job = 0, jobs = group["replicas"].number(1); job < jobs; ++job) {
      add_indexed_pods(fmt::format("{}-{}", prefix, job), replicas, manifest.pods);
    }
  }
  if (manifest.pods.empty())
    refuse(root.line(), "The JobSet has no pods under spec.replicatedJobs.");
}

/// What a TrainJob's runtime gives it. One that is not in the file is taken to be Kubeflow's own.
Field read_runtime(const Field& reference, const std::vector<Object>& objects, Replicas& replicas) {
  const std::string name = reference.text();
  for (const auto& [kind, object] : objects) {
    if (!kind.ends_with("TrainingRuntime") || object["metadata"]["name"].text() != name) continue;
    const Field policy = object["spec"]["mlPolicy"];
    const std::vector<std::pair<std::string, int>> keys = policy.keys();
    if (std::ranges::count(keys, "torch", &std::pair<std::string, int>::first) == 0) {
      cannot_tell(reference.line(),
                  "The runtime {} has no torch policy, the one that is simulated.", name);
    }
    for (const Field& group : object["spec"]["template"]["spec"]["replicatedJobs"].items()) {
      if (group["name"].text() != "node") continue;
      for (const Field& container :
           group["template"]["spec"]["template"]["spec"]["containers"].items()) {
        if (container["name"].text() != "node") continue;
        replicas.gpus = read_gpus(container["resources"], 0);
        read_process(container, replicas);
        return policy;
      }
    }
    return policy;
  }
  if (!name.starts_with("torch-")) {
    cannot_tell(reference.line(),
                "What the runtime \"{}\" starts cannot be known. Add its document to this file.",
                name);
  }
  return {std::nullopt, "mlPolicy"};
}

void read_train_job(const Field& root, const std::vector<Object>& objects, Manifest& manifest) {
  const std::string name = read_name(root["metadata"]["name"]);
  const Field reference = root["spec"]["runtimeRef"]["name"];
  if (!reference)
    refuse(root.line(), "Kubernetes refuses a TrainJob without spec.runtimeRef.name. Add it.");
  const Field trainer = root["spec"]["trainer"];
  Replicas replicas{.gpus = 0, .line = trainer ? trainer.line() : root.line()};
  const Field policy = read_runtime(reference, objects, replicas);
  replicas.count = trainer["numNodes"].number(policy["numNodes"].number(1));
  if (replicas.count == 0) refuse(replicas.line, "The TrainJob has no nodes. Raise numNodes.");
  replicas.gpus = read_gpus(trainer["resourcesPerNode"], *replicas.gpus);
  read_process(trainer, replicas);

  std::string workers =
      trainer["numProcPerNode"].text(policy["torch"]["numProcPerNode"].text("auto"));
  if (workers == "cpu" || (workers == "auto" && replicas.gpus == 0)) {
    const Field resources = trainer["resourcesPerNode"];
    const std::string cpus = resources["limits"]["cpu"].text(resources["requests"]["cpu"].text());
    if (lockstep::internal::parse_integer(cpus) > 0) workers = cpus;
  }
  const Variables own = {{"PET_NNODES", std::to_string(replicas.count)},
                         {"PET_NPROC_PER_NODE", workers},
                         {"PET_MASTER_ADDR", fmt::format("{0}-node-0-0.{0}", name)},
                         {"PET_MASTER_PORT", "29500"}};
  for (const Field& variable : trainer["env"].items()) {
    const std::string given = variable["name"].text();
    if (!own.contains(given) && given != "PET_NODE_RANK") continue;
    refuse(variable.line(), "The controller refuses a TrainJob that sets {}. Remove it.", given);
  }
  for (const auto& [variable, value] : own) replicas.env[variable] = value;
  replicas.index_variables.emplace_back("PET_NODE_RANK");
  add_indexed_pods(name + "-node-0", replicas, manifest.pods);
}

}  // namespace

Manifest read_manifest(const std::string& text, Surroundings& world) {
  world.budget.spend(30 * std::ssize(text), 0);
  const std::vector<Object> objects = read_objects(with_given(text, world));
  for (const auto& [kind, object] : objects) {
    if (kind != "ConfigMap") continue;
    for (const auto& [name, value] : object["data"].texts()) {
      world.budget.spend(100 + std::ssize(value.text()), value.line());
      world.files.write(name, value.text(), /*append=*/false, value.line() + 1);
    }
  }
  const auto [kind, root] = find_job(objects);
  Manifest manifest{.kind = kind};
  if (manifest.kind == "PyTorchJob") {
    read_pytorch_job(root, manifest);
  } else if (manifest.kind == "JobSet") {
    read_job_set(root, manifest);
  } else {
    read_train_job(root, objects, manifest);
  }
  return manifest;
}

}  // namespace lockstep::test::launchers
