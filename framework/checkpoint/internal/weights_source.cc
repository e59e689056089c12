#include "lockstep/framework/checkpoint/internal/weights_source.h"

namespace lockstep::internal {

WeightsSource::WeightsSource(const State& weights) {
  for (const std::string& name : weights.keys()) {
    (*this)[name] = StoredTensor::in_memory(weights.get<at::Tensor>(name));
  }
}

StoredTensor& WeightsSource::operator[](const std::string& name) {
  if (!contains(name)) names_.push_back(name);
  return tensors_[name];
}

at::Tensor WeightsSource::read(const std::string& name, const Part& part) const {
  at(name).verify(part);
  return at(name).read(part);
}

std::string dotted(std::string prefix) {
  if (!prefix.empty() && std::isalnum(static_cast<unsigned char>(prefix.back())) != 0)
    prefix += '.';
  return prefix;
}

}  // namespace lockstep::internal
