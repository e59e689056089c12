#include "lockstep/framework/checkpoint/internal/fit.h"

#include <fnmatch.h>

#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"

namespace lockstep::internal {
namespace {

using Names = std::map<std::string, std::string>;

/// For each name, the first that the same tensor has.
Names first_names(const torch::nn::Module& module) {
  using Place = std::tuple<const void*, int64_t, std::vector<int64_t>, std::vector<int64_t>>;
  std::map<Place, std::string> seen;
  Names first;
  for (const auto& [name, tensor] : named_tensors(module)) {
    Place place{tensor.unsafeGetTensorImpl(), 0, {}, {}};
    if (tensor.has_storage() && tensor.storage().data() != nullptr && tensor.numel() > 0 &&
        tensor.is_non_overlapping_and_dense()) {
      place = {tensor.storage().data(), tensor.storage_offset(), tensor.sizes().vec(),
               tensor.strides().vec()};
    }
    first[name] = seen.emplace(place, name).first->second;
  }
  return first;
}

std::optional<std::string> misfit(const StoredTensor& saved, const Part& part, bool is_real) {
  if (saved.shape != part.whole) {
    return fmt::format("has shape {}, but the module's has {}", saved.shape, part.whole);
  }
  if (is_real && (saved.dtype == at::kChar || saved.dtype == at::kByte)) {
    return "is quantized to 8-bit integers, but the module's is not";
  }
  return std::nullopt;
}

/// A tensor without storage is read when it is placed, and only as far as the rank needs it.
bool is_read_later(const HeldTensor& held, const StoredTensor& saved) {
  return hollow_of(held.values) != nullptr && !saved.values.defined();
}

std::string hint_at_prefix(const LoadReport& report, const LoadOptions& options) {
  if (report.missing.empty()) return "";
  const std::string& wanted = report.missing.front();
  for (const std::string& name : report.unexpected) {
    if (name.ends_with("." + wanted) && options.prefix.empty() && !options.rename) {
      return fmt::format(" The file's names begin with \"{}\": give that as the prefix.",
                         name.substr(0, name.size() - wanted.size()));
    }
    if (wanted.ends_with("." + name)) {
      return fmt::format(" The file seems to be for the submodule {}: load it into that.",
                         wanted.substr(0, wanted.size() - name.size() - 1));
    }
  }
  return "";
}

}  // namespace

std::vector<std::pair<std::string, std::string>> offered_names(const WeightsSource& source,
                                                               const LoadOptions& options) {
  const std::string prefix = dotted(options.prefix);
  const auto new_name = [&](const std::string& saved) -> std::string {
    if (!saved.starts_with(prefix)) return "";
    const std::string name = saved.substr(prefix.size());
    return options.rename ? options.rename(name) : name;
  };
  for (const auto& [saved, refusal] : source.unreadable) {
    if (!new_name(saved).empty()) throw CheckpointError(refusal);
  }
  std::vector<std::pair<std::string, std::string>> offered;
  Names taken;
  for (const std::string& saved : source.names()) {
    const std::string name = new_name(saved);
    if (name.empty()) continue;
    if (!taken.emplace(name, saved).second) {
      throw CheckpointError(
          fmt::format("rename gives the name {} to both {} and {}.", name, taken[name], saved));
    }
    offered.emplace_back(name, saved);
  }
  if (offered.empty() && !prefix.empty() && !source.names().empty()) {
    throw CheckpointError(fmt::format("No name begins with the prefix \"{}\". The first is {}.",
                                      prefix, source.names().front()));
  }
  return offered;
}

WeightsMatch match_weights(const torch::nn::Module& module, const std::vector<HeldTensor>& held,
                           WeightsSourcePtr source, const LoadOptions& options) {
  WeightsMatch match{.source = std::move(source)};
  const WeightsSource& saved = *match.source;
  const auto listed = offered_names(saved, options);
  Names offered(listed.begin(), listed.end());
  const Names first = first_names(module);
  const auto tensor_of = [&](const std::string& name) {
    return first.contains(name) ? first.at(name) : name;
  };
  const auto is_optional = [&](const std::string& name) {
    return std::ranges::any_of(options.optional, [&](const std::string& pattern) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    });
  };
  std::set<std::string> real;
  for (const auto& parameter : module.named_parameters()) {
    if (parameter.value().is_floating_point()) real.insert(parameter.key());
  }

