#include "lockstep/mocks/gpu/internal/order.h"

#include <algorithm>
#include <ranges>

namespace lockstep::test::gpu_internal {
namespace {

Mark end_of(Stream& stream) {
  Mark mark = stream.after;
  mark.add(stream, stream.tick);
  return mark;
}

void forget_settled(Stream& stream) {
  std::list<DeferredPtr>& work = stream.deferred;
  while (!work.empty() && work.front()->tick <= stream.awaited && work.front()->settled()) {
    work.pop_front();
  }
}

void note_finished(const Mark& mark) {
  for (const auto& [stream, tick] : mark.ticks()) {
    stream->finished = std::max(stream->finished, tick);
    stream->awaited = std::max(stream->awaited, tick);
    forget_settled(*stream);
  }
}

}  // namespace

bool Mark::covers(const Stream& stream, int64_t tick) const {
  return std::ranges::any_of(
      ticks_, [&](const auto& each) { return each.first == &stream && each.second >= tick; });
}

void Mark::add(Stream& stream, int64_t tick) {
  if (tick <= stream.finished) return;
  auto* const known = std::ranges::find(ticks_, &stream, &Ticks::value_type::first);
  if (known == ticks_.end()) return ticks_.push_back({&stream, tick});
  known->second = std::max(known->second, tick);
}

void Mark::add(const Mark& other) {
  // Finished work is before everything, so leaving it out keeps marks short.
  const auto is_finished = [](const auto& each) { return each.second <= each.first->finished; };
  ticks_.erase(std::remove_if(ticks_.begin(), ticks_.end(), is_finished), ticks_.end());
  for (const auto& [stream, tick] : other.ticks_) add(*stream, tick);
}

Stream& Order::stream(c10::DeviceIndex device, c10::StreamId id) {
  const auto guard = lock();
  Stream*& found = of_program_[{device, id}];
  if (found == nullptr) found = &streams_.emplace_back(Stream{.device = device});
  return *found;
}

Stream& Order::new_backend_stream(c10::DeviceIndex device) {
  const auto guard = lock();
  return streams_.emplace_back(Stream{.device = device, .is_backends = true});
}

Stream& Order::idle_host_stream() {
  const auto guard = lock();
  const auto idle = std::ranges::find_if(
      streams_, [](const Stream& each) { return each.device < 0 && each.finished == each.tick; });
  return idle != streams_.end() ? *idle : streams_.emplace_back(Stream{.is_backends = true});
}

Mark Order::mark(Stream& stream) {
  const auto guard = lock();
  return end_of(stream);
}

Mark Order::mark_device(c10::DeviceIndex device) {
  const auto guard = lock();
  Mark mark;
  for (Stream& stream : streams_) {
    if (stream.device == device) mark.add(end_of(stream));
  }
  return mark;
}

Mark Order::mark_all() {
  const auto guard = lock();
  Mark mark;
  for (Stream& stream : streams_) mark.add(stream, stream.tick);
  return mark;
}

void Order::wait(Stream& stream, const Mark& mark) {
  if (watch_ != nullptr) watch_->on_wait(stream, mark);
  const auto guard = lock();
  stream.after.add(mark);
  if (stream.is_backends) return;
  for (const auto& [other, tick] : mark.ticks()) other->awaited = std::max(other->awaited, tick);
}

Mark Order::defer(Stream& stream, std::span<const DeferredPtr> work) {
  const auto guard = lock();
  forget_settled(stream);
  ++stream.tick;
  if (!stream.is_backends) stream.awaited = stream.tick;
  Mark end = end_of(stream);
  for (const DeferredPtr& each : work) {
    each->tick = stream.tick;
    each->end = end;
    stream.deferred.push_back(each);
  }
  return end;
}

std::vector<DeferredPtr> Order::unsettled(const Mark& mark) {
  const auto guard = lock();
  std::vector<DeferredPtr> found;
  for (const auto& [stream, tick] : mark.ticks()) {
    for (const DeferredPtr& each : stream->deferred) {
      if (each->tick > tick) break;
      if (!each->settled()) found.push_back(each);
    }
  }
  std::ranges::sort(found, {}, &Deferred::id);
  return found;
}

// Oldest first, so that a rank is seen to wait in the call that holds up the others.
void Order::hold(const Mark& mark) {
  for (const DeferredPtr& each : unsettled(mark)) each->hold();
}

void Order::synchronize(const Mark& mark) {
  if (watch_ != nullptr) watch_->on_synchronize(mark);
  hold(mark);
  const auto guard = lock();
  note_finished(mark);
}

bool Order::query(const Mark& mark) {
  for (const DeferredPtr& each : unsettled(mark)) {
    each->poll();
    if (!each->settled()) return false;
  }
  synchronize(mark);
  return true;
}

bool Order::is_finished(const Mark& mark) {
  const auto guard = lock();
  return std::ranges::all_of(mark.ticks(),
                             [](const auto& each) { return each.second <= each.first->finished; });
}

std::vector<int64_t> Order::last_unsettled(const Mark& mark) {
  const auto guard = lock();
  std::vector<int64_t> ids;
  for (const auto& [stream, tick] : mark.ticks()) {
    int64_t last_tick = 0;
    for (const DeferredPtr& each : stream->deferred | std::views::reverse) {
      if (each->tick > tick) continue;
      if (each->tick < last_tick) break;
      last_tick = each->tick;
      if (!each->settled()) ids.push_back(each->id);
    }
  }
  return ids;
}

std::vector<DeferredPtr> Order::never_awaited() {
  const auto guard = lock();
  std::vector<DeferredPtr> found;
  for (const Stream& stream : streams_) {
    for (const DeferredPtr& each : stream.deferred) {
      if (each->tick > stream.awaited && !each->may_end_unseen) found.push_back(each);
    }
  }
  std::ranges::sort(found, {}, &Deferred::id);
  return found;
}

void Order::drain() { synchronize(mark_all()); }

void Order::abandon() {
  // Without the lock, which a thread that the watchdog has stopped may hold for good.
  for (Stream& stream : streams_) {
    stream.finished = stream.awaited = stream.tick;
    stream.deferred.clear();
  }
}

}  // namespace lockstep::test::gpu_internal
