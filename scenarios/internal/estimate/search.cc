#include "lockstep/scenarios/internal/estimate/search.h"

#include <cmath>
#include <numeric>

#include "lockstep/scenarios/internal/data.h"
#include "lockstep/scenarios/internal/estimate/summary.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/forked_workers.h"
#include "lockstep/scenarios/internal/model.h"
#include "lockstep/scenarios/internal/options.h"
#include "lockstep/scenarios/internal/report_json.h"

namespace lockstep::test::internal {
namespace {

constexpr size_t kMostListed = 10;
/// Deeper pipelines are not tried once one is this much slower than the best layout.
constexpr double kHopeless = 1.15;

std::vector<int> divisors(int number) {
  std::vector<int> all;
  for (int each = 1; each <= number; ++each) {
    if (number % each == 0) all.push_back(each);
  }
  return all;
}

template <typename Amount>
std::vector<Share<Amount>> shares_from(const Json& json) {
  std::vector<Share<Amount>> shares;
  for (const auto& [name, amount] : json.items()) shares.push_back({name, amount});
  return shares;
}

/// What a worker has found, over what all layouts have alike.
Estimate layout_from(const Json& json, Estimate layout) {
  layout.strategy = strategy_of(json["strategy"]);
  layout.recompute = recompute_of(json);
  layout.seconds = shares_from<double>(json["seconds"]);
  layout.bytes = shares_from<int64_t>(json["bytes"]);
  take(json, "batch_size", layout.batch_size);
  take(json, "fits", layout.fits);
  take(json, "step_seconds", layout.step_seconds);
  take(json, "tokens_per_second", layout.tokens_per_second);
  take(json, "mfu", layout.mfu);
  take(json, "peak_allocated_bytes", layout.peak_allocated_bytes);
  take(json, "peak_reserved_bytes", layout.peak_reserved_bytes);
  take(json, "needed_bytes", layout.needed_bytes);
  take(json, "peak_rank", layout.peak_rank);
  take(json, "peak_moment", layout.peak_moment);
  return layout;
}

auto sizes_of(const StrategyOptions& mesh) {
  return std::tuple(mesh.name, mesh.replicate, mesh.shard, mesh.tensor, mesh.pipeline,
                    mesh.shard == 1 ? std::nullopt : mesh.stage, mesh.microbatches.value_or(1),
                    mesh.balance);
}

class LayoutSearch {
 public:
  LayoutSearch(const Document& document, const Estimate& given)
      : document_(document), given_(given), shape_(check_model(document).transformer) {
    const Json& counts = document.root["cluster"]["gpus_per_node"];
    per_node_ = std::gcd(counts.front().get<int>(), given.gpus);
    const double tokens = given.tokens_per_second * given.step_seconds;
    const auto length = static_cast<double>(shape_ ? sequence_of(document) : 1);
    const double batches = section(document.root, "trainer").value("accumulate_grad_batches", 1.0);
    global_batch_ = std::llround(tokens / length / batches);
  }

  /// Why the first layout that cannot run was refused, unless another has run.
  std::string refusal() const { return has_run_ ? "" : refusal_; }

  std::vector<Estimate> run() {
    ForkedWorkers workers(usable_cores(), [this](const std::string& request) {
      return to_text(best_of(Json::parse(request)));
    });
    std::vector<Estimate> found;
    double best = INFINITY;
    for (const int stages : divisors(given_.gpus)) {
      if (stages > (shape_ ? shape_->layers : 16)) break;
      const std::vector<Json> meshes = meshes_with(stages);
      double best_here = INFINITY;
      workers.search(
          std::ssize(meshes), [&](int64_t i) { return meshes[i].dump(); },
          [&](int64_t /*number*/, const Reply& reply) {
            if (reply.died) throw Error("A worker of the search has died: " + reply.text);
            const Json json = Json::parse(reply.text);
            if (refusal_.empty() && json.is_string()) refusal_ = json.get<std::string>();
            has_run_ = has_run_ || !json.is_string();
            if (!json.is_object()) return false;
            best_here =
                std::min(best_here, found.emplace_back(layout_from(json, given_)).step_seconds);
            return false;
          });
      if (std::isfinite(best_here) && best_here > kHopeless * best) break;
      best = std::min(best, best_here);
    }
    const auto is_given = [&](const Estimate& each) {
      return each.batch_size == given_.batch_size && each.recompute == given_.recompute &&
             sizes_of(each.strategy) == sizes_of(given_.strategy);
    };
    if (given_.fits && std::ranges::none_of(found, is_given)) found.push_back(given_);
    std::ranges::stable_sort(found, {}, &Estimate::step_seconds);
    found.resize(std::min(found.size(), kMostListed));
    return found;
  }

