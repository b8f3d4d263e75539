// The machine's widest vectors, and the functions of them that C's library has only for one number at a time.
// No header is included, which keeps the build to a second or two.

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#define EVERY_OTHER(o) o, o + 2, o + 4, o + 6, o + 8, o + 10, o + 12, o + 14, \
                       o + 16, o + 18, o + 20, o + 22, o + 24, o + 26, o + 28, o + 30
#elif defined(__AVX__)
constexpr int BYTES = 32;
#define EVERY_OTHER(o) o, o + 2, o + 4, o + 6, o + 8, o + 10, o + 12, o + 14
#else
constexpr int BYTES = 16;
#define EVERY_OTHER(o) o, o + 2, o + 4, o + 6
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef long long Int;
typedef float Floats __attribute__((vector_size(BYTES), aligned(4), may_alias));
typedef int Bits __attribute__((vector_size(BYTES)));
constexpr int LANES = BYTES / 4;

#ifdef __clang__
#define UNZIP(a, b, odd) __builtin_shufflevector(a, b, EVERY_OTHER(odd))
#else
#define UNZIP(a, b, odd) __builtin_shuffle(a, b, Bits{EVERY_OTHER(odd)})
#endif

INLINE Int least(Int a, Int b) { return a < b ? a : b; }
INLINE Floats all(float value) { return value - Floats{}; }

INLINE void transpose(Floats (&rows)[LANES]) {
  UNROLLED for (int span = 1; span < LANES; span *= 2) {
    Floats next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[i] = UNZIP(rows[2 * i], rows[2 * i + 1], 0);
      next[i + LANES / 2] = UNZIP(rows[2 * i], rows[2 * i + 1], 1);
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

// Vectors and blocks at an edge overlap those before them.
static void copy(Matrix to, Matrix from, Int rows, Int columns) {
  if (to.across != 1 && to.down == 1 && rows >= LANES) return copy(to.turned(), from.turned(), columns, rows);
  const bool wide = to.across == 1 && columns >= LANES;
  if (wide && (from.across == 1 || !from.across))
    for (Int r = 0; r < rows; r++)
      for (Int column = 0; column < columns; column += LANES) {
        const Int c = least(column, columns - LANES);
        *(Floats *)&to.from(r, 0).at[c] = from.across ? *(Floats *)&from.from(r, 0).at[c] : all(from(r, 0));
      }
  else if (wide && from.down == 1 && rows >= LANES)
    for (Int row = 0; row < rows; row += LANES)
      for (Int column = 0; column < columns; column += LANES) {
        const Int r = least(row, rows - LANES), c = least(column, columns - LANES);
        Floats block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = *(Floats *)&from(r, c + i);
        transpose(block);
        UNROLLED for (int i = 0; i < LANES; i++) *(Floats *)&to(r + i, c) = block[i];
      }
  else
    for (Int r = 0; r < rows; r++)
      for (Int c = 0; c < columns; c++) to(r, c) = from(r, c);
}

INLINE float total(Floats x) {
  UNROLLED for (int span = 1; span < LANES; span *= 2) x = UNZIP(x, x, 0) + UNZIP(x, x, 1);
  return x[0];
}

constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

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
  x = x < -105.f ? all(-105) : x > 90.f ? all(90) : x;
  const Floats rest = reduced(x, n);
  return (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE Floats tanh_of(Floats x) {
  Bits n;
  const Bits sign = (Bits)x & (Bits)all(-0.f);
  const Floats size = (Floats)((Bits)x ^ sign), rest = reduced(size > 10.f ? all(20) : size + size, n);
  const Floats scale = power_of_two(n), less_one = scale * rest + (scale - 1);
  return (Floats)((Bits)(less_one / (less_one + 2)) | sign);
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
