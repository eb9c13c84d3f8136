// The parts of the C library that device code can use, since NVRTC comes with no standard headers.
// Every standard header's name stands for this one file. NVRTC itself declares size_t, NULL,
// assert, printf, memcpy, memset and the functions of math.h.
#pragma once

// The 64-bit types are long long, as they are in the toolkit's own headers under NVRTC.
#define OVD_INTEGERS(bits, type)                                                     \
    typedef signed type int##bits##_t, int_least##bits##_t, int_fast##bits##_t;      \
    typedef unsigned type uint##bits##_t, uint_least##bits##_t, uint_fast##bits##_t; \
    namespace std                                                                    \
    {                                                                                \
    using ::int##bits##_t, ::int_least##bits##_t, ::int_fast##bits##_t;              \
    using ::uint##bits##_t, ::uint_least##bits##_t, ::uint_fast##bits##_t;           \
    }
OVD_INTEGERS(8, char)
OVD_INTEGERS(16, short)
OVD_INTEGERS(32, int)
OVD_INTEGERS(64, long long)
#undef OVD_INTEGERS

typedef int64_t intptr_t, intmax_t;
typedef uint64_t uintptr_t, uintmax_t;

namespace std
{
using ::intptr_t, ::intmax_t, ::uintptr_t, ::uintmax_t, ::size_t, ::ptrdiff_t;
using nullptr_t = decltype(nullptr);
using ::isnan, ::isinf, ::isfinite, ::signbit;
using ::printf, ::memcpy, ::memset, ::abs, ::labs, ::llabs;

#define OVD_MATH(name) ::name, ::name##f
using OVD_MATH(fabs), OVD_MATH(fmin), OVD_MATH(fmax), OVD_MATH(fdim), OVD_MATH(fma);
using OVD_MATH(sqrt), OVD_MATH(cbrt), OVD_MATH(hypot), OVD_MATH(pow);
using OVD_MATH(exp), OVD_MATH(exp2), OVD_MATH(expm1), OVD_MATH(erf), OVD_MATH(erfc);
using OVD_MATH(log), OVD_MATH(log2), OVD_MATH(log10), OVD_MATH(log1p), OVD_MATH(logb);
using OVD_MATH(sin), OVD_MATH(cos), OVD_MATH(tan), OVD_MATH(sinh), OVD_MATH(cosh), OVD_MATH(tanh);
using OVD_MATH(asin), OVD_MATH(acos), OVD_MATH(atan), OVD_MATH(atan2);
using OVD_MATH(asinh), OVD_MATH(acosh), OVD_MATH(atanh), OVD_MATH(lgamma), OVD_MATH(tgamma);
using OVD_MATH(floor), OVD_MATH(ceil), OVD_MATH(trunc), OVD_MATH(round), OVD_MATH(rint);
using OVD_MATH(nearbyint), OVD_MATH(lround), OVD_MATH(llround), OVD_MATH(lrint), OVD_MATH(llrint);
using OVD_MATH(fmod), OVD_MATH(remainder), OVD_MATH(modf), OVD_MATH(copysign), OVD_MATH(nextafter);
using OVD_MATH(frexp), OVD_MATH(ldexp), OVD_MATH(scalbn), OVD_MATH(ilogb);
#undef OVD_MATH
} // namespace std

// <cuda/std/climits>, <cuda/std/cstdint> and <cuda/std/cfloat> define the same macros in other
// words. The compiler's warning about that says nothing about the kernel.
#pragma nv_diag_suppress 47

#define CHAR_BIT 8
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define CHAR_MIN (char(-1) < 0 ? SCHAR_MIN : 0)
#define CHAR_MAX (char(-1) < 0 ? SCHAR_MAX : UCHAR_MAX)
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-INT_MAX - 1)
#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#define LONG_MIN (-LONG_MAX - 1)
#define LONG_MAX 9223372036854775807L
#define ULONG_MAX 18446744073709551615UL
#define LLONG_MIN (-LLONG_MAX - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL

#define INT8_MIN SCHAR_MIN
#define INT8_MAX SCHAR_MAX
#define UINT8_MAX UCHAR_MAX
#define INT16_MIN SHRT_MIN
#define INT16_MAX SHRT_MAX
#define UINT16_MAX USHRT_MAX
#define INT32_MIN INT_MIN
#define INT32_MAX INT_MAX
#define UINT32_MAX UINT_MAX
#define INT64_MIN LLONG_MIN
#define INT64_MAX LLONG_MAX
#define UINT64_MAX ULLONG_MAX
#define INTPTR_MIN LLONG_MIN
#define INTPTR_MAX LLONG_MAX
#define UINTPTR_MAX ULLONG_MAX
#define INTMAX_MIN LLONG_MIN
#define INTMAX_MAX LLONG_MAX
#define UINTMAX_MAX ULLONG_MAX
#define PTRDIFF_MIN LONG_MIN
#define PTRDIFF_MAX LONG_MAX
#define SIZE_MAX ULONG_MAX

#define INT8_C(value) value
#define UINT8_C(value) value
#define INT16_C(value) value
#define UINT16_C(value) value
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#define INTMAX_C(value) value##LL
#define UINTMAX_C(value) value##ULL

#define PRId32 "d"
#define PRIu32 "u"
#define PRIx32 "x"
#define PRId64 "lld"
#define PRIu64 "llu"
#define PRIx64 "llx"

#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_EPSILON 0x1p-23F
#define FLT_TRUE_MIN 0x1p-149F
#define FLT_MIN 0x1p-126F
#define FLT_MAX 0x1.fffffep127F
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_EPSILON 0x1p-52
#define DBL_TRUE_MIN 0x1p-1074
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023

#define INFINITY __INFINITY__
#define NAN __NAN__
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#define offsetof(type, member) size_t(__INTADDR__(&static_cast<type *>(nullptr)->member))
