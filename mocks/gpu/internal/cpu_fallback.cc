// Runs any operator on a virtual GPU through its CPU kernel, guided by its schema.

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/cpu_call.h"
#include "lockstep/mocks/gpu/internal/cuda_rules.h"
#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/mocks/gpu/internal/replace_tensors.h"

namespace lockstep::test::gpu_internal {
namespace {

/// Looks through optionals and lists.
bool holds(const c10::TypePtr& type, c10::TypeKind kind) {
  return type->kind() == kind ||
         std::ranges::any_of(type->containedTypes(),
                             [&](const c10::TypePtr& inner) { return holds(inner, kind); });
}

/// All that an operator's schema says about running it, worked out once.
class Plan {
 public:
  Plan(const c10::OperatorHandle& op, c10::DispatchKey cpu_key)
      : cpu_key_(cpu_key),
        synchronizes_(synchronization_rule(op)),
        uses_blas_(uses_blas(op.schema())) {
    const c10::FunctionSchema& schema = op.schema();
    TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(cpu_key), schema.operator_name(),
                                " cannot run on a virtual GPU, because it has no CPU kernel.");
    TORCH_CHECK_NOT_IMPLEMENTED(
        exists_on_cuda(schema), "Could not run '", schema.operator_name(),
        "' with arguments from the 'CUDA' backend: it is for the CPU only.");
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      if (holds(argument.type(), c10::TypeKind::GeneratorType)) generator_ = i;
      if (holds(argument.type(), c10::TypeKind::DeviceObjType)) device_ = i;
      if (!holds(argument.type(), c10::TypeKind::TensorType)) continue;
      const bool written = schema.is_mutable({c10::SchemaArgType::input, i});
      tensors_.push_back({
          .position = i,
          .access = argument.is_out()                  ? CpuCall::Access::kResize
                    : written                          ? CpuCall::Access::kWrite
                    : argument.alias_info() != nullptr ? CpuCall::Access::kView
                                                       : CpuCall::Access::kRead,
          .accepts_cpu_scalar = !written && accepts_cpu_scalars(schema),
          .accepts_cpu_tensor = accepts_cpu_tensors(schema, argument),
      });
    }
  }

  void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
    if (DryRun* dry = current_dry_run()) return dry->run(op, stack);
    const c10::FunctionSchema& schema = op.schema();
    const size_t start = stack.size() - schema.arguments().size();
    const std::span<c10::IValue> arguments = std::span(stack).subspan(start);
    const bool synchronizes = synchronizes_ != nullptr && synchronizes_(arguments);

    CpuCall call(schema.name());
    move_to_cpu(arguments, call);
    Context& context = call.context();
    if (synchronizes) context.process().synchronize(context.current_stream());
    try {
      op.redispatchBoxed(c10::DispatchKeySet(cpu_key_), &stack);
    } catch (c10::Error& error) {
      error.add_context(c10::str("in ", schema.operator_name(), " on virtual ", context.device()));
      throw;
    }
    call.write_back();
    for (c10::IValue& result : std::span(stack).subspan(start)) {
      replace_tensors(result, [&](at::Tensor tensor) { return call.adopt(std::move(tensor)); });
    }
    if (uses_blas_) context.use_blas();
  }

 private:
  struct TensorArgument {
    size_t position;
    CpuCall::Access access;
    bool accepts_cpu_scalar;
    bool accepts_cpu_tensor;

    bool stays_on_cpu(const at::Tensor& tensor) const {
      return tensor.is_cpu() && (accepts_cpu_tensor || (accepts_cpu_scalar && tensor.dim() == 0));
    }
  };

  void move_to_cpu(std::span<c10::IValue> arguments, CpuCall& call) const {
    for (const TensorArgument& argument : tensors_) {
      replace_tensors(arguments[argument.position], [&](at::Tensor tensor) {
        if (argument.stays_on_cpu(tensor)) return tensor;
        return call.lend(std::move(tensor), argument.access);
      });
    }
    if (device_ && arguments[*device_].isDevice() && arguments[*device_].toDevice().is_cuda()) {
      call.run_on(visible_context(arguments[*device_].toDevice().index()));
      arguments[*device_] = c10::Device(c10::kCPU);
    }
    if (generator_) {
      c10::IValue& generator = arguments[*generator_];
      const bool given = generator.isGenerator() && generator.toGenerator().defined();
      generator = cpu_engine(given ? generator.toGenerator() : call.context().default_generator());
    }
  }

  c10::DispatchKey cpu_key_;
  SynchronizationRule synchronizes_;
  bool uses_blas_;
  std::vector<TensorArgument> tensors_;
  std::optional<size_t> device_;
  std::optional<size_t> generator_;
};

