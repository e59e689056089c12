// Things that users put in their models and that a strategy can get wrong, for this project's
// tests.
#pragma once

#include <functional>

#include <torch/torch.h>

#include "lockstep/framework/optim/optimizers.h"

namespace lockstep::test {

/// Adam, with each tensor's step scaled by its whole norm, as in LAMB, and by a count of its own.
struct Lamb : torch::optim::Adam {
  using Adam::Adam;

  at::Tensor step(LossClosure /*closure*/) override {
    const at::NoGradGuard no_grad;
    ++steps;
    std::vector<at::Tensor> parameters = parameters_of(*this);
    std::erase_if(parameters, [](const at::Tensor& each) { return !each.grad().defined(); });
    for (const at::Tensor& each : parameters) each.grad().mul_(each.norm() / steps);
    return Adam::step();
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    Adam::save(archive);
    archive.write("steps", c10::IValue(steps));
  }
  void load(torch::serialize::InputArchive& archive) override {
    Adam::load(archive);
    c10::IValue saved;
    archive.read("steps", saved);
    steps = saved.toInt();
  }

  int64_t steps = 0;
};

using Segment = std::function<at::Tensor(const at::Tensor&)>;

struct Recompute : torch::autograd::Function<Recompute> {
  struct Kept : torch::CustomClassHolder {
    explicit Kept(Segment given) : segment(std::move(given)) {}
    Segment segment;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const Segment& segment) {
    context->save_for_backward({x});
    context->saved_data["segment"] = c10::IValue::make_capsule(c10::make_intrusive<Kept>(segment));
    return segment(x).clone();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const at::AutoGradMode grad(true);
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const auto kept =
        c10::static_intrusive_pointer_cast<Kept>(context->saved_data["segment"].toCapsule());
    kept->segment(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

/// Runs `segment` again in the backward pass, in a backward pass of its own.
inline at::Tensor recomputed(const Segment& segment, const at::Tensor& x) {
  return Recompute::apply(x.requires_grad() ? x : x.clone().requires_grad_(), segment);
}

}  // namespace lockstep::test
