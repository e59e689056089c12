// Checks the Trainer's options, and works out what they imply.
#pragma once

#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep::internal {

/// The options with fast_dev_run applied, limits without -1, the default logger and callbacks
/// added, and the callbacks in their turns. Throws MisconfigurationError.
TrainerOptions settle(TrainerOptions options);

Plan resolve_plan(const TrainerOptions& options);

/// How many of `total` batches `count` means. Unknown for all of a stream, whose other fractions
/// are refused in the name of `option`. A fraction above 0 is at least one batch.
std::optional<int64_t> batches_in(const BatchCount& count, std::optional<int64_t> total,
                                  std::string_view option);

bool is_zero(const BatchCount& count);

/// Whether min_epochs and min_steps allow a stop.
bool minimum_reached(const TrainerOptions& options, const Progress& position);

template <typename T>
std::vector<std::shared_ptr<T>> callbacks_of_type(const TrainerOptions& options) {
  std::vector<std::shared_ptr<T>> found;
  for (const CallbackPtr& callback : options.callbacks) {
    if (auto typed = std::dynamic_pointer_cast<T>(callback)) found.push_back(std::move(typed));
  }
  return found;
}

}  // namespace lockstep::internal
