// The machine's widest vectors, and the functions of them that C's library has only for one number at a time.
// No header is included, which keeps the build to a second or two.

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX__)
constexpr int BYTES = 32;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int BYTES = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef long long Int;
typedef float Floats __attribute__((vector_size(BYTES), aligned(4)));
typedef int Bits __attribute__((vector_size(BYTES)));
constexpr int LANES = BYTES / 4;

// Lane i is number `place(i)` among the lanes of a and then of b.
#ifdef __clang__
#define SHUFFLE(a, b, place) __builtin_shufflevector(a, b, EACH_LANE(place))
#else
#define SHUFFLE(a, b, place) __builtin_shuffle(a, b, Bits{EACH_LANE(place)})
#endif
#define EVEN(i) 2 * i
#define ODD(i) 2 * i + 1

INLINE Int least(Int a, Int b) { return a < b ? a : b; }
INLINE Floats all(float value) { return value - Floats{}; }

INLINE Bits lane_numbers() { return Bits{EACH_LANE()}; }

// The first `count` lanes, from 1 to LANES. Reading leaves zeros in the others.
#if defined(__AVX512F__)
INLINE Floats some(const float *from, Int count) { return __builtin_ia32_loadups512_mask(from, Floats{}, (1 << count) - 1); }
INLINE void put_some(float *to, Floats x, Int count) { __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1); }
#elif defined(__AVX__)
typedef float Masked __attribute__((vector_size(BYTES)));
INLINE Floats some(const float *from, Int count) { return __builtin_ia32_maskloadps256((const Masked *)from, lane_numbers() < (int)count); }
INLINE void put_some(float *to, Floats x, Int count) {
  if (count == LANES) *(Floats *)to = x; else __builtin_ia32_maskstoreps256((Masked *)to, lane_numbers() < (int)count, x);
}
#else
INLINE Floats some(const float *from, Int count) {
  return count == LANES ? *(Floats *)from : Floats{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0};
}
INLINE void put_some(float *to, Floats x, Int count) {
  if (count == LANES) *(Floats *)to = x; else to[0] = x[0], to[count / 2] = x[count / 2], to[count - 1] = x[count - 1];
}
#endif

// x, kept above or below a limit. A NaN in x stays one.
template <class V> INLINE V above(V limit, V x) { return limit > x ? limit : x; }
template <class V> INLINE V below(V limit, V x) { return limit < x ? limit : x; }
#if defined(__AVX512F__) && !defined(__clang__)  // GCC would compare and blend, which takes twice as long
INLINE Floats above(Floats limit, Floats x) { return __builtin_ia32_maxps512_mask(limit, x, x, -1, 4); }
INLINE Floats below(Floats limit, Floats x) { return __builtin_ia32_minps512_mask(limit, x, x, -1, 4); }
#elif defined(__AVX__) && !defined(__clang__)
INLINE Floats above(Floats limit, Floats x) { return __builtin_ia32_maxps256(limit, x); }
INLINE Floats below(Floats limit, Floats x) { return __builtin_ia32_minps256(limit, x); }
#endif

// Any NaN wins, as in torch.
template <class V> INLINE V larger(V a, V b) { return b != b ? b : above(b, a); }
template <class V> INLINE V smaller(V a, V b) { return b != b ? b : below(b, a); }
template <class V> INLINE V gated(V slope, V x, V limit) { return x <= limit ? V{} : slope; }
template <class V> INLINE V through_tanh(V slope, V y) { return slope * (1 - y * y); }

