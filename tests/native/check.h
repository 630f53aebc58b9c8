// The little that these test programs need from a test framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

// Printed when a check fails.
inline std::string context;

inline void check(bool holds, const char* what, int line = __builtin_LINE()) {
  if (!holds) {
    std::fprintf(stderr, "line %d: %s [%s]\n", line, what, context.c_str());
    std::exit(EXIT_FAILURE);
  }
}
