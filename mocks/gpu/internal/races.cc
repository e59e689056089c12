#include "lockstep/mocks/gpu/internal/races.h"

#include <algorithm>

#include <torch/csrc/profiler/unwind/unwind.h>

namespace lockstep::test::gpu_internal {
namespace {

// These bound the cost. Going past one can hide a race, and never invents one.
constexpr size_t kMostAccesses = 64;  // To one storage.
constexpr size_t kMostFreedBlocks = 64;
constexpr size_t kMostRaces = 16;

template <typename Predicate>
void drop_if(History& history, const Predicate& predicate) {
  history.erase(std::remove_if(history.begin(), history.end(), predicate), history.end());
}

bool is_finished(const Access& access) { return access.tick <= access.stream->finished; }

bool lacks_values(const Access& access) {
  return access.call && !access.was_freed && !access.call->settled();
}

/// CUDA's caching allocator rounds sizes, and keeps small blocks apart from large ones.
bool may_take(int64_t bytes, int64_t block) {
  constexpr int64_t kRounding = 512;
  constexpr int64_t kSmall = 1 << 20;
  return (bytes <= kSmall) == (block <= kSmall) &&
         bytes <= (block + kRounding - 1) / kRounding * kRounding;
}

/// The common case: a kernel that follows only kernels of its own stream, and stands for the last
/// one or for all. Returns the access to replace, or null.
Access* superseded(History& history, const Access& kernel) {
  for (const Access& each : history) {
    if (each.stream != kernel.stream || each.call) return nullptr;
    if (kernel.writes && !kernel.region.contains(each.region)) return nullptr;
  }
  if (kernel.writes && !history.empty()) history.erase(history.begin() + 1, history.end());
  if (history.empty() || (!kernel.writes && history.size() == 1 && history.back().writes))
    return &history.emplace_back(Access{.region = Region(0)});
  Access& last = history.back();
  return kernel.writes || (!last.writes && kernel.region.contains(last.region)) ? &last : nullptr;
}

Race::Side side_of(const Access& access) {
  if (access.call)
    return {.name = access.call->describe(), .writes = access.writes, .is_collective = true};
  return {.name = std::string(access.name),
          .writes = access.writes,
          .on_host = access.stream == nullptr,
          .stack = access.stack ? *access.stack : Stack()};
}

}  // namespace

std::shared_ptr<const Stack> take_stack() {
  const auto place = interpreters_place.load();
  return std::make_shared<const Stack>(place != nullptr ? Stack{.place = place()}
                                                        : Stack{torch::unwind::unwind()});
}

void Races::note(History& history, Access access) {
  if (access.region.empty()) return;
  if (access.stream != nullptr && !access.call && !access.stack &&
      (notes_all_places_ || places_left_ > 0)) {
    --places_left_;
    access.stack = take_stack();
  }
  auto lock = order_.lock();
  if (Access* place = access.stream && !access.call ? superseded(history, access) : nullptr) {
    access.tick = ++access.stream->tick;
    *place = std::move(access);
    return;
  }
  Mark needed;
  Mark ended_unseen;
  std::vector<Race> races;
  drop_if(history, [&](const Access& earlier) {
    if (is_finished(earlier)) return true;
    if (!earlier.writes && !access.writes) {
      return earlier.stream == access.stream && !lacks_values(earlier) &&
             access.region.contains(earlier.region);
    }
    const bool ordered =
        access.stream != nullptr && access.stream->follows(*earlier.stream, earlier.tick);
    if (ordered && !lacks_values(earlier))
      return access.writes && access.region.contains(earlier.region);
    if (!earlier.region.overlaps(access.region)) return false;
    if (ordered) {
      if (!access.call) needed.add(earlier.call->end);
      return access.writes && access.region.contains(earlier.region);
    }
    if (earlier.call && earlier.call->may_end_unseen) {
      ended_unseen.add(earlier.call->end);
    } else if (found_.size() < kMostRaces && (!earlier.was_freed || access.writes)) {
      races.push_back({side_of(earlier), {}, earlier.was_freed});
    }
    return false;
  });
  if (access.stream != nullptr) {
    if (history.size() >= kMostAccesses) {
      auto* const oldest = std::ranges::find_if(history, [&](const Access& each) {
        return (each.stream == access.stream || each.call) && !lacks_values(each);
      });
      if (oldest != history.end()) history.erase(oldest);
    }
    access.tick = access.call ? access.call->tick : ++access.stream->tick;
    history.push_back(races.empty() ? std::move(access) : access);
  }
  lock.unlock();
  if (!races.empty()) report(std::move(races), access);  // NOLINT(bugprone-use-after-move): copied.
  if (!needed.ticks().empty()) order_.hold(needed);
  if (!ended_unseen.ticks().empty()) order_.synchronize(ended_unseen);
}

Mark Races::unwritten(const History& history, const Region& region) {
  const auto lock = order_.lock();
  Mark mark;
  for (const Access& each : history) {
    if (each.writes && !is_finished(each) && lacks_values(each) && each.region.overlaps(region))
      mark.add(each.call->end);
  }
  return mark;
}

bool Races::is_busy(History& history) {
  const auto lock = order_.lock();
  drop_if(history, is_finished);
  return !history.empty();
}

void Races::note_free(History& history, int64_t bytes, Stream& home,
                      std::span<Stream* const> recorded) {
  if (std::ranges::all_of(history, [&](const Access& each) { return each.stream == &home; }))
    return;
  const auto lock = order_.lock();
  for (Access& access : history) {
    const auto follows = [&](const Stream* stream) {
      return stream->follows(*access.stream, access.tick);
    };
    if (access.was_freed || follows(&home) || std::ranges::any_of(recorded, follows)) continue;
    if (freed_.size() == kMostFreedBlocks) freed_.erase(freed_.begin());
    access.was_freed = true;
    freed_.push_back({&home, bytes, std::move(access)});
    has_freed_ = true;
  }
}

void Races::note_allocation(History& history, int64_t bytes, Stream& home) {
  if (!has_freed_) return;
  const auto lock = order_.lock();
  std::erase_if(freed_, [](const FreedBlock& block) {
    return block.home->follows(*block.access.stream, block.access.tick);
  });
  has_freed_ = !freed_.empty();
  for (const FreedBlock& block : freed_) {
    if (block.home == &home && may_take(bytes, block.bytes))
      history.emplace_back(block.access).region = Region(bytes);
  }
}

void Races::report(std::vector<Race> races, const Access& later) {
  Race::Side side = side_of(later);
  if (!later.call && !later.stack) side.stack = *take_stack();
  const auto lock = order_.lock();
  for (Race& race : races) {
    race.later = side;
    // Whichever tensor gets the memory, the mistake is the one that freed it.
    const auto is_known = [&](const Race& known) {
      return race.reuses_memory ? known.reuses_memory && known.earlier == race.earlier
                                : known == race;
    };
    if (std::ranges::none_of(found_, is_known)) found_.push_back(std::move(race));
  }
  count_found_ = found_.size();
}

std::vector<Race> Races::take_new() {
  if (count_taken_ == count_found_) return {};
  const auto lock = order_.lock();
  const auto first = static_cast<ptrdiff_t>(std::exchange(count_taken_, found_.size()));
  return {found_.begin() + first, found_.end()};
}

}  // namespace lockstep::test::gpu_internal
