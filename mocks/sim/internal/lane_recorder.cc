#include "lockstep/mocks/sim/internal/lane_recorder.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {
namespace {

Span span_of(const CallSummary& call) {
  return {.name = std::string(to_string(call.operation)),
          .purpose = call.purpose,
          .arguments = describe_arguments(call),
          .site = describe_site(call),
          .group = call.group,
          .sequence = call.sequence};
}

const char* state_of(const ProcessRecord& record) {
  if (record.lost_partner_in) return "waiting";
  if (record.failure) return "failed";
  if (record.finished) return "finished";
  if (record.cut_off) return "cut off";
  return record.sleeping_for ? "stalled" : "waiting";
}

std::string detail_of(const ProcessRecord& record) {
  if (record.lost_partner_in) return {};
  if (record.failure) return record.failure->message.substr(0, record.failure->message.find('\n'));
  if (record.sleeping_for)
    return fmt::format("for {} s", std::chrono::duration<double>(*record.sleeping_for).count());
  if (record.in_rendezvous) return "in rendezvous";
  if (!record.data_ran_out) return {};
  return describe_data_end(record);
}

}  // namespace

// Computing takes no virtual time, so a nanosecond for each entry keeps them in order.
Moment LaneRecorder::stamp() {
  World& world = process_.world();
  return world.last_stamp = std::max(world.last_stamp + Moment(1), world.scheduler.now());
}

void LaneRecorder::on_post(std::shared_ptr<const Pending> call) {
  sample_memory();
  entries_.push_back({.call = std::move(call), .step = process_.record.step, .begin = stamp()});
}

void LaneRecorder::on_complete(const Pending& call) { close(&call); }

void LaneRecorder::on_sleep() {
  entries_.push_back({.step = process_.record.step, .begin = stamp()});
}

void LaneRecorder::on_wake() { close(nullptr); }

void LaneRecorder::close(const Pending* call) {
  const auto entry = std::ranges::find(entries_.rbegin(), entries_.rend(), call,
                                       [](const Entry& each) { return each.call.get(); });
  if (entry != entries_.rend()) entry->end = stamp();
}

void LaneRecorder::mark(std::string text) {
  marks_.push_back({stamp(), process_.record.step, std::move(text)});
}

void LaneRecorder::sample_memory() {
  if (process_.record.killed) return;
  const int64_t bytes = process_.gpus().allocated_bytes();
  const int64_t step = process_.record.step;
  if (memory_.empty() ? bytes == 0 : memory_.back().bytes == bytes && memory_.back().step == step) {
    return;
  }
  memory_.push_back({stamp(), step, bytes});
}

Lane LaneRecorder::lane(Moment end) const {
  const ProcessRecord& record = process_.record;
  Lane lane{.rank = record.rank(),
            .node = record.node,
            .gpus = record.own_gpus,
            .marks = marks_,
            .memory = memory_,
            .last_step = record.step,
            .state = state_of(record),
            .detail = detail_of(record)};
  lane.spans.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    Span& span =
        lane.spans.emplace_back(entry.call ? span_of(entry.call->summary) : Span{.name = "stall"});
    span.step = entry.step;
    span.begin = entry.begin;
    span.end = entry.end.value_or(end);
    span.completed = entry.end.has_value();
  }
  return lane;
}

Timeline make_timeline(const World& world, const Records& records) {
  // A margin, so that a call that never completes has a length to be seen by.
  constexpr Moment kMargin = std::chrono::microseconds(100);
  Timeline timeline{.end = std::max(world.last_stamp, world.scheduler.now()) + kMargin};
  for (const Node& node : world.cluster.nodes) timeline.nodes.push_back({node.name, node.gpus});
  for (const ProcessRecord* record : records) {
    timeline.lanes.push_back(world.processes[record->index]->lane_recorder->lane(timeline.end));
  }
  std::ranges::stable_sort(timeline.lanes, {}, &Lane::rank);
  return timeline;
}

}  // namespace lockstep::test::internal
