// The switch that turns one mutant on. Every mutated file includes it.
#pragma once

#include <cstdint>
#include <cstdlib>

#pragma GCC visibility push(default)
extern "C" {
// The number of the mutant that is on. A program takes it from the environment.
[[gnu::used]] inline uint32_t planted_mutant =
    std::getenv("PLANTED_MUTANT") ? std::strtoul(std::getenv("PLANTED_MUTANT"), nullptr, 10) : 0;
// The places that have been reached, by the low bits of their mutants' numbers.
[[gnu::used]] inline bool planted_reached[1 << 16];
}
#pragma GCC visibility pop

#ifdef __SANITIZE_ADDRESS__
#define PLANTED(number) (planted_mutant == number)
#else
#define PLANTED(number) (planted_reached[number % (1 << 16)] = true, planted_mutant == number)
#endif