INLINE void transpose(Floats (&rows)[LANES]) {
  UNROLLED for (int span = 1; span < LANES; span *= 2) {
    Floats next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[i] = SHUFFLE(rows[2 * i], rows[2 * i + 1], EVEN);
      next[i + LANES / 2] = SHUFFLE(rows[2 * i], rows[2 * i + 1], ODD);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

struct Matrix {
  float *at;
  Int down, across;
  float &operator()(Int row, Int column) const { return at[row * down + column * across]; }
  Matrix from(Int row, Int column) const { return {&(*this)(row, column), down, across}; }
  Matrix turned() const { return {at, across, down}; }
};

APART void copy(Matrix to, Matrix from, Int rows, Int columns) {
  if (to.across != 1 && to.down == 1) return copy(to.turned(), from.turned(), columns, rows);
  if (to.across == 1 && (from.across == 1 || !from.across)) {
    const Int last = (columns - 1) / LANES * LANES;
    for (; rows--; to.at += to.down, from.at += from.down) {
      if (from.across) for (Int c = 0; c < last; c += LANES) *(Floats *)(to.at + c) = *(Floats *)(from.at + c);
      else for (Int c = 0; c < last; c += LANES) *(Floats *)(to.at + c) = all(*from.at);
      put_some(to.at + last, from.across ? some(from.at + last, columns - last) : all(*from.at), columns - last);
    }
  } else if (to.across == 1 && from.down == 1 && rows > 2 && columns > 2)
    for (Int row = 0; row < rows; row += LANES)
      for (Int column = 0; column < columns; column += LANES) {
        const Int tall = least(LANES, rows - row), wide = least(LANES, columns - column);
        const float *line = &from(row, column);
        Floats block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = some(line, tall), line += i + 1 < wide ? from.across : 0;
        transpose(block);
        UNROLLED for (int i = 0; i < LANES; i++) if (i < tall) put_some(&to(row + i, column), block[i], wide);
      }
  else {
    if (rows > columns) to = to.turned(), from = from.turned(), rows += columns, columns = rows - columns, rows -= columns;
    for (Int r = 0; r < rows; r++)
      for (Int c = 0; c < columns; c++) to(r, c) = from(r, c);
  }
}

// Folds the lanes in pairs. `totals` gives the same for LANES vectors at once, with one in each lane.
struct Plus { Floats operator()(Floats a, Floats b) const { return a + b; } };

template <class F = Plus> INLINE float total(Floats x, F combine = {}) {
  UNROLLED for (int span = 1; span < LANES; span *= 2) x = combine(SHUFFLE(x, x, EVEN), SHUFFLE(x, x, ODD));
  return x[0];
}

template <int SPAN = LANES / 2, class F = Plus> INLINE Floats totals(const Floats *x, F combine = {}) {
  if constexpr (!SPAN) return *x;
  else {
    const Floats a = totals<SPAN / 2>(x, combine), b = totals<SPAN / 2>(x + SPAN, combine);
#define OWN(i) (i & SPAN ? i + LANES : i)
#define PARTNER(i) (OWN(i) ^ SPAN)
    return combine(SHUFFLE(a, b, OWN), SHUFFLE(a, b, PARTNER));
  }
}

constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

INLINE Floats within(Floats x, float limit) { return above(all(-limit), below(all(limit), x)); }

INLINE Floats power_of_two(Bits n) { return (Floats)((n + 127) << 23); }

// Writes x as n ln 2 + r, and returns e^r - 1 from its Taylor series.
INLINE Floats reduced(Floats x, Bits &n) {
  const Floats shift = all(12582912.0f), shifted = x * 1.44269504f + shift;  // adding 1.5 * 2^23 rounds
  n = (Bits)shifted - (Bits)shift;
  const Floats whole = shifted - shift, r = x - whole * LN2_HIGH - whole * LN2_LOW;
  return r + r * r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
}

INLINE Floats exp_of(Floats x) {
  Bits n;
  const Floats rest = reduced(within(x, 105), n);
  return (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE Floats sqrt_of(Floats x) {
#pragma omp simd simdlen(LANES)
  for (int i = 0; i < LANES; i++) ((float *)&x)[i] = __builtin_sqrtf(((float *)&x)[i]);
  return x;
}

// A ratio of polynomials, fitted for the least relative error up to 9.1. With rounding, that is within 4e-7.
INLINE Floats tanh_of(Floats x) {
  x = within(x, 9.1f);
  const Floats t = x * x;
  const Floats top = 1 + t * (0.133775011f + t * (0.00349129201f + t * (2.05341184e-05f + t * 1.32429028e-08f)));
  const Floats bottom = 1 + t * (0.46710822f + t * (0.0258609205f + t * (0.000327842339f + t * 7.73248075e-07f)));
  return within(x * top / bottom, 1);
}

// Abramowitz and Stegun, 26.2.17, which is within 8e-8.
INLINE Floats normal_cdf_of(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * (x < 0.f ? -x : x));
  const Floats series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const Floats tail = 0.3989422804f * exp_of(-0.5f * x * x) * t * series;
  return x < 0.f ? tail : 1 - tail;
}

// Writes x as 2^n m with m near 1, where ln m = 2 artanh((m - 1) / (m + 1)).
INLINE Floats log_of(Floats x) {
  const Bits tiny = x < 1.2e-38f, bits = (Bits)(tiny ? x * 16777216.f : x), n = (bits - (Bits)all(0.70710678f)) >> 23;
  const Floats m = (Floats)(bits - (n << 23)), s = (m - 1) / (m + 1), t = s * s;
  const Floats whole = __builtin_convertvector(n - (tiny & 24), Floats), infinity = all(__builtin_inff());
  const Floats series = s * (2 + t * (2 / 3.f + t * (2 / 5.f + t * (2 / 7.f + t * (2 / 9.f)))));
  const Floats usual = x < infinity ? whole * LN2_HIGH + (series + whole * LN2_LOW) : x;
  return x > 0.f ? usual : x == 0.f ? -infinity : all(__builtin_nanf(""));
}

INLINE Floats log1p_of(Floats x) {
  const Floats sum = 1 + x, kept = sum - 1, log = log_of(sum);
  return kept == 0.f ? x : kept == x ? log : log * (x / kept);
}

// `_hashed` of ops/streams.py.
INLINE Floats hash_of(Floats index, Floats first, Floats second) {
  typedef unsigned Words __attribute__((vector_size(BYTES)));
  auto whole = [](Floats x) { return (Words) __builtin_convertvector(x, Bits); };
  Words x = whole(index) * 0x61C88647 + whole(first * 0x1p24f);
  x = (x ^ x >> 16) * 0x21F0AAAD ^ whole(second * 0x1p24f);
  x = (x ^ x >> 15) * 0x735A2D97;
  return __builtin_convertvector((Bits)((x ^ x >> 15) & 0xFFFFFF), Floats) * 0x1p-24f;
}
