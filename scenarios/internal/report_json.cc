#include "lockstep/scenarios/internal/report_json.h"

#include <cmath>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

// JSON has no NaN or infinity.
Json number_json(double value) {
  if (std::isnan(value)) return "nan";
  return std::isinf(value) ? Json(value > 0 ? "inf" : "-inf") : Json(value);
}

Json rank_json(const RankReport& rank) {
  return {{"rank", rank.rank},
          {"local_rank", rank.local_rank},
          {"node_rank", rank.node_rank},
          {"host", rank.host},
          {"device", rank.device},
          {"physical_gpu", rank.physical_gpu ? Json(*rank.physical_gpu) : Json()},
          {"gpus_touched", rank.gpus_touched},
          {"barrier_devices", rank.barrier_devices},
          {"steps", rank.steps},
          {"peak_gpu_bytes", rank.peak_gpu_bytes},
          {"gpu_bytes_at_exit", rank.gpu_bytes_at_exit},
          {"weights_digest", rank.weights_digest}};
}

Json weights_json(const Report& report) {
  Json weights = Json::object();
  for (const auto& [name, tensor] : report.weights) {
    const at::Tensor flat = tensor.to(at::kDouble).contiguous();
    Json& values = weights[name] = Json::array();
    for (const double value : std::span(flat.data_ptr<double>(), flat.numel())) {
      values.push_back(number_json(value));
    }
  }
  return weights;
}

void compare(const Json& wanted, const Json& found, const std::string& path,
             std::vector<std::string>& unmet) {
  if (wanted.is_object()) {
    for (const auto& [key, value] : wanted.items()) {
      const std::string inner = path.empty() ? key : path + "." + key;
      if (found.contains(key)) {
        compare(value, found[key], inner, unmet);
      } else {
        unmet.push_back(fmt::format("{} is missing from the report", inner));
      }
    }
    return;
  }
  if (wanted.is_array() && wanted.size() == found.size() && wanted.size() > 8) {
    const size_t before = unmet.size();
    for (size_t i = 0; i < wanted.size() && unmet.size() == before; ++i) {
      compare(wanted[i], found[i], fmt::format("{}[{}]", path, i), unmet);
    }
    return;
  }
  const auto same = [](const Json& one, const Json& other) {
    if (!one.is_number_float()) return one == other;
    const auto value = one.get<double>();
    if (!std::isfinite(value) || !other.is_number()) return number_json(value) == other;
    return std::abs(value - other.get<double>()) <= 1e-6 * std::abs(value);
  };
  if (wanted.is_array() ? std::ranges::equal(wanted, found, same) : same(wanted, found)) return;
  unmet.push_back(fmt::format("{} is {}, but {} was expected", path, to_text(found),
                              to_text(wanted.is_number_float() ? number_json(wanted) : wanted)));
}

}  // namespace

Json report_json(const ScenarioResult& result, bool with_weights) {
  const Report& report = result.report;
  Json json{{"version", kReportVersion},
            {"name", result.name},
            {"file", result.file},
            {"mode", to_string(result.mode)},
            {"seed", report.seed},
            {"passed", result.passed()},
            {"unmet", result.unmet},
            {"outcome", to_string(report.outcome)},
            {"message", report.message},
            {"findings", Json::array()},
            {"world_size", report.world_size},
            {"accelerator", report.accelerator},
            {"strategy", report.strategy},
            {"backend", report.backend},
            {"environment", report.environment},
            {"main_address", report.main_address},
            {"main_port", report.main_port},
            {"restarts", report.restarts},
            {"ranks", Json::array()},
            {"metrics", Json::object()}};
  if (result.skipped) {
    json["skipped"] = *result.skipped;
    json["outcome"] = nullptr;
  }
  for (const auto& [code, ranks, message] : report.findings) {
    json["findings"].push_back({{"code", code}, {"ranks", ranks}, {"message", message}});
  }
  for (const RankReport& rank : report.ranks) json["ranks"].push_back(rank_json(rank));
  for (const auto& [key, value] : report.metrics) json["metrics"][key] = number_json(value);
  if (with_weights) json["weights"] = weights_json(report);
  json["virtual_seconds"] = report.virtual_seconds;
  json["trace_digest"] = report.trace_digest;
  return json;
}

std::vector<std::string> find_unmet(const Json& expect, const Json& report) {
  std::vector<std::string> unmet;
  Json fields{{"outcome", "completed"}};
  fields.update(expect);
  for (const char* key : {"message_contains", "findings", "ranks", "resumes_exactly"})
    fields.erase(key);
  for (const char* key : {"strategy", "backend", "environment"}) {
    if (fields.contains(key))
      fields[key] = lockstep::internal::lower_case(fields[key].get<std::string>());
  }
  compare(fields, report, "", unmet);

  for (const auto& [number, wanted] : section(expect, "ranks").items()) {
    const Json& ranks = report["ranks"];
    const int rank = lockstep::internal::parse_integer(number).value();
    const auto found = std::find_if(ranks.begin(), ranks.end(),
                                    [rank](const Json& each) { return each["rank"] == rank; });
    if (found == ranks.end()) {
      unmet.push_back(fmt::format("there is no rank {}", number));
    } else {
      compare(wanted, *found, "ranks." + number, unmet);
    }
  }
  const auto message = report["message"].get<std::string>();
  for (const Json& text : section(expect, "message_contains")) {
    if (message.find(text.get<std::string>()) != std::string::npos) continue;
    unmet.push_back(fmt::format("the message does not contain {}", to_text(text)));
  }
  for (const Json& code : section(expect, "findings")) {
    const Json wanted = lockstep::internal::lower_case(code.get<std::string>());
    const auto has_code = [&](const Json& finding) { return finding["code"] == wanted; };
    if (std::ranges::any_of(report["findings"], has_code)) continue;
    unmet.push_back(fmt::format("there is no finding {}", to_text(code)));
  }
  return unmet;
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

void fail_for_missed(const std::vector<Finding>& missed, const Json& expect,
                     ScenarioResult& result) {
  for (const Finding& finding : missed) {
    const auto is_its_code = [&](const Json& code) {
      return lockstep::internal::lower_case(code.get<std::string>()) == finding.code;
    };
    if (std::ranges::none_of(section(expect, "findings"), is_its_code)) {
      result.unmet.push_back(finding.message);
    }
  }
}

}  // namespace lockstep::test::internal
