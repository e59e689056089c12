#include "lockstep/framework/strategies/internal/mesh/step_results.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

namespace lockstep::internal {
namespace {

constexpr std::string_view kStepResults = "loss and logged values";

void visit_options(auto& options, const auto& visit) {
  visit("on_step", options.on_step);
  visit("on_epoch", options.on_epoch);
  visit("sync_dist", options.sync_dist);
  visit("batch_size", options.batch_size);
  visit("prog_bar", options.prog_bar);
  visit("logger", options.logger);
  visit("rank_zero_only", options.rank_zero_only);
}

State encode(const LoggedCall& call) {
  State state;
  state.set("name", call.name);
  state.set("reduce_fx", static_cast<int64_t>(call.options.reduce_fx));
  visit_options(call.options,
                [&](const char* key, const auto& value) { state.set(key, c10::IValue(value)); });
  return state;
}

LoggedCall decode(const State& state, const at::Tensor& value) {
  LoggedCall call{state.get<std::string>("name"), value};
  call.options.reduce_fx = static_cast<LogReduction>(state.get<int64_t>("reduce_fx"));
  visit_options(call.options, [&]<typename T>(const char* key, T& field) {
    field = state.get<c10::IValue>(key).to<T>();
  });
  return call;
}

}  // namespace

Loss share_step_results(StepResults results, const torch::nn::Module& module, LogBook* logs,
                        const Mesh& mesh, const Pipe& pipe) {
  const int root = mesh.last_stage();
  const bool has_metrics = logs != nullptr && !metrics_in(module).empty();
  Parcel parcel{{results.loss.mean, results.loss.tokens}};
  State state;
  if (mesh.stage() == root) {
    std::vector<at::Tensor> values;
    std::vector<State> calls;
    for (const LoggedCall& call : results.logged) {
      values.push_back(call.value.to(mesh.world.device(), at::kDouble, /*non_blocking=*/true));
      calls.push_back(encode(call));
    }
    if (!values.empty()) parcel.tensors.push_back(at::stack(values));
    state.set("calls", calls);
    if (has_metrics) state.set("metrics", logs->metrics.state_dict(module));
  }
  parcel = pipe.broadcast(parcel, root, kStepResults);
  Loss loss{parcel.tensors[0], parcel.tensors[1]};
  if (logs == nullptr || (parcel.tensors.size() == 2 && !has_metrics)) return loss;

  state = State(mesh.stage_hosts.broadcast_value(state.value(), root, kStepResults, pipe.site));
  if (has_metrics && mesh.stage() != root)
    logs->metrics.restore(module, {state.get<State>("metrics")});
  RunningTotals step_values;
  const auto restore = c10::make_scope_exit([&] { logs->context.parts = nullptr; });
  logs->context.parts = &step_values;
  int64_t index = 0;
  for (const State& each : state.get_list<State>("calls")) {
    const LoggedCall call = decode(each, parcel.tensors[2][index++]);
    logs->log(call.name, call.value, call.options, mesh.data, pipe.site);
  }
  logs->join_parts(step_values, mesh.data);
  return loss;
}

}  // namespace lockstep::internal
