#include "lockstep/framework/trainer/internal/settings.h"

#include <cmath>

#include "lockstep/framework/callbacks/early_stopping.h"
#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/callbacks/model_summary.h"
#include "lockstep/framework/callbacks/progress_bar.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/loggers/csv_logger.h"
#include "lockstep/framework/plan/resolve.h"

namespace lockstep::internal {
namespace {

void at_least(int64_t least, std::string_view option, int64_t value) {
  require(value >= least, option, value, fmt::format("at least {}", least));
}

void check_count(std::string_view option, const BatchCount& count) {
  if (const auto* fraction = std::get_if<double>(&count.value)) {
    require(*fraction >= 0 && *fraction <= 1, option, *fraction,
            "a whole number, or a fraction from 0.0 to 1.0");
  } else {
    at_least(0, option, std::get<int64_t>(count.value));
  }
}

void check_ranges(const TrainerOptions& options) {
  at_least(-1, "max_epochs", options.max_epochs.value_or(0));
  at_least(-1, "max_steps", options.max_steps.value_or(0));
  at_least(0, "min_epochs", options.min_epochs);
  at_least(0, "min_steps", options.min_steps);
  check_count("limit_train_batches", options.limit_train_batches);
  check_count("limit_val_batches", options.limit_val_batches);
  check_count("limit_test_batches", options.limit_test_batches);
  check_count("limit_predict_batches", options.limit_predict_batches);
  check_count("val_check_interval", options.val_check_interval);
  require(!is_zero(options.val_check_interval), "val_check_interval", 0, "above 0");
  at_least(1, "check_val_every_n_epoch", options.check_val_every_n_epoch.value_or(1));
  if (!options.check_val_every_n_epoch &&
      std::holds_alternative<double>(options.val_check_interval.value)) {
    throw MisconfigurationError(
        "Without check_val_every_n_epoch, val_check_interval must be a whole number of batches.");
  }
  at_least(-1, "num_sanity_val_steps", options.num_sanity_val_steps);
  at_least(1, "accumulate_grad_batches", options.accumulate_grad_batches);
  require(options.gradient_clip_val >= 0, "gradient_clip_val", options.gradient_clip_val,
          "at least 0");
  at_least(0, "fast_dev_run", options.fast_dev_run);
  at_least(1, "log_every_n_steps", options.log_every_n_steps);
  if (std::ranges::count(options.callbacks, nullptr) > 0) {
    throw MisconfigurationError("callbacks holds a null pointer.");
  }
}

template <typename T>
void add_default(TrainerOptions& options, bool enabled, std::string_view option) {
  const bool given = !callbacks_of_type<T>(options).empty();
  if (given && !enabled) {
    throw MisconfigurationError(
        fmt::format("{} is false, but callbacks has such a callback. Remove one.", option));
  }
  if (enabled && !given) options.callbacks.push_back(std::make_shared<T>());
}

void apply_fast_dev_run(TrainerOptions& options) {
  for (BatchCount* limit : {&options.limit_train_batches, &options.limit_val_batches,
                            &options.limit_test_batches, &options.limit_predict_batches}) {
    *limit = options.fast_dev_run;
  }
  options.max_epochs = 1;
  options.max_steps.reset();
  options.val_check_interval = 1.0;
  options.check_val_every_n_epoch = 1;
  options.num_sanity_val_steps = 0;
  options.logger = false;
  std::erase_if(options.callbacks, [](const CallbackPtr& callback) {
    return std::dynamic_pointer_cast<ModelCheckpoint>(callback) ||
           std::dynamic_pointer_cast<EarlyStopping>(callback);
  });
}

std::string name_of(PrecisionKind kind) {
  constexpr std::array kNames{"32", "64", "bf16-mixed", "16-mixed"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace

TrainerOptions settle(TrainerOptions options) {
  check_ranges(options);
  if (options.max_steps == -1) options.max_steps.reset();
  if (!options.max_steps && !options.max_epochs) options.max_epochs = 1000;
  if (options.max_epochs == -1) options.max_epochs.reset();

  add_default<ModelSummary>(options, options.enable_model_summary, "enable_model_summary");
  add_default<ProgressBar>(options, options.enable_progress_bar, "enable_progress_bar");
  add_default<ModelCheckpoint>(options, options.enable_checkpointing, "enable_checkpointing");
  if (options.fast_dev_run > 0) apply_fast_dev_run(options);
  std::ranges::stable_sort(options.callbacks, {}, &Callback::turn);
  if (options.logger.enabled && !options.logger.object) {
    options.logger = std::make_shared<CsvLogger>();
  }
  return options;
}

Plan resolve_plan(const TrainerOptions& options) {
  Request request{.accelerator = options.accelerator.name,
                  .devices = options.devices,
                  .gpus = options.gpus,
                  .num_nodes = options.num_nodes,
                  .strategy = options.strategy.options.name,
                  .precision = options.precision.name,
                  .environment = options.environment};
  if (const auto& own = options.accelerator.object) {
    request.accelerator = own->kind() == AcceleratorKind::kGpu ? "gpu" : "cpu";
  }
  if (const auto& own = options.strategy.object) request.own_strategy = own->kind();
  if (const auto& own = options.precision.object) request.precision = name_of(own->kind());
  return resolve(request, current_host());
}

std::optional<int64_t> batches_in(const BatchCount& count, std::optional<int64_t> total,
                                  std::string_view option) {
  if (const auto* whole = std::get_if<int64_t>(&count.value)) {
    return std::min(*whole, total.value_or(*whole));
  }
  const double fraction = std::get<double>(count.value);
  if (fraction == 0) return 0;
  if (fraction == 1) return total;
  if (!total) {
    throw MisconfigurationError(fmt::format(
        "{} is {}, but a stream's length is unknown. Give a number of batches.", option, fraction));
  }
  // 0.29 of 100 is 29, although the product falls just short of it.
  const auto batches = static_cast<int64_t>(fraction * static_cast<double>(*total) + 1e-9);
  return std::min(std::max<int64_t>(batches, 1), *total);
}

bool minimum_reached(const TrainerOptions& options, const Progress& position) {
  return position.epoch + (position.epoch_finished ? 1 : 0) >= options.min_epochs &&
         position.global_step >= options.min_steps;
}

bool is_zero(const BatchCount& count) {
  return std::visit([](auto number) { return number == 0; }, count.value);
}

}  // namespace lockstep::internal
