// One autograd node for all ops, shaped like those that torchgen generates. A
// torch::autograd::Function would be shorter, but has no forward mode and fails under torch.func.
#include "core/autograd.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <mutex>

#include "core/autograd_compat.h"
#include "ops/cast/schema.h"

namespace precise {
namespace {

namespace compiled = torch::dynamo::autograd;

constexpr uint64_t kForwardLevel = 0;  // torch has only this one

bool any_defined(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor& t) { return t.defined(); });
}

bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(kForwardLevel).defined();
}

// A tangent can have another dtype than its primal: a 0-d tensor times a number gets a float64 one.
Tensor tangent_of(const Tensor& tensor) {
  return has_tangent(tensor) ? cast_if_needed(tensor._fw_grad(kForwardLevel), tensor.scalar_type())
                             : Tensor();
}

Tensor primal_of(const Tensor& tensor) {
  return has_tangent(tensor) ? tensor._fw_primal(kForwardLevel) : tensor;
}

Tensors map(const Tensors& tensors, Tensor (*f)(const Tensor&)) {
  Tensors results(tensors.size());
  std::transform(tensors.begin(), tensors.end(), results.begin(), f);
  return results;
}

// Which op a node differentiates: the op itself, or its backward op, whose first argument is the
// gradient. See Note [Derivatives].
struct Rule {
  const Derivatives* derivatives;
  bool of_backward;

  std::string name() const {
    return c10::str(derivatives->name, of_backward ? "BackwardBackward" : "Backward");
  }

  Tensors operator()(const Tensors& grads, Call call, const std::vector<bool>& wanted) const {
    if (!any_defined(grads) || std::count(wanted.begin(), wanted.end(), true) == 0) {
      return Tensors(wanted.size());
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (!of_backward) {
      return derivatives->vjp(call, grads[0], wanted);
    }
    const Tensor grad = call.inputs.front();
    call.inputs.erase(call.inputs.begin());
    Tensors results = derivatives->hvp(call, grad, grads, {wanted.begin() + 1, wanted.end()});
    results.insert(
        results.begin(), wanted[0] ? derivatives->jvp(call, grads).expand_as(grad) : Tensor());
    return results;
  }
};

class OpNode final : public torch::autograd::Node {
 public:
  OpNode(Rule rule, const Call& call, const std::vector<bool>& save)
      : rule_(rule), options_(call.options) {
    set_next_edges(torch::autograd::collect_next_edges(call.inputs));
    saved_.reserve(call.inputs.size());
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      saved_.emplace_back(save[i] ? call.inputs[i] : Tensor(), /*is_output=*/false);
    }
  }

  std::string name() const override {
    return rule_.name();
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved_) {
      variable.reset_data();
    }
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(name());
    args.collect(saved_, /*is_output=*/false);
    args.collect(options_);
  }

  // Compiled autograd puts a call of a pure function into its graph, with the node's state as
  // arguments.
  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& swapped) override {
    swapped.before(saved_);
    compiled::PackedArgs packed;
    packed.pack(unpack());
    packed.pack(options_);
    packed.pack(wanted());
    const std::vector<c10::IValue> state = std::move(packed).vec();
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& value : state) {
      schema.push_back(value.type());
    }
    const auto function = [rule = rule_](
                              const Tensors& grads, const std::vector<c10::IValue>& state) {
      compiled::PackedArgs packed(state);
      Call call{packed.unpack<Tensors>(), packed.unpack<Options>()};
      return rule(grads, std::move(call), packed.unpack<std::vector<bool>>());
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound = python->bind_function(
        swapped.get_py_compiler(), name(), function, schema, /*is_custom_function=*/true,
        /*is_traceable=*/true);
    Tensors results = python->call_function(
        swapped.get_py_compiler(), "apply_functional", bound, grads, state,
        compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
            compiled::get_input_metadata(next_edges())));
    swapped.after(saved_);
    return results;
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return rule_(grads, {unpack(), options_}, wanted());
  }

  Tensors unpack() const {
    Tensors tensors;
    tensors.reserve(saved_.size());
    for (const auto& variable : saved_) {
      tensors.push_back(variable.unpack());
    }
    return tensors;
  }

  std::vector<bool> wanted() const {
    std::vector<bool> wanted(saved_.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      wanted[i] = task_should_compute_output(i);
    }
    return wanted;
  }

  const Rule rule_;
  const Options options_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

void attach_node(
    Rule rule, const Call& call, const std::vector<bool>& save, const Tensors& results) {
  if (torch::autograd::compute_requires_grad(call.inputs)) {
    const NodePointer node = make_node<OpNode>(rule, call, save);
    torch::autograd::set_history(results, node);
    announce_node(node);
  }
}

void set_tangent(const Tensor& result, const Tensor& tangent) {
  if (result.defined() && tangent.defined()) {
    result._set_fw_grad(tangent.expand_as(result), kForwardLevel, /*is_inplace_op=*/false);
  }
}

}  // namespace

bool is_tracked(const Tensor& tensor) {
  return tensor.defined() &&
         ((tensor.requires_grad() && c10::GradMode::is_enabled()) || has_tangent(tensor));
}

Tensors sum_like_inputs(const Call& call, const Tensors& terms, const std::vector<bool>& wanted) {
  Tensors sums(terms.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = wanted[i] ? sum_like(call.inputs[i], terms[i]) : Tensor();
  }
  return sums;
}

void record_call(
    const Derivatives& derivatives,
    const Call& call,
    const std::vector<bool>& save,
    const Tensor& result) {
  attach_node({&derivatives, /*of_backward=*/false}, call, save, {result});
  if (const Tensors tangents = map(call.inputs, tangent_of); any_defined(tangents)) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    set_tangent(result, derivatives.jvp({map(call.inputs, primal_of), call.options}, tangents));
  }
}

void record_backward_call(
    const Derivatives& derivatives, const Call& call, const Tensor& grad, const Tensors& results) {
  Call with_grad = call;
  with_grad.inputs.insert(with_grad.inputs.begin(), grad);
  const std::vector<bool> save(with_grad.inputs.size(), true);
  attach_node({&derivatives, /*of_backward=*/true}, with_grad, save, results);

  const Tensor grad_tangent = tangent_of(grad);
  const Tensors tangents = map(call.inputs, tangent_of);
  if (!grad_tangent.defined() && !any_defined(tangents)) {
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Call primal{map(call.inputs, primal_of), call.options};
  std::vector<bool> wanted;
  for (const Tensor& result : results) {
    wanted.push_back(result.defined());
  }
  const Tensors none(results.size());
  const Tensors first =
      grad_tangent.defined() ? derivatives.vjp(primal, grad_tangent, wanted) : none;
  const Tensors second =
      any_defined(tangents) ? derivatives.hvp(primal, primal_of(grad), tangents, wanted) : none;
  for (size_t i = 0; i < results.size(); ++i) {
    set_tangent(results[i], add_defined(first[i], second[i]));
  }
}

}  // namespace precise