/// The kernel of one aten operator. A program calls few of them, so it plans on first use.
class PlannedKernel final : public c10::OperatorKernel {
 public:
  explicit PlannedKernel(c10::DispatchKey cpu_key) : cpu_key_(cpu_key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    if (!planned_) {
      Plan plan(op, cpu_key_);
      const std::scoped_lock lock(mutex_);
      if (!plan_) plan_ = std::move(plan);
      planned_ = true;
    }
    plan_->run(op, *stack);
  }

 private:
  c10::DispatchKey cpu_key_;
  std::mutex mutex_;
  std::atomic<bool> planned_ = false;
  std::optional<Plan> plan_;
};

/// For the program's own operators, and for those that cannot run at all.
void run_unplanned(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (DryRun* dry = current_dry_run()) return dry->run(op, *stack);
  Plan(op, c10::DispatchKey::CPU).run(op, *stack);
}

class WrittenKernel final : public c10::OperatorKernel {
 public:
  explicit WrittenKernel(c10::KernelFunction kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (DryRun* dry = current_dry_run()) return dry->run(op, *stack);
    kernel_.callBoxed(op, keys, stack);
  }

 private:
  c10::KernelFunction kernel_;
};

/// These only build a sparse tensor, take it apart or copy it, which they do on any device.
bool arranges_sparse_parts(std::string_view name) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"_coalesced_",
                                       "_dimI",
                                       "_dimV",
                                       "_indices",
                                       "_nnz",
                                       "_sparse_coo_tensor_with_dims",
                                       "_sparse_coo_tensor_with_dims_and_tensors",
                                       "_values",
                                       "clone",
                                       "copy_",
                                       "copy_sparse_to_sparse_",
                                       "dense_dim",
                                       "empty",
                                       "empty_like",
                                       "indices",
                                       "is_coalesced",
                                       "resize_as_sparse_",
                                       "sparse_dim",
                                       "sparse_resize_",
                                       "sparse_resize_and_clear_",
                                       "values",
                                       "zero_"});
  return std::ranges::find(kNames, name.substr(name.find("::") + 2)) != kNames.end();
}

/// A new sparse tensor is on the current device, so that must be the one that the call names.
void arrange_sparse_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isDevice()) device = argument.toDevice();
    if (argument.isTensor() && argument.toTensor().is_cuda() && !device)
      device = argument.toTensor().device();
  }
  const c10::OptionalDeviceGuard guard(device);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

torch::CppFunction planned(c10::DispatchKey cpu_key) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<PlannedKernel>(cpu_key));
}

/// These have one kernel for all devices, which reaches for CUDA code when it sees a GPU tensor.
bool picks_kernel_by_device(const c10::OperatorName& name) {
  if (name.name == "aten::mode") return name.overload_name == "values";
  return name.overload_name.empty() &&
         (name.name == "aten::convolution" || name.name == "aten::_convolution" ||
          name.name == "aten::convolution_backward");
}

}  // namespace

void register_kernel(torch::Library& aten, const char* name, c10::KernelFunction kernel) {
  aten.impl(name, torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<WrittenKernel>(std::move(kernel))));
}

void register_cpu_fallback(torch::Library& aten) {
  static auto* const sparse = new torch::Library(torch::Library::IMPL, "aten",
                                                 c10::DispatchKey::SparseCUDA, __FILE__, __LINE__);
  // A backend fallback alone would lose to composite kernels, which are slower and round
  // differently than the CPU's.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const c10::OperatorHandle op = dispatcher.findOp(name).value();
    if (op.hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) {
      sparse->impl(c10::toString(name).c_str(),
                   arranges_sparse_parts(name.name)
                       ? torch::CppFunction::makeFromBoxedFunction<&arrange_sparse_parts>()
                       : planned(c10::DispatchKey::SparseCPU));
    }
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || picks_kernel_by_device(name)) {
      aten.impl(c10::toString(name).c_str(), planned(c10::DispatchKey::CPU));
    }
  }

  static auto* const others =
      new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFromBoxedFunction<&run_unplanned>());
}

}  // namespace lockstep::test::gpu_internal
