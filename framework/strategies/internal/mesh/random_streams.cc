#include "lockstep/framework/strategies/internal/mesh/random_streams.h"

#include <ATen/ATen.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {
namespace {

std::vector<int> gpus_of(at::Device device) {
  return device.is_cuda() ? std::vector<int>{device.index()} : std::vector<int>();
}

void reseed(c10::function_ref<void()> change) {
  Observer& observer = current_host().observer();
  observer.on_reseed_start();
  change();
  observer.on_reseed_end();
}

}  // namespace

void share_generators(const Mesh& mesh, CallSite site) {
  if (mesh.data.world_size() == mesh.world.world_size()) return;
  const std::vector<int> gpus = gpus_of(mesh.world.device());
  const State state = save_generators(gpus);
  std::vector<at::Tensor> tensors = state.get_list<at::Tensor>("gpus");
  tensors.push_back(state.get<at::Tensor>("cpu"));
  for (const Communicator* ranks : {&mesh.tensor_hosts, &mesh.stage_hosts}) {
    for (const at::Tensor& each : tensors) ranks->broadcast(each, 0, "generators", site);
  }
  reseed([&] { load_generators(state, gpus); });
}

SideStreams::SideStreams(at::Device device) : gpus_(gpus_of(device)) {
  reseed([&] {
    at::rand({1});
    shared_ = save_generators(gpus_);
  });
}

SideStreams::~SideStreams() {
  reseed([&] { load_generators(shared_, gpus_); });
}

void SideStreams::switch_to(int number) const {
  reseed([&] { load_generators(derive_generators(shared_, number), gpus_); });
}

}  // namespace lockstep::internal
