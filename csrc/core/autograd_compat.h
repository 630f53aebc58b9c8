// Everything in which autograd's C++ interface differs between the torch releases we support.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>

namespace precise {

// Older releases own nodes through std::shared_ptr, newer ones through c10::intrusive_ptr.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class T, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    // deleteNode, found by argument, frees a long chain of nodes without recursion.
    return std::shared_ptr<T>(
        new T(std::forward<Arguments>(arguments)...), [](auto* node) { deleteNode(node); });
  }
}

// To be called once a node is complete and attached to its outputs.
inline void announce_node([[maybe_unused]] const NodePointer& node) {
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  torch::autograd::fire_node_creation_hooks(node);
#endif
}

}  // namespace precise
