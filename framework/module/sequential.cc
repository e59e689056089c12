#include "lockstep/framework/module/sequential.h"

namespace lockstep {

at::Tensor Sequential::forward(at::Tensor input) {
  const auto all = [this](at::Tensor x) {
    for (size_t i = 0; i < layers_.size(); ++i) {
      const auto one = [this, i](at::Tensor each) { return layers_[i].forward(std::move(each)); };
      x = unit_slots[i].is_plain()
              ? one(std::move(x))
              : internal::call_unit(unit_slots[i], (*this)[i], one, std::move(x));
    }
    return x;
  };
  return internal::call_unit(whole_slot, *this, all, std::move(input));
}

}  // namespace lockstep
