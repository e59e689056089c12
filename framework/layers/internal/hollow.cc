#include "lockstep/framework/layers/internal/hollow.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/internal/shared_memory.h"

namespace lockstep::internal {
namespace {

void delete_hollow(void* hollow) { delete static_cast<Hollow*>(hollow); }

Hollow* shared_state_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kHollow)) return nullptr;
  return tensor.storage().data_ptr().cast_context<Hollow>(&delete_hollow);
}

}  // namespace

Hollow hollow_zeros(at::ScalarType dtype) {
  return {[dtype](const Part& part, uint64_t /*seed*/) { return at::zeros({part.size()}, dtype); }};
}

at::Tensor make_hollow(at::IntArrayRef sizes, at::ScalarType dtype, Hollow hollow) {
  intercept_hollow_tensors();
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0,
                       {nullptr, new Hollow(std::move(hollow)), &delete_hollow, at::kCPU});
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet({c10::DispatchKey::CPU, kHollow}),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

Hollow* hollow_of(const at::Tensor& tensor) {
  Hollow* hollow = shared_state_of(tensor);
  return hollow != nullptr && hollow->recipe && !hollow->real.defined() ? hollow : nullptr;
}

void fill_in(const at::Tensor& tensor) {
  Hollow* hollow = shared_state_of(tensor);
  if (hollow == nullptr) return;
  const c10::impl::ExcludeDispatchKeyGuard plain(kHollow);
  const at::NoGradGuard no_grad;
  if (!hollow->real.defined()) {
    hollow->real =
        hollow->recipe
            ? hollow->recipe(Part::all_of(tensor.sizes()), hollow->seed).view(tensor.sizes())
            : hollow->make_view();
  }
  tensor.set_data(at::Tensor(hollow->real));  // Which may end `hollow`.
}

at::Tensor make_divided(const HeldTensor& held, at::ScalarType dtype, const std::string& why) {
  const auto recipe = [=](const Part& wanted, uint64_t /*seed*/) {
    if (wanted.size() == 0) return at::empty({0}, dtype);
    if (wanted.boxes() == held.part.boxes()) return held.values.view({-1});
    throw Error(held.name + " " + why);
  };
  return make_hollow(held.part.whole, dtype, {.recipe = recipe, .only = held.part});
}

std::vector<HeldTensor> held_tensors(const torch::nn::Module& module, bool first) {
  std::vector<HeldTensor> held;
  for (const auto& [name, tensor] : named_tensors(module)) {
    if (const Hollow* hollow = hollow_of(tensor); hollow != nullptr && hollow->only) {
      held.push_back({name, *hollow->only, hollow->recipe(*hollow->only, 0)});
    } else {
      fill_in(tensor);
      held.push_back({name, Part::all_of(tensor.sizes()), tensor.detach()});
      held.back().part.first = first;
    }
  }
  return held;
}

Hollow::Recipe random_recipe(at::ScalarType dtype,
                             std::function<void(const at::Tensor&, const at::Generator&)> draw) {
  return [dtype, draw = std::move(draw)](const Part& part, uint64_t seed) {
    // Each block of rows has a generator of its own, so a rank draws little that is not its own.
    constexpr int64_t kBlockElements = 1 << 16;
    std::vector<int64_t> sizes = part.whole;
    const int64_t block_rows = std::max<int64_t>(
        kBlockElements / c10::multiply_integers(sizes.begin() + 1, sizes.end()), 1);
    at::Tensor values = at::empty({part.size()}, dtype);
    int64_t filled = 0;
    for (Box box : part.boxes()) {
      const int64_t end = box.offsets[0] + box.sizes[0];
      for (int64_t row = box.offsets[0]; row < end; row += box.sizes[0]) {
        const int64_t block = row / block_rows;
        sizes[0] = std::min(block_rows, part.whole[0] - block * block_rows);
        const at::Tensor drawn = at::empty(sizes, dtype);
        draw(drawn, at::detail::createCPUGenerator(Digest().add(seed).add(block).value()));
        box.offsets[0] = row % block_rows;
        box.sizes[0] = std::min(sizes[0] - box.offsets[0], end - row);
        const at::Tensor wanted = box.of(drawn);
        values.narrow(0, filled, wanted.numel()).view(box.sizes).copy_(wanted);
        filled += wanted.numel();
      }
    }
    return values;
  };
}

}  // namespace lockstep::internal
