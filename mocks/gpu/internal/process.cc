#include "lockstep/mocks/gpu/internal/process.h"

#include <algorithm>
#include <utility>

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/gpu/visible_devices.h"
#include "lockstep/mocks/internal/shared_array.h"

namespace lockstep::test::gpu_internal {
namespace {

constinit thread_local Binding binding;
constinit WholeProcess whole_process{};

}  // namespace

Node::Node(std::string host_name, int gpus, int64_t memory_bytes, bool shared_with_forks,
           GpuAllocator allocator)
    : host_name_(std::move(host_name)),
      memory_bytes_(memory_bytes),
      gpus_(gpus),
      allocator_(allocator),
      used_bytes_(shared_with_forks ? internal::make_shared_array<int64_t>(gpus, 0)
                                    : std::make_unique<std::atomic<int64_t>[]>(gpus)) {}

bool Node::try_take(int physical, int64_t bytes) {
  int64_t used = used_bytes_[physical];
  while (bytes <= memory_bytes_ - used) {
    if (!used_bytes_[physical].compare_exchange_weak(used, used + bytes)) continue;
    if (own_bytes_) own_bytes_[physical] += bytes;
    return true;
  }
  return false;
}

void Node::give_back(int physical, int64_t bytes) {
  if (own_bytes_) own_bytes_[physical] -= bytes;
  used_bytes_[physical] -= bytes;
}

void Node::count_in(Counters used, Counters own) {
  used_bytes_ = std::move(used);
  own_bytes_ = std::move(own);
}

Context::Context(Process& process, c10::DeviceIndex index, int physical)
    : process_(process),
      index_(index),
      physical_(physical),
      default_stream_(process.order().stream(index, 0)) {}

Stream& Context::current_stream() const {
  const uint8_t id = current_process() == &process_ ? binding.streams[index_] : 0;
  return id == 0 ? default_stream_ : process_.order().stream(index_, id);
}

std::string Context::describe() const {
  return fmt::format("{} (GPU {} of {})", device().str(), physical_, process_.node().host_name());
}

void Context::touch() {
  if (touched_ || touched_.exchange(true)) return;
  if (process_.callbacks_.on_first_touch) process_.callbacks_.on_first_touch(physical_);
}

const at::Generator& Context::default_generator() {
  std::call_once(generator_created_,
                 [&] { generator_ = make_generator(device(), process_.seed_); });
  return generator_;
}

Process::Process(std::shared_ptr<Node> node, std::vector<int> accessible, uint64_t seed,
                 Callbacks callbacks)
    : node_(std::move(node)),
      accessible_(std::move(accessible)),
      seed_(seed),
      callbacks_(std::move(callbacks)) {}

void Process::synchronize(const Mark& mark) {
  ++host_synchronizations_;
  order_.synchronize(mark);
  host_watch_.update();
}

bool Process::query(const Mark& mark) {
  const bool reached = order_.query(mark);
  host_watch_.update();
  return reached;
}

void Process::enumerate_gpus() {
  const std::scoped_lock lock(enumeration_mutex_);
  if (enumerated_) return;
  if (callbacks_.visible_devices) visible_devices_ = callbacks_.visible_devices();
  for (const int physical : visible_gpus(visible_devices_, accessible_)) {
    const auto index = static_cast<c10::DeviceIndex>(contexts_.size());
    contexts_.push_back(std::make_unique<Context>(*this, index, physical));
  }
  enumerated_ = true;
}

int Process::device_count() {
  if (!enumerated_) enumerate_gpus();
  return static_cast<int>(contexts_.size());
}

Context& Process::context(int index) {
  const int count = device_count();
  TORCH_CHECK(
      index >= 0 && index < count,
      fmt::format("CUDA error: {}. cuda:{} was asked for, but this process sees {} of the {} GPUs "
                  "of {} (CUDA_VISIBLE_DEVICES is {}).",
                  count == 0 ? "no CUDA-capable device is detected" : "invalid device ordinal",
                  index, count, node_->gpus(), node_->host_name(),
                  visible_devices_ ? fmt::format("\"{}\"", *visible_devices_) : "unset"));
  return *contexts_[index];
}

std::span<const std::unique_ptr<Context>> Process::known_contexts() const {
  if (!enumerated_) return {};
  return contexts_;
}

Binding& this_thread() { return binding; }

void bind_all_threads(const WholeProcess& whole) { whole_process = whole; }

Process* current_process() {
  if (binding.process != nullptr) return binding.process;
  return whole_process.get_if_made != nullptr ? whole_process.get_if_made() : nullptr;
}

DryRun* current_dry_run() {
  return binding.process != nullptr ? binding.process->dry_run() : nullptr;
}

c10::DeviceIndex device_count() {
  if (Process* process = current_process())
    return static_cast<c10::DeviceIndex>(process->device_count());
  return static_cast<c10::DeviceIndex>(
      whole_process.count_gpus != nullptr ? whole_process.count_gpus() : 0);
}

Context& visible_context(c10::DeviceIndex index) {
  TORCH_CHECK(binding.process != nullptr || whole_process.get != nullptr,
              "CUDA error: no CUDA-capable device is detected. This thread belongs to no simulated "
              "process, and only those see virtual GPUs.");
  Process& process = binding.process != nullptr ? *binding.process : whole_process.get();
  return process.context(index == -1 ? binding.device : index);
}

ScopedBinding::ScopedBinding(Process& process)
    : previous_(std::exchange(binding, {.process = &process})) {}

ScopedBinding::ScopedBinding(const Context& context) : previous_(binding) {
  if (current_process() != &context.process()) binding = {.process = &context.process()};
  binding.device = context.device().index();
}

ScopedBinding::~ScopedBinding() { binding = previous_; }

}  // namespace lockstep::test::gpu_internal
