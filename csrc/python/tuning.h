// Lets benchmarks and tests change the CUDA launch constants. Not safe while an op runs.
#pragma once

#include <pybind11/pybind11.h>

#include "kernel/cuda/plan.h"

namespace precise::cuda {

inline void bind_tuning(pybind11::module_& module) {
  const Tuning defaults;
  module.def(
      "set_cuda_tuning",
      [](int target_blocks, int max_packs_per_thread, int min_tile_packs) {
        if (target_blocks < 1 || max_packs_per_thread < 1 || min_tile_packs < 1) {
          throw pybind11::value_error("set_cuda_tuning: every constant must be positive");
        }
        tuning = {target_blocks, max_packs_per_thread, min_tile_packs};
      },
      "Sets the launch constants; those left out return to their defaults.",
      pybind11::arg("target_blocks") = defaults.target_blocks,
      pybind11::arg("max_packs_per_thread") = defaults.max_packs_per_thread,
      pybind11::arg("min_tile_packs") = defaults.min_tile_packs);
}

}  // namespace precise::cuda
