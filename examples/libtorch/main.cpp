// precise::srelu from C++, under autocast and with backward. Exits with 1 if a result is wrong.
#include <ATen/autocast_mode.h>
#include <precise.h>
#include <torch/csrc/autograd/generated/variable_factories.h>

#include <iostream>

int main() {
  const at::Tensor x = torch::tensor({-3.0f, 0.5f, 5.0f}, at::requires_grad());
  const auto parameter = [](float value) { return torch::tensor({value}, at::requires_grad()); };
  const at::Tensor alpha_r = parameter(0.25f);

  at::autocast::set_autocast_enabled(at::kCPU, true);
  const at::Tensor y = precise::srelu(x, parameter(-1), parameter(1), parameter(0.5f), alpha_r);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  y.sum().backward();

  std::cout << "y:\n" << y << "\ndx:\n" << x.grad() << "\nd alpha_r:\n" << alpha_r.grad() << "\n";
  const bool right = y.scalar_type() == at::kBFloat16 &&
                     y.equal(torch::tensor({-2.0f, 0.5f, 2.0f}, at::kBFloat16)) &&
                     x.grad().equal(torch::tensor({0.5f, 1.0f, 0.25f})) &&
                     alpha_r.grad().equal(torch::tensor({4.0f}));
  return right ? 0 : 1;
}
