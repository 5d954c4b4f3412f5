// The vector type over NEON. isa/portable/vec.h says what each function does.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "isa/compiler.h"
#include "isa/table.h"

namespace qk {
namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 12;  // 24 of 32 registers
constexpr bool kFused = true;

struct Floats {
  float32x4_t v;
};
struct Ints {
  uint32x4_t v;  // unsigned, since GCC takes a signed vector's sums never to wrap
};

QK_INLINE int32x4_t as_signed(Ints x) { return vreinterpretq_s32_u32(x.v); }
QK_INLINE Ints from_signed(int32x4_t x) { return {vreinterpretq_u32_s32(x)}; }

QK_INLINE Floats load(const float* from) { return {vld1q_f32(from)}; }
QK_INLINE Ints load_ints(const void* from) {
  return {vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t*>(from)))};
}
QK_INLINE Ints load(const int8_t* from) {
  int32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return from_signed(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))))));
}
QK_INLINE Floats load_halves(const void* from) {
  return {vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(from))))};
}
QK_INLINE void store(float* to, Floats x) { vst1q_f32(to, x.v); }
QK_INLINE void store(int32_t* to, Ints x) { vst1q_s32(to, as_signed(x)); }
QK_INLINE void store(int16_t* to, Ints x) { vst1_s16(to, vmovn_s32(as_signed(x))); }
QK_INLINE void store(int8_t* to, Ints x) {
  const uint16x4_t words = vmovn_u32(x.v);
  const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(words, words))), 0);
  std::memcpy(to, &bytes, sizeof bytes);
}

QK_INLINE Floats splat(float x) { return {vdupq_n_f32(x)}; }
QK_INLINE Ints splat(int32_t x) { return {vdupq_n_u32(uint32_t(x))}; }
QK_INLINE float first(Floats x) { return vgetq_lane_f32(x.v, 0); }

QK_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.v, b.v)}; }
QK_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.v, b.v)}; }
QK_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.v, b.v)}; }
QK_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.v, b.v)}; }
QK_INLINE Floats fma(Floats a, Floats b, Floats c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
QK_INLINE Floats min(Floats a, Floats b) { return {vminq_f32(a.v, b.v)}; }
QK_INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.v, b.v)}; }
QK_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return {vbslq_f32(vcltq_f32(a.v, b.v), yes.v, no.v)};
}

QK_INLINE Ints operator+(Ints a, Ints b) { return {vaddq_u32(a.v, b.v)}; }
QK_INLINE Ints operator-(Ints a, Ints b) { return {vsubq_u32(a.v, b.v)}; }
QK_INLINE Ints operator*(Ints a, Ints b) { return {vmulq_u32(a.v, b.v)}; }
QK_INLINE Ints operator&(Ints a, Ints b) { return {vandq_u32(a.v, b.v)}; }
QK_INLINE Ints operator^(Ints a, Ints b) { return {veorq_u32(a.v, b.v)}; }
QK_INLINE Ints operator<<(Ints a, int bits) { return {vshlq_u32(a.v, vdupq_n_s32(bits))}; }
QK_INLINE Ints operator>>(Ints a, int bits) { return {vshlq_u32(a.v, vdupq_n_s32(-bits))}; }
QK_INLINE Ints max(Ints a, Ints b) { return from_signed(vmaxq_s32(as_signed(a), as_signed(b))); }
QK_INLINE Ints max_unsigned(Ints a, Ints b) { return {vmaxq_u32(a.v, b.v)}; }

QK_INLINE Ints as_ints(Floats x) { return {vreinterpretq_u32_f32(x.v)}; }
QK_INLINE Floats as_floats(Ints x) { return {vreinterpretq_f32_u32(x.v)}; }
QK_INLINE Floats to_floats(Ints x) { return {vcvtq_f32_s32(as_signed(x))}; }
QK_INLINE Ints to_ints(Floats x) { return from_signed(vcvtnq_s32_f32(x.v)); }

QK_INLINE Floats evens(Floats a, Floats b) { return {vuzp1q_f32(a.v, b.v)}; }
QK_INLINE Floats odds(Floats a, Floats b) { return {vuzp2q_f32(a.v, b.v)}; }
template <int kDistance>
QK_INLINE Floats exchange(Floats x) {
  if constexpr (kDistance == 1) return {vrev64q_f32(x.v)};
  return {vextq_f32(x.v, x.v, 2)};
}

}  // namespace
}  // namespace qk
