#include "lockstep/mocks/internal/dry/dry_gpus.h"

#include <bit>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>

#include "lockstep/mocks/gpu/internal/cuda_rules.h"
#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/replace_tensors.h"
#include "lockstep/mocks/internal/dry/shape_rules.h"
#include "lockstep/mocks/internal/rank/caller.h"

namespace lockstep::test::internal {
namespace {

using gpu_internal::Context;

[[noreturn]] void refuse_operator(const c10::OperatorHandle& op, std::string_view reason) {
  const std::string place = describe_stack(*gpu_internal::take_stack());
  const auto node = torch::autograd::get_current_node();
  C10_THROW_ERROR(
      NotImplementedError,
      fmt::format("{}{}{} cannot run without values: {}.", c10::toString(op.operator_name()),
                  place.empty() ? "" : (place.starts_with("in ") ? " " : " at ") + place,
                  node ? ", in " + node->name() + "," : "", reason));
}

Context& gpu_of(std::span<const at::Tensor> tensors, std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> device;
  for (const at::Tensor& each : tensors) {
    if (!each.defined() || !each.is_cuda()) continue;
    TORCH_CHECK(device.value_or(each.device()) == each.device(),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", each.device(), "!");
    device = each.device();
  }
  for (const c10::IValue& each : arguments) {
    if (!device && each.isDevice()) device = each.toDevice();
  }
  return gpu_internal::visible_context(device.value_or(c10::kCUDA).index());
}

}  // namespace

size_t DryGpus::Hash::operator()(const Signature& signature) const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(signature.data()), signature.size() * sizeof(int64_t)});
}

DryGpus::DryGpus(const GpuProcess& process, const DryOptions& options)
    : process_(gpu_internal::state_of(process)),
      memory_(std::make_shared<DryMemory>(process_.shared_from_this(), options.fuses)),
      context_bytes_(options.context_bytes) {
  process_.set_dry_run(this);
}

c10::DataPtr DryGpus::allocate(Context& gpu, size_t bytes) {
  if (!gpu.touched()) gpu.take_outside(context_bytes_);
  gpu.touch();
  return memory_->allocate(gpu, bytes);
}

void DryGpus::sign(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    const at::Tensor& tensor = tensors.emplace_back(value.toTensor());
    if (!tensor.defined()) return signature_.push_back(-1);
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided,
                                "A sparse tensor's size depends on values, and there are none.");
    const c10::TensorImpl& facts = *tensor.unsafeGetTensorImpl();
    signature_.push_back(facts.dim() * 1024 + static_cast<int>(tensor.scalar_type()) * 4 +
                         int{facts.is_cpu()} * 2 + int{facts.is_wrapped_number()});
    signature_.insert(signature_.end(), facts.sizes().begin(), facts.sizes().end());
    signature_.insert(signature_.end(), facts.strides().begin(), facts.strides().end());
  } else if (value.isList()) {
    signature_.push_back(std::ssize(value.toListRef()));
    for (const c10::IValue& each : value.toListRef()) sign(each, tensors);
  } else if (value.isInt() || value.isBool()) {
    signature_.insert(signature_.end(), {value.isInt() ? -2 : -3, value.toScalar().toLong()});
  } else if (value.isDouble()) {
    signature_.insert(signature_.end(), {-4, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    signature_.push_back(static_cast<int64_t>(std::hash<std::string>()(value.toStringRef())));
  } else {
    signature_.push_back(value.isNone() ? -5 : -6);
  }
}

/// Null for an operator that gives the host a number.
const CallOutline* DryGpus::find_outline(const c10::OperatorHandle& op,
                                         std::span<const c10::IValue> arguments, Context& gpu) {
  if (const auto known = outlines_.find(signature_); known != outlines_.end())
    return &known->second;
  Signature key = signature_;
  const auto rule = gpu_internal::synchronization_rule(op);
  if (rule != nullptr && rule(arguments)) {
    process_.synchronize(gpu.current_stream());
    const c10::FunctionSchema& schema = op.schema();
    if (op.hasTag(at::Tag::data_dependent_output) && schema.returns().size() == 1 &&
        schema.returns()[0].type()->kind() != c10::TypeKind::TensorType)
      return nullptr;
    if (!schema.name().ends_with('_')) refuse_operator(op, "its result's shape depends on them");
    key.clear();  // So that the next such call waits too.
  }
  try {
    return &outlines_.insert_or_assign(std::move(key), outline_of(op, arguments)).first->second;
  } catch (const c10::NotImplementedError&) {
    refuse_operator(op, "it has no shape function");
  }
}

void DryGpus::note_reader() {
  const std::string place = describe_stack(*gpu_internal::take_stack());
  if (!place.empty()) readers_.insert(place);
}

c10::IValue DryGpus::read_number(const c10::OperatorHandle& op,
                                 std::span<const c10::IValue> arguments) {
  const at::Tensor& first = arguments[0].toTensor();
  const bool is_item = op.schema().name() == "aten::_local_scalar_dense";
  if (const at::Tensor values = DryMemory::values_of(first); is_item && values.defined())
    return values.item();
  // LibTorch's attention asks this, to learn whether it is self-attention.
  if (op.schema().name() == "aten::equal" && first.is_set_to(arguments[1].toTensor())) return true;
  note_reader();
  return is_item ? c10::IValue(at::zeros({}, first.dtype()).item()) : c10::IValue(false);
}

at::Tensor DryGpus::realize(const at::Tensor& result, const CallOutline& outline,
                            const Tensors& tensors, Context& gpu, Tensors& made) {
  if (!result.defined()) return result;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (outline.tensors[i].stand_in.is_same(result)) return tensors[i];
  }
  if (!result.is_meta()) return result.clone();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined() || !result.is_alias_of(outline.tensors[i].stand_in)) continue;
    at::Tensor view = gpu_internal::tensor_over(tensors[i].storage(), result);
    const auto offset = tensors[i].storage_offset() * tensors[i].itemsize() / result.itemsize();
    view.unsafeGetTensorImpl()->set_storage_offset(offset + result.storage_offset());
    return view;
  }
  const size_t bytes = result.storage().nbytes();
  return made.emplace_back(
      gpu_internal::tensor_over({c10::Storage::use_byte_size_t(), bytes, allocate(gpu, bytes),
                                 gpu_internal::device_allocator(), /*resizable=*/true},
                                result));
}

