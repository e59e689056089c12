#include "lockstep/framework/optim/clipping.h"

#include <ATen/ATen.h>

namespace lockstep {

at::Tensor squared_gradient_norm(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> norms;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined())
      norms.push_back(parameter.grad().detach().norm().to(at::kDouble));
  }
  return norms.empty() ? at::zeros({}, at::kDouble) : at::stack(norms).square().sum();
}

void clip_gradient_norm(const std::vector<at::Tensor>& parameters, const at::Tensor& norm,
                        double limit) {
  const at::Tensor factor = (limit / (norm + 1e-6)).clamp_max(1);
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) parameter.grad().detach().mul_(factor);
  }
}

void clip_gradient_values(const std::vector<at::Tensor>& parameters, double limit) {
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) parameter.grad().detach().clamp_(-limit, limit);
  }
}

}  // namespace lockstep
