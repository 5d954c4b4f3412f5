// Hints that compilers spell differently.
#pragma once

#if defined(__GNUC__) || defined(__clang__)
#define QK_INLINE inline __attribute__((always_inline))
#define QK_LAMBDA __attribute__((always_inline))
#define QK_NOINLINE __attribute__((noinline))
#define QK_UNROLL _Pragma("GCC unroll 16")
#define QK_ROLLED _Pragma("GCC unroll 1")
#define QK_PREFETCH(address) __builtin_prefetch(address, 0, 3)
#define QK_PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)
#else
#include <intrin.h>
#define QK_INLINE __forceinline
#define QK_LAMBDA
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

// Makes the compiler forget what it knows of a pointer. Left alone, GCC keeps copies of what a tile has loaded or
// stored through it, until the sums spill.
#ifdef __GNUC__
#define QK_OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))
#else
#define QK_OPAQUE(pointer) (void)0
#endif