  Names given;  // For each tensor, the first of its names that the source has.
  std::vector<std::string> absent;
  for (const HeldTensor& each : held) {
    const auto found = offered.extract(each.name);
    if (!found) {
      absent.push_back(each.name);
    } else if (auto why = misfit(saved.at(found.mapped()), each.part, real.contains(each.name))) {
      match.report.mismatched.push_back({each.name, std::move(*why)});
    } else {
      match.names[each.name] = found.mapped();
      const auto [earlier, is_first] = given.emplace(tensor_of(each.name), each.name);
      if (!is_first &&
          !saved.at(found.mapped()).is_tied_to(saved.at(match.names[earlier->second]))) {
        match.untied.emplace_back(earlier->second, each.name);
      }
    }
  }
  for (const std::string& name : absent) {
    if (given.contains(tensor_of(name))) {
      match.names[name] = match.names[given[tensor_of(name)]];
    } else if (!is_optional(name)) {
      match.report.missing.push_back(name);
    }
  }
  for (const auto& [name, saved_as] : offered) {
    const StoredTensor& extra = saved.at(saved_as);
    // A second name in a file, as for an output layer that the module has no name for.
    const auto is_same = [&](const auto& used) { return extra.is_tied_to(saved.at(used.second)); };
    if (is_optional(name) ||
        (!extra.values.defined() && std::ranges::any_of(match.names, is_same))) {
      continue;
    }
    match.report.unexpected.push_back(name);
  }
  if (options.strict && !match.report.empty()) {
    throw CheckpointError(fmt::format("The weights do not fit: {}.{}", match.report.summary(),
                                      hint_at_prefix(match.report, options)));
  }
  return match;
}

void WeightsMatch::verify(const std::vector<HeldTensor>& held) const {
  for (const HeldTensor& each : held) {
    if (!names.contains(each.name)) continue;
    const std::string& name = names.at(each.name);
    if (!is_read_later(each, source->at(name))) source->at(name).verify(each.part);
    for (const auto& [one, other] : untied) {
      if (other != each.name) continue;
      for (const Part& chunk : chunks_of(each.part, at::kDouble)) {
        const auto values = [&](const std::string& of) {
          return source->read(names.at(of), chunk).to(at::kComplexDouble);
        };
        if (at::allclose(values(one), values(other), 0, 0, /*equal_nan=*/true)) continue;
        throw CheckpointError(fmt::format(
            "{} and {} are one tensor in the module, but have different values in the file. "
            "Untie them, or drop one by renaming it to \"\".",
            one, other));
      }
    }
  }
}

void WeightsMatch::fill(const std::vector<HeldTensor>& held) const {
  for (const HeldTensor& each : held) {
    if (!names.contains(each.name)) continue;
    const std::string& name = names.at(each.name);
    if (!is_read_later(each, source->at(name))) {
      if (Hollow* hollow = hollow_of(each.values))
        *hollow = hollow_zeros(each.values.scalar_type());
      fill_in(each.values);
      source->at(name).read_into(each.part, each.values);
      continue;
    }
    *hollow_of(each.values) = {
        [from = source, name, dtype = each.values.scalar_type()](
            const Part& part, uint64_t /*seed*/) { return from->read(name, part).to(dtype); }};
  }
}

std::vector<HeldTensor> whole_tensors(const torch::nn::Module& module) {
  std::vector<HeldTensor> held;
  for (const auto& [name, tensor] : named_tensors(module)) {
    held.push_back({name, Part::all_of(tensor.sizes()), tensor.detach()});
  }
  return held;
}

void check_state_dict(const torch::nn::Module& module, const State& weights) {
  match_weights(module, whole_tensors(module), std::make_shared<WeightsSource>(weights),
                {.optional = {}});
}

}  // namespace lockstep::internal