 private:
  std::vector<Json> meshes_with(int stages) const {
    std::vector<Json> meshes;
    for (const int tensor : divisors(shape_ ? per_node_ : 1)) {
      if (given_.gpus / stages % tensor != 0 || (shape_ && shape_->kv_heads % tensor != 0))
        continue;
      const int data = given_.gpus / stages / tensor;
      if (global_batch_ % data != 0 || global_batch_ / data < stages) continue;
      const auto add = [&](int shard, int stage) {
        meshes.push_back({{"name", "mesh"},
                          {"replicate", data / shard},
                          {"shard", shard},
                          {"tensor", tensor},
                          {"pipeline", stages},
                          {"stage", stage}});
      };
      add(data, 1);
      // A pipeline would gather its units again for each microbatch.
      if (data == 1 || stages > 1) continue;
      add(data, 3);
      const int within_node = per_node_ / tensor;
      if (within_node > 1 && within_node < data) add(within_node, 3);
    }
    return meshes;
  }

  /// Throws Error if the model cannot be laid out so.
  Estimate attempt(const Json& strategy, int64_t batch_size, Recompute how) const {
    Document changed = document_;
    changed.root["trainer"]["strategy"] = strategy;
    changed.root["data"]["batch_size"] = batch_size;
    changed.root["model"]["recompute"] = word_for(how);
    if (how == Recompute::kNone) changed.root["model"].erase("recompute");
    return summarize(changed, record(changed, Coverage::kShort), /*with_timeline=*/false);
  }

  /// Larger microbatches are tried while they pay, each with the least recomputation that fits.
  /// Null if none fits, and the reason as text if none can run.
  Json best_of(Json strategy) const {
    const int64_t batch_size =
        global_batch_ / (strategy["replicate"].get<int>() * strategy["shard"].get<int>());
    std::optional<Estimate> best;
    Json otherwise = "";
    int least = 0;
    for (int64_t size = 1; size <= batch_size; size *= 2) {
      while (batch_size % size != 0) ++size;
      if (batch_size / size < strategy["pipeline"]) break;
      strategy["microbatches"] = batch_size / size;
      std::optional<Estimate> tried;
      try {
        for (; least <= static_cast<int>(Recompute::kFull); ++least) {
          tried = attempt(strategy, batch_size, static_cast<Recompute>(least));
          otherwise = nullptr;
          if (tried->fits || !could_fit(*tried)) break;
        }
      } catch (const Error& error) {
        // A batch norm needs more than one sample, and manual optimization the whole batch.
        if (otherwise.is_string()) otherwise = error.what();
        continue;
      }
      if (!tried || !tried->fits || (best && tried->step_seconds > 0.99 * best->step_seconds))
        break;
      best = tried;
    }
    return best ? estimate_json(*best) : otherwise;
  }

  /// Without any activations.
  static bool could_fit(const Estimate& tried) {
    const auto activations = std::ranges::find(tried.bytes, "activations", &Share<int64_t>::name);
    return tried.peak_allocated_bytes - activations->amount < tried.gpu_memory_bytes;
  }

  const Document& document_;
  const Estimate& given_;
  std::optional<TransformerShape> shape_;
  std::string refusal_;
  bool has_run_ = false;
  int per_node_ = 1;
  int64_t global_batch_ = 0;  ///< Of one of a step's accumulated batches.
};

}  // namespace

void search_layouts(const Document& document, Estimate& given) {
  if (section(document.root, "model").contains("registered") && !document.root.contains("data"))
    document.refuse("model", "a search changes data.batch_size, so it needs a data section.");
  LayoutSearch search(document, given);
  given.layouts = search.run();
  if (!search.refusal().empty())
    given.warnings.push_back("The search can run none of its meshes. " + search.refusal());
}

}  // namespace lockstep::test::internal
