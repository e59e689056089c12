// For tests: the dumps that PyTorch would write for a job, laid out as its FlightRecorder does.
//
//   FakeJob job(2);
//   job.call({0}, {.state = "scheduled"});
//   EXPECT_EQ(job.explain().outcome, Outcome::kDeadlock);
#pragma once

#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/TraceUtils.h>

#include "lockstep/mocks/flight_recorder/internal/dump_reader.h"
#include "lockstep/mocks/flight_recorder/internal/explain.h"

namespace lockstep::test::internal::recorder {

using Shapes = std::vector<std::vector<int64_t>>;

struct FakeCall {
  std::string name = "all_reduce";
  std::string group = "0";
  Shapes inputs = {{8}};
  std::optional<Shapes> outputs;  ///< By default like the inputs.
  std::string dtype = "Float";
  std::string state = "completed";
  int line = 10;
  bool continues_batch = false;
};

inline c10::IValue to_ivalue(const nlohmann::json& json) {
  if (json.is_object()) {
    c10::impl::GenericDict dictionary(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& [key, value] : json.items()) dictionary.insert(key, to_ivalue(value));
    return dictionary;
  }
  if (json.is_array()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const auto& item : json) list.push_back(to_ivalue(item));
    return list;
  }
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  return json.is_null() ? c10::IValue() : c10::IValue(json.get<int64_t>());
}

/// By the function that writes the real ones.
inline std::string pickled(const nlohmann::json& json) { return c10d::pickle_str(to_ivalue(json)); }

class FakeJob {
 public:
  static constexpr Time kStart{std::chrono::seconds(1'750'000'000)};

  explicit FakeJob(int size, std::string backend = "nccl", const std::string& world = "0")
      : all(size), clocks(size), backend_(std::move(backend)), rings_(size) {
    std::iota(all.begin(), all.end(), 0);
    add_group(world, all, world == "0" ? "default_pg" : "");
  }

  void add_group(const std::string& name, const std::vector<int>& ranks,
                 const std::string& description = "undefined") {
    for (const int rank : ranks) {
      auto& groups = rings_[rank].groups;
      groups.emplace(name, Group{std::ssize(groups), description, ranks});
    }
  }

  /// A millisecond after the one before.
  void call(const std::vector<int>& ranks, const FakeCall& call = {}) {
    now += std::chrono::milliseconds(1);
    for (const int rank : ranks) record(rank, call);
  }

  void repeat(int times, const FakeCall& each = {}) {
    for (int i = 0; i < times; ++i) call(all, each);
  }

  nlohmann::json json_of(int rank) const {
    const Ring& ring = rings_[rank];
    const auto kept = std::min<ptrdiff_t>(std::ssize(ring.entries), ring_size);
    nlohmann::json dump{{"version", "2.10"},
                        {"comm_lib_version", backend_ == "nccl" ? "2.27.5" : ""},
                        {"pg_status", nlohmann::json::object()},
                        {"entries", std::vector(ring.entries.end() - kept, ring.entries.end())}};
    for (const auto& [name, group] : ring.groups) {
      dump["pg_config"][name] = {
          {"name", name}, {"desc", group.description}, {"ranks", fmt::format("{}", group.ranks)}};
      if (group.last_enqueued == 0) continue;
      dump["pg_status"][std::to_string(group.id)]["last_enqueued_collective"] = group.last_enqueued;
    }
    return dump;
  }

  Dump dump_of(int rank) const {
    const nlohmann::json json = json_of(rank);
    Dump dump = DumpReader().read(as_json ? json.dump() : pickled(json));
    dump.file = fmt::format("{}_{}", backend_, rank);
    dump.rank = rank;
    dump.written = now + written_after;
    return dump;
  }

  std::vector<Dump> dumps_of(const std::vector<int>& ranks) const {
    std::vector<Dump> dumps;
    dumps.reserve(ranks.size());
    for (const int rank : ranks) dumps.push_back(dump_of(rank));
    return dumps;
  }

  Report explain() const { return recorder::explain(dumps_of(all)); }

  std::vector<int> all;
  std::vector<std::chrono::seconds> clocks;  ///< How far each rank's is ahead.
  Time now = kStart;
  std::chrono::seconds written_after{601};  ///< The timeout is 600 s.
  int ring_size = 2000;
  bool as_json = false;

 private:
  struct Group {
    int64_t id = 0;
    std::string description;
    std::vector<int> ranks;
    int64_t collectives = 0;
    int64_t transfers = 0;
    int64_t last_enqueued = 0;
  };
  struct Ring {
    std::map<std::string, Group> groups;
    std::vector<nlohmann::json> entries;
  };

  void record(int rank, const FakeCall& call) {
    using nlohmann::json;
    Ring& ring = rings_[rank];
    Group& group = ring.groups.at(call.group);
    const bool transfers = call.name.starts_with("send") || call.name.starts_with("recv");
    if (!call.continues_batch)
      group.last_enqueued = ++(transfers ? group.transfers : group.collectives);
    const Shapes outputs = call.outputs.value_or(call.inputs);
    const int64_t created = (now + clocks[rank]).time_since_epoch().count();
    const bool completed = call.state == "completed" && backend_ != "gloo";
    ring.entries.push_back(
        {{"record_id", ring.entries.size()},
         {"pg_id", group.id},
         {"process_group", json::array({call.group, group.description})},
         {"collective_seq_id", group.collectives},
         {"p2p_seq_id", group.transfers},
         {"is_p2p", transfers},
         {"profiling_name", backend_ + ":" + call.name},
         {"input_sizes", call.inputs},
         {"output_sizes", outputs},
         {"input_dtypes", std::vector(call.inputs.size(), call.dtype)},
         {"output_dtypes", std::vector(outputs.size(), call.dtype)},
         {"state", completed || backend_ != "gloo" ? call.state : "scheduled"},
         {"retired", completed || backend_ == "gloo"},
         {"time_created_ns", created},
         {"time_discovered_completed_ns", completed ? json(created + 1000) : json()},
         {"timeout_ms", 600'000},
         {"frames",
          json::array({{{"filename", "/env/lib/python3.12/site-packages/torch/distributed/c.py"},
                        {"line", 2900}},
                       {{"filename", "/home/ada/train.py"}, {"line", call.line}}})}});
  }

  std::string backend_;
  std::vector<Ring> rings_;
};

}  // namespace lockstep::test::internal::recorder
