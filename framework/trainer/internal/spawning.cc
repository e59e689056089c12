#include "lockstep/framework/trainer/internal/spawning.h"

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"

namespace lockstep::internal {
namespace {

State make_handover(Call& job) {
  State state;
  state.set("state_dict", state_dict(job.module()));
  state.set("generators", save_generators({}));
  state.set("loops", state_of_loops(job));
  state.set("logged", job.logs().state_dict());
  state.set("callbacks", state_of_callbacks(job));
  state.set("precision", job.precision().state_dict());
  const auto& folders = job.setup().log_dirs();
  state.set("log_dirs", std::vector<std::string>(folders.begin(), folders.end()));
  return state;
}

State load_handover(Call& job, const std::string& bytes) {
  const State state(from_bytes(bytes));
  job.precision().convert_module(job.module());
  load_state_dict(job.module(), state.get<State>("state_dict"));
  load_generators(state.get<State>("generators"), {});
  job.state().position = read_position(state);
  job.state().fit.identity = FitIdentity::saved_in(state.get<State>("loops"));
  job.logs().load_state_dict(state.get<State>("logged"));
  restore_callbacks(job, state);
  job.precision().load_state_dict(state.get<State>("precision"));
  const auto folders = state.get_list<std::string>("log_dirs");
  job.setup().adopt_log_dirs({folders.begin(), folders.end()});
  return state;
}

}  // namespace

State run_in_workers(Call& job, const std::function<State()>& work) {
  const bool fits = job.stage() == Stage::kFit;
  const auto in_worker = [&](const std::string& input) {
    std::string output;
    job.setup().as_worker([&] {
      load_handover(job, input);
      const State result = work();
      State state = make_handover(job);
      state.set("result", result);
      if (fits) state.set("for_checkpoint", gather_job_state(job, {}));
      if (job.local_rank() == 0) output = to_bytes(state.value());
    });
    return output;
  };
  for (const Warning& warning : job.plan().warnings) current_host().warn(warning);
  const auto input = [&] { return to_bytes(make_handover(job).value()); };
  const State state =
      load_handover(job, current_host().spawn({job.setup().workers(), input, in_worker}));
  if (fits) job.state().from_workers = state.get<State>("for_checkpoint");
  return state.get<State>("result");
}

}  // namespace lockstep::internal
