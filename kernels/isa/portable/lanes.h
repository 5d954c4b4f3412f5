// 16 bytes of numbers with lane-wise operators. GCC and Clang map theirs to whatever vectors the target has.
#pragma once

namespace qk {
namespace {

#if defined(__GNUC__) && !defined(QK_PLAIN_ARRAYS)

template <class T>
using Lanes __attribute__((vector_size(16))) = T;

template <class Vector>
inline Vector where_less(Vector a, Vector b, Vector yes, Vector no) {
  return a < b ? yes : no;
}

#else

template <class T>
struct Lanes {
  static constexpr int kCount = 16 / sizeof(T);

  T& operator[](int lane) { return values[lane]; }
  T operator[](int lane) const { return values[lane]; }

  T values[kCount];
};

#define QK_OPERATOR(sign, Right, right)                                   \
  template <class T>                                                      \
  inline Lanes<T> operator sign(Lanes<T> a, Right b) {                    \
    for (int i = 0; i < Lanes<T>::kCount; ++i) a[i] = T(a[i] sign right); \
    return a;                                                             \
  }
QK_OPERATOR(+, Lanes<T>, b[i])
QK_OPERATOR(-, Lanes<T>, b[i])
QK_OPERATOR(*, Lanes<T>, b[i])
QK_OPERATOR(/, Lanes<T>, b[i])
QK_OPERATOR(&, Lanes<T>, b[i])
QK_OPERATOR(^, Lanes<T>, b[i])
QK_OPERATOR(<<, int, b)
QK_OPERATOR(>>, int, b)

template <class Vector>
inline Vector where_less(Vector a, Vector b, Vector yes, Vector no) {
  for (int i = 0; i < Vector::kCount; ++i) no[i] = a[i] < b[i] ? yes[i] : no[i];
  return no;
}

#endif

}  // namespace
}  // namespace qk
