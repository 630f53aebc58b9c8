// How an op's args.h declares its kernels.
#pragma once

#include "kernel/cpu/runtime.h"

// The build defines this for a binary that is loaded only where that instruction set is in use.
#if !defined(PRECISE_ONLY_ISA) && !defined(__x86_64__)
#define PRECISE_ONLY_ISA baseline
#endif

// Declares `cpu::<instruction set>::name`, and `cpu::name()`, which returns the one in use.
#ifndef PRECISE_ONLY_ISA
#define PRECISE_DECLARE_CPU_KERNELS(Table, name)                                                 \
  namespace baseline {                                                                           \
  extern const Table name;                                                                       \
  }                                                                                              \
  namespace avx2 {                                                                               \
  extern const Table name;                                                                       \
  }                                                                                              \
  namespace avx512 {                                                                             \
  extern const Table name;                                                                       \
  }                                                                                              \
  inline const Table& name() {                                                                   \
    const Isa isa = active_isa();                                                                \
    return isa == Isa::kAvx512 ? avx512::name : isa == Isa::kAvx2 ? avx2::name : baseline::name; \
  }
#else
#define PRECISE_DECLARE_CPU_KERNELS(Table, name) \
  namespace PRECISE_ONLY_ISA {                   \
  extern const Table name;                       \
  }                                              \
  inline const Table& name() {                   \
    return PRECISE_ONLY_ISA::name;               \
  }
#endif

// The same, and `cuda::name`.
#define PRECISE_DECLARE_KERNELS(Table, name) \
  namespace cpu {                            \
  PRECISE_DECLARE_CPU_KERNELS(Table, name)   \
  }                                          \
  namespace cuda {                           \
  extern const Table name;                   \
  }