void DryGpus::run(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<const c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  Tensors tensors;
  signature_.assign(1, reinterpret_cast<int64_t>(&schema));
  for (const c10::IValue& each : arguments) sign(each, tensors);
  Context& gpu = gpu_of({tensors.begin(), tensors.end()}, arguments);
  const CallOutline* outline = find_outline(op, arguments, gpu);
  if (outline == nullptr) {
    c10::IValue number = read_number(op, arguments);
    torch::jit::drop(stack, arguments.size());
    return stack.push_back(std::move(number));
  }

  memory_->begin_operator(plain_name_of(op.operator_name()));
  c10::SmallVector<DryMemory::Use, 8> uses;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [stand_in, read_bytes, written_bytes, is_written] = outline->tensors[i];
    const at::Tensor& given = tensors[i];
    if (!given.defined() || !given.is_cuda()) continue;
    if (read_bytes + written_bytes > 0) uses.push_back({&given, read_bytes, written_bytes});
    if (!is_written) continue;
    DryMemory::set_values(given, {});
    if (given.sizes() == stand_in.sizes() && given.strides() == stand_in.strides()) continue;
    const size_t bytes = given.storage_offset() * given.itemsize() + stand_in.storage().nbytes();
    if (bytes > given.storage().nbytes()) {
      given.storage().set_data_ptr_noswap(allocate(gpu, bytes));
      given.storage().set_nbytes(bytes);
    }
    given.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
  }
  torch::jit::drop(stack, arguments.size());
  Tensors made;
  for (const c10::IValue& result : outline->results) {
    gpu_internal::replace_tensors(stack.emplace_back(result), [&](const at::Tensor& each) {
      return realize(each, *outline, tensors, gpu, made);
    });
  }
  for (const at::Tensor& each : made) uses.push_back({&each, 0, distinct_bytes(each)});

  KernelWork work = outline->work;
  for (const DryMemory::Use& use : uses)
    work.bytes += static_cast<double>(use.read_bytes + use.written_bytes);
  if (work.bytes > 0) memory_->run(gpu, work, outline->is_fusable, {uses.begin(), uses.end()});
  if (outline->uses_blas) memory_->use_blas(gpu);
}

void DryGpus::copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "Cannot copy a tensor of ",
              from.sizes(), " to one of ", to.sizes(), ".");
  if (closed_ || to.numel() == 0) return;
  Context& gpu = gpu_internal::context_of((from.is_cuda() ? from : to).storage());
  const bool within = to.device() == from.device();
  const bool with_host = !to.is_cuda() || !from.is_cuda();
  const auto bytes = static_cast<int64_t>(to.nbytes());
  const std::array<DryMemory::Use, 2> uses{{{&from, distinct_bytes(from)}, {&to, 0, bytes}}};
  memory_->begin_operator("copy");
  memory_->run(gpu,
               {.kind = with_host ? KernelWork::Kind::kHostCopy : KernelWork::Kind::kMemory,
                .bytes = static_cast<double>(bytes + (with_host ? 0 : uses[0].read_bytes))},
               within, uses);
  if (!within && !with_host) {
    gpu_internal::Order& order = process_.order();
    order.wait(gpu_internal::context_of(to.storage()).current_stream(),
               order.mark(gpu.current_stream()));
  }
  if (with_host && (!non_blocking || !to.is_cuda())) process_.synchronize(gpu.current_stream());

  const at::Tensor values = DryMemory::values_of(from);
  if (to.is_cuda()) return DryMemory::set_values(to, values);
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (!values.defined()) note_reader();
  values.defined() ? to.copy_(values) : to.zero_();
}

void DryGpus::on_wait(const gpu_internal::Stream& stream, const gpu_internal::Mark& mark) {
  memory_->end_fusion();
  memory_->recorder.add_wait(&stream, mark);
}

void DryGpus::on_synchronize(const gpu_internal::Mark& mark) {
  memory_->end_fusion();
  memory_->recorder.add_wait(nullptr, mark);
}

}  // namespace lockstep::test::internal
