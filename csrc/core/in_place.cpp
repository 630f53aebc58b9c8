#include "core/in_place.h"

#include "core/autograd.h"

namespace precise {
namespace {

// Calls `f(argument's name, tensor)` for each tensor that the call on top of `stack` writes to.
template <class F>
void for_each_written(const c10::OperatorHandle& op, const c10::Stack& stack, const F& f) {
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = arguments[i].alias_info();
    if (!alias || !alias->isWrite()) {
      continue;
    }
    const c10::IValue& value = stack[stack.size() - arguments.size() + i];
    for (const c10::IValue& entry : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (entry.isTensor() && entry.toTensor().defined()) {
        f(arguments[i].name(), entry.toTensor());
      }
    }
  }
}

void refuse_if_tracked(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  for_each_written(op, *stack, [&](const std::string& name, const Tensor& tensor) {
    TORCH_CHECK(
        !is_tracked(tensor), op.schema().name(), ": it has no derivative and writes to ", name,
        ", which requires grad. Call it under torch.no_grad().");
  });
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Before the writing, so that an inference tensor is refused while nothing has changed.
void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  for_each_written(op, *stack, [](const std::string&, const Tensor& tensor) {
    tensor.unsafeGetTensorImpl()->bump_version();
  });
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

void register_in_place(torch::Library& library, const char* name) {
  using c10::DispatchKey;
  using torch::CppFunction;
  library.impl(
      name, DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<refuse_if_tracked>());
  library.impl(
      name, DispatchKey::ADInplaceOrView, CppFunction::makeFromBoxedFunction<bump_versions>());
}

}  // namespace precise
