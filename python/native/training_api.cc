// A Python program's process groups and optimizer steps.

#include <set>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "lockstep/mocks/guests/internal/guest_backend.h"
#include "lockstep/mocks/internal/rank/caller.h"
#include "lockstep/python/native/c_api.h"

namespace lockstep::python {
namespace {

using test::guests::Guest, test::guests::GuestBackend, test::guests::Uplink;
using Carrier = c10::intrusive_ptr<c10d::ProcessGroup>;

/// The newest job's first group, and what its optimizers train.
struct Job {
  c10::intrusive_ptr<GuestBackend> world;
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> trained;
};

Job& newest_job() {
  static auto* const job = new Job;  // Exit handlers still use the guest.
  return *job;
}

void excuse_divergence() {
  const Uplink::Turn turn(Guest::get().uplink());
  Guest::get().uplink().tell(test::guests::message::ExcuseDivergence());
}

// A program that averages or broadcasts trained parameters knows that they differ.
void note_change(const at::Tensor& tensor) {
  auto& trained = newest_job().trained;
  if (!tensor.has_storage() || !trained.contains(tensor.storage().getWeakStorageImpl())) return;
  trained.clear();
  excuse_divergence();
}

// An operator can be given a ProcessGroup but return no Backend, so a spare group carries that.
void put_in(const Carrier& carrier, const c10::intrusive_ptr<GuestBackend>& backend) {
  carrier->setBackend(c10::kCPU, c10d::ProcessGroup::CUSTOM, backend);
}

void join(const Carrier& carrier, const std::string& backend, const std::string& address,
          int64_t port, int64_t timeout_ms) {
  GuestBackend::on_change = note_change;
  newest_job() = {GuestBackend::join(
      {backend, carrier->getRank(), carrier->getSize(), address, static_cast<int>(port)},
      std::chrono::milliseconds(timeout_ms))};
  put_in(carrier, newest_job().world);
}

void make_group(const Carrier& carrier, const std::string& backend, at::IntArrayRef ranks,
                int64_t number, int64_t timeout_ms) {
  const GuestBackend& world = *newest_job().world;
  const int size = carrier->getSize();
  if (const auto& probe = Guest::get().probe; probe && size < world.getSize())
    probe->on_subgroup(size);
  put_in(carrier, world.part({ranks.begin(), ranks.end()},
                             {static_cast<int>(number), test::internal::rules_of(backend),
                              carrier->getRank(), size, std::chrono::milliseconds(timeout_ms)}));
}

}  // namespace

/// One parameter of an optimizer.
struct Trained {
  const char* name;
  c10::TensorImpl* tensor;
  uint64_t origin;  ///< See Probe::on_unnoted_step.
};

/// The `step`th of the `optimizer`th to have taken any in this job. With `alone`, there is no job.
LOCKSTEP_C_API const char* lockstep_step(int optimizer, int64_t step, bool alone,
                                         const Trained* trained, size_t count) {
  return error_of([&] {
    Guest& guest = Guest::get();
    const Uplink::Turn turn(guest.uplink());
    guest.record.step = std::max(guest.record.step, step);
    if (!guest.probe) return guest.publish();
    test::internal::Parameters parameters;
    std::vector<uint64_t> origins;
    for (const Trained& each : std::span(trained, count)) {
      const at::Tensor& tensor = parameters.insert(
          each.name,
          at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
              each.tensor)));
      origins.push_back(each.origin);
      if (step == 1 && !alone && tensor.has_storage())
        newest_job().trained.insert(tensor.storage().getWeakStorageImpl());
    }
    constexpr int kMostOptimizers = 1 << 16;
    const GuestBackend* world = alone ? nullptr : newest_job().world.get();
    guest.probe->on_unnoted_step(
        step, parameters, origins,
        {.group = (world != nullptr ? (world->world_id() + 1) % (1 << 14) * kMostOptimizers : 0) +
                  optimizer % kMostOptimizers,
         .count = world != nullptr ? world->getSize() : 1},
        test::internal::describe_caller());
    guest.publish();
  });
}

/// Ranks may take different numbers of steps, or differ between synchronizations.
LOCKSTEP_C_API const char* lockstep_allow_drift() {
  GuestBackend::ignores_passes = true;
  return error_of(excuse_divergence);
}

LOCKSTEP_C_API const char* lockstep_suffer_faults() {
  return error_of([] { Guest::get().suffer_faults(); });
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "join(__torch__.torch.classes.c10d.ProcessGroup carrier, str backend, str address, int port, "
      "int timeout_ms) -> ()",
      join);
  library.def(
      "make_group(__torch__.torch.classes.c10d.ProcessGroup carrier, str backend, int[] ranks, int "
      "number, int timeout_ms) -> ()",
      make_group);
}

}  // namespace lockstep::python
