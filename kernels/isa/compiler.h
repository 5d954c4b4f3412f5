// Hints that compilers spell differently.
#pragma once

#if defined(__GNUC__) || defined(__clang__)
#define QK_INLINE inline __attribute__((always_inline))
#define QK_NOINLINE __attribute__((noinline))
#define QK_UNROLL _Pragma("GCC unroll 16")
#define QK_ROLLED _Pragma("GCC unroll 1")
#define QK_PREFETCH(address) __builtin_prefetch(address, 0, 3)
#define QK_PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)
#else
#include <intrin.h>
#define QK_INLINE __forceinline
#define QK_NOINLINE __declspec(noinline)
#define QK_UNROLL
#define QK_ROLLED
#ifdef _M_X64
#define QK_PREFETCH(address) _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0)
#define QK_PREFETCH_L2(address) _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1)
#else
#define QK_PREFETCH(address) __prefetch(address)
#define QK_PREFETCH_L2(address) __prefetch(address)
#endif
#endif

// Holds a vector in a register at this point. Without it GCC reorders a tile's integer sums until they spill.
#if defined(__GNUC__) && defined(__x86_64__)
#define QK_PIN(vector) __asm__("" : "+v"(vector))
#else
#define QK_PIN(vector)
#endif
