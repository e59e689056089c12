#include "lockstep/framework/host/internal/call_log.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::internal {

std::string CallLog::Call::describe() const {
  std::string text = operation;
  if (sequence > 0) text += fmt::format(" #{}", sequence);
  if (in_subgroup) text += " of a subgroup";
  std::vector<std::string> notes;
  if (!purpose.empty()) notes.push_back(purpose);
  if (step >= 0) notes.push_back(fmt::format("step {}", step));
  if (!notes.empty()) text += fmt::format(" ({})", fmt::join(notes, ", "));
  if (site.line != 0) {
    text +=
        fmt::format(" at {}:{}", std::filesystem::path(site.file).filename().string(), site.line);
  }
  std::ranges::replace(text, '\n', ' ');
  return text;
}

int64_t CallLog::start(Call call) {
  const Label& label = current_label();
  call.purpose = label.purpose;
  call.site = label.site;
  call.step = step_;
  const std::scoped_lock lock(mutex_);
  call.id = last_.id + 1;
  last_ = call;
  unfinished_.push_back({std::move(call)});
  return last_.id;
}

void CallLog::queued(int64_t id, std::function<bool()> is_done) {
  const std::scoped_lock lock(mutex_);
  auto entry = std::prev(unfinished_.end());
  while (entry->call.id != id) --entry;
  if (is_done) {
    entry->is_done = std::move(is_done);
  } else {
    unfinished_.erase(entry);
  }
  // Only from the front, which keeps a collective cheap however many are under way.
  while (!unfinished_.empty() && unfinished_.front().is_done && unfinished_.front().is_done()) {
    unfinished_.pop_front();
  }
}

// NCCL never reports the end of a call that was captured into a graph, but it does of a later one.
void CallLog::forget_finished() {
  std::set<const void*> passed;
  for (auto entry = unfinished_.end(); entry != unfinished_.begin();) {
    --entry;
    const void* queue = entry->call.queue;
    if (!entry->is_done || !(passed.contains(queue) || entry->is_done())) continue;
    if (queue != nullptr) passed.insert(queue);
    entry = unfinished_.erase(entry);
  }
}

CallLog::Standing CallLog::standing() {
  const std::scoped_lock lock(mutex_);
  forget_finished();
  Standing standing{.call = unfinished_.empty() ? last_ : unfinished_.front().call,
                    .unfinished = !unfinished_.empty(),
                    .calls_started = last_.id};
  for (const auto& [call, is_done] : unfinished_) {
    if (!call.on_nccl) continue;
    standing.unfinished_on_nccl = true;
    if (!is_done) standing.inside_nccl_since = std::min(standing.inside_nccl_since, call.since);
  }
  return standing;
}

}  // namespace lockstep::internal
