#pragma once

// The compiler's own vector types, at the width that the build asks for. Any width compiles for any
// processor, so the tests can run them all. Only this file knows of an instruction set.
//
// The linker keeps one copy of an inline function, and must not pick one that needs these
// instructions for other code. So all that this folder defines is in a namespace of its target, and
// it calls nothing from outside that is too large to inline. tests/tools/test_simd.py checks that.

#include <cstdint>
#include <cstring>

#include "runtime/kernels/range.h"

#if MILLRACE_LANES == 16 && defined(__AVX512F__)
#define MILLRACE_AVX512
#include <immintrin.h>
#elif MILLRACE_LANES == 8 && defined(__AVX2__)
#define MILLRACE_AVX2
#include <immintrin.h>
#elif MILLRACE_LANES == 4 && defined(__aarch64__)
#define MILLRACE_NEON
#include <arm_neon.h>
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled, and every function
// that takes them is inlined.
#define MILLRACE_UNROLL _Pragma("GCC unroll 36")
#define MILLRACE_INLINE [[gnu::always_inline]] inline

namespace millrace::kernels::MILLRACE_TARGET {

inline constexpr Index kLanes = MILLRACE_LANES;

using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
using Integers [[gnu::vector_size(kLanes * sizeof(float))]] = std::int32_t;

MILLRACE_INLINE Vector splat(float value) { return value - Vector{}; }

/// a b + c. The compiler may fuse nothing on its own, so that a formula gives the same bits in
/// every kernel that has it.
MILLRACE_INLINE Vector fma(Vector a, Vector b, Vector c) {
#if defined(MILLRACE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MILLRACE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(MILLRACE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return (a * b) + c;
#endif
}

MILLRACE_INLINE Vector fma(float a, Vector b, Vector c) { return fma(splat(a), b, c); }

MILLRACE_INLINE Vector sqrt(Vector x) {
#if defined(MILLRACE_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(MILLRACE_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(MILLRACE_NEON)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
#endif
}

/// Whether no bit is set.
MILLRACE_INLINE bool is_zero(Integers bits) {
#if defined(MILLRACE_AVX512)
  return _mm512_test_epi32_mask(reinterpret_cast<__m512i>(bits), reinterpret_cast<__m512i>(bits)) ==
         0;
#elif defined(MILLRACE_AVX2)
  return _mm256_testz_si256(reinterpret_cast<__m256i>(bits), reinterpret_cast<__m256i>(bits)) != 0;
#else
  std::int32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    any |= bits[lane];
  }
  return any == 0;
#endif
}

// As in libtorch, these keep a NaN in `x`.
MILLRACE_INLINE Vector at_least(Vector x, Vector low) { return low > x ? low : x; }
MILLRACE_INLINE Vector at_most(Vector x, Vector high) { return high < x ? high : x; }

// How much of a vector a load or a store touches.
struct Whole {};
struct Part {
  /// From 1 to `kLanes`.
  Index lanes;
};

MILLRACE_INLINE Vector load(const float* from, Whole = {}) {
  using Unaligned [[gnu::aligned(sizeof(float))]] = Vector;
  return *reinterpret_cast<const Unaligned*>(from);
}

MILLRACE_INLINE void store(float* to, Vector values, Whole = {}) {
  using Unaligned [[gnu::aligned(sizeof(float))]] = Vector;
  *reinterpret_cast<Unaligned*>(to) = values;
}

/// The other lanes are zero.
MILLRACE_INLINE Vector load(const float* from, Part part) {
#if defined(MILLRACE_AVX512)
  return _mm512_maskz_loadu_ps((1U << part.lanes) - 1, from);
#elif defined(MILLRACE_AVX2)
  const Integers wanted = Integers{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(part.lanes);
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(wanted));
#else
  Vector values{};
  std::memcpy(&values, from, part.lanes * sizeof(float));
  return values;
#endif
}

MILLRACE_INLINE void store(float* to, Vector values, Part part) {
#if defined(MILLRACE_AVX512)
  _mm512_mask_storeu_ps(to, (1U << part.lanes) - 1, values);
#elif defined(MILLRACE_AVX2)
  // AMD's masked store is several times slower than this.
  if (part.lanes == kLanes) {
    store(to, values);
    return;
  }
  __m128 rest = _mm256_castps256_ps128(values);
  if ((part.lanes & 4) != 0) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(values, 1);
    to += 4;
  }
  if ((part.lanes & 2) != 0) {
    _mm_storel_pi(reinterpret_cast<__m64*>(to), rest);
    rest = _mm_movehl_ps(rest, rest);
    to += 2;
  }
  if ((part.lanes & 1) != 0) {
    _mm_store_ss(to, rest);
  }
#else
  std::memcpy(to, &values, part.lanes * sizeof(float));
#endif
}

/// Calls `visit` with the offset of each vector in `count` floats, and with its Whole or Part.
template <class Visit>
MILLRACE_INLINE void for_each_vector(Index count, const Visit& visit) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    visit(at, Whole{});
  }
  if (at < count) {
    visit(at, Part{count - at});
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
