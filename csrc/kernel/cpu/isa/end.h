// Closes what PRECISE_TARGET opened.
#pragma once

#if defined(__clang__) && PRECISE_VECTOR_BYTES > 16
#pragma clang attribute pop
#endif
