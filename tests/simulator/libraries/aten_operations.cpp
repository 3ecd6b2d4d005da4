// Every ATen operation that has no stand-in of its own runs LibTorch's CPU kernel on the simulated
// GPU's memory, as one launch.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "tests/simulator/gpu/machine.h"
#include "tests/simulator/libraries/tensors.h"

namespace conclave::simulator {
namespace {

using at::Tensor;
using c10::IValue;

// Returns `value` with `change` applied to its tensor, or to each tensor in its list.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

bool is_product(const std::string& name) {
  return name.ends_with("mm") || name == "aten::mv" || name.find("_attention") != std::string::npos;
}

// One ATen operation with its arguments. It owns no device tensor, so a graph can keep it.
class Call {
 public:
  // The results that are returned to the operation's caller.
  struct Outputs {
    at::Device device = at::kCPU;
    std::map<const c10::TensorImpl*, Tensor> written;  // device outputs, by their CPU alias
    torch::jit::Stack returned;
  };

  Call(const c10::OperatorHandle& operation, const torch::jit::Stack& arguments, Outputs& outputs)
      : operation_(operation), name_(operation.schema().name()) {
    for (const c10::Argument& argument : operation.schema().arguments()) {
      const IValue& value = arguments[arguments_.size()];
      const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
      if (value.isDevice()) outputs.device = value.toDevice();
      arguments_.push_back(value.isDevice() ? IValue(at::Device(at::kCPU))
                                            : map_tensors(value, [&](const Tensor& tensor) {
                                                if (tensor.is_cpu())
                                                  return check_host_argument(tensor, writes);
                                                outputs.device = tensor.device();
                                                const bool overwrites = argument.is_out() ||
                                                                        name_ == "aten::fill_" ||
                                                                        name_ == "aten::zero_";
                                                if (writes && !overwrites)
                                                  operands_.emplace_back(tensor, false);
                                                const Tensor& values =
                                                    operands_.emplace_back(tensor, writes).values;
                                                if (writes)
                                                  outputs.written[values.unsafeGetTensorImpl()] =
                                                      tensor;
                                                return values;
                                              }));
    }
  }

  // The first run is passed `outputs`, and allocates the results. A graph replay passes null, and
  // writes to the same memory.
  void run(Outputs* outputs) {
    const Count counted = is_product(name_) ? Count::product_bytes : Count::bytes;
    for (const Operand& operand : operands_) operand.use(name_, counted);
    torch::jit::Stack stack = arguments_;
    operation_.callBoxed(stack);
    size_t next = 0;
    for (const IValue& result : stack) {
      IValue returned = map_tensors(result, [&](const Tensor& values) {
        Tensor tensor = outputs ? place(values, *outputs) : Tensor();
        if (outputs) results_.emplace_back(tensor, true);
        const Operand& target = results_[next++];
        if (target.values.data_ptr() == values.data_ptr()) return tensor;  // written in place
        target.use(name_, counted);
        target.values.copy_(values);
        return tensor;
      });
      if (outputs) outputs->returned.push_back(std::move(returned));
    }
  }

 private:
  // The only host tensors that a GPU operation accepts are scalars, passed by value, and indices,
  // which it copies synchronously.
  [[nodiscard]] Tensor check_host_argument(const Tensor& tensor, bool writes) const {
    const bool indexes = name_ == "aten::index" || name_ == "aten::_index_put_impl_";
    if (writes || (tensor.dim() > 0 && !indexes))
      violation(name_, " is given tensors on both the host and the GPU");
    if (tensor.dim() > 0) Stream::current()->synchronize("a copy of indices");
    return tensor;
  }

  static Tensor place(const Tensor& values, const Outputs& outputs) {
    const auto given = outputs.written.find(values.unsafeGetTensorImpl());
    if (given != outputs.written.end()) return given->second.resize_(values.sizes());
    return at::empty_strided(values.sizes(), values.strides(),
                             values.options().device(outputs.device));
  }

  c10::OperatorHandle operation_;
  std::string name_;
  torch::jit::Stack arguments_;
  std::vector<Operand> operands_;
  std::vector<Operand> results_;
};

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu_kernel>());
}

}  // namespace

void run_on_cpu_kernel(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (alias && !alias->isWrite()) {  // a view, which touches no memory
    return operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  Call::Outputs outputs;
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto call = std::make_shared<Call>(operation, arguments, outputs);
  launch([call, first = &outputs]() mutable { call->run(std::exchange(first, nullptr)); });
  if (operation.hasTag(at::Tag::data_dependent_output) ||
      operation.hasTag(at::Tag::dynamic_output_shape)) {
    Stream::current()->synchronize(schema.name());
  }
  std::ranges::move(outputs.returned, std::back_inserter(*stack));
}

}  // namespace conclave::simulator
