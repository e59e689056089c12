#include "lockstep/framework/internal/operator_inputs.h"

namespace lockstep::internal {
namespace {

// An explicit instantiation may name a private member.
c10::ArrayRef<const c10::IValue> private_inputs(const at::RecordFunction& call);
template <auto kMember>
struct PrivateInputs {
  friend c10::ArrayRef<const c10::IValue> private_inputs(const at::RecordFunction& call) {
    return call.*kMember;
  }
};
template struct PrivateInputs<&at::RecordFunction::inputs_>;

}  // namespace

c10::ArrayRef<const c10::IValue> inputs_of(const at::RecordFunction& call) {
  return private_inputs(call);
}

}  // namespace lockstep::internal
