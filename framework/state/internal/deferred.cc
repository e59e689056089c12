#include "lockstep/framework/state/internal/deferred.h"

#include <ATen/ATen.h>

namespace lockstep::internal {
namespace {

thread_local DeferredTensors* thread_deferral = nullptr;

}  // namespace

at::Tensor DeferredTensors::add(at::IntArrayRef sizes, at::ScalarType dtype, Fetch fetch) {
  return waiting_.emplace_back(at::from_blob(nullptr, sizes, dtype), std::move(fetch)).first;
}

void DeferredTensors::fetch_all(const Use& use) {
  while (!waiting_.empty()) {
    const auto [stand_in, fetch] = std::move(waiting_.front());
    waiting_.pop_front();
    const at::Tensor values = fetch();
    if (use) use(stand_in, values);
  }
}

ScopedDeferral::ScopedDeferral(DeferredTensors* tensors)
    : previous_(std::exchange(thread_deferral, tensors)) {}

ScopedDeferral::~ScopedDeferral() { thread_deferral = previous_; }

bool is_deferring() { return thread_deferral != nullptr; }

at::Tensor fetch_or_defer(at::IntArrayRef sizes, at::ScalarType dtype,
                          DeferredTensors::Fetch fetch) {
  if (is_deferring()) return thread_deferral->add(sizes, dtype, std::move(fetch));
  const at::Tensor values = fetch();
  return values.defined() ? values : at::empty({0}, dtype);
}

}  // namespace lockstep::internal
