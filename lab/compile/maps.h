// Chains of elementwise functions, and folds. Each computes in one type T, and converts what lies in another.

// A vector of T, and narrower ones with as many lanes, since GCC only vectorises one step in width at a time. In a
// template, GCC 9 would forget that they need not be aligned.
template <class T> struct Of;
#define DESCRIBE(T, code) \
  template <> struct Of<T> { \
    static constexpr int WIDTH = BYTES / sizeof(T); \
    static constexpr Type TYPE = code; \
    typedef T V __attribute__((vector_size(BYTES), aligned(4))); \
    typedef int Ints __attribute__((vector_size(4 * WIDTH))); \
    typedef float Singles __attribute__((vector_size(4 * WIDTH), aligned(4))); \
    typedef short Shorts __attribute__((vector_size(2 * WIDTH))); \
    typedef unsigned char Bytes __attribute__((vector_size(WIDTH), aligned(1))); \
  }
DESCRIBE(float, FLOAT32);
DESCRIBE(double, FLOAT64);
DESCRIBE(Int, INT64);

#define AS __builtin_convertvector
#define BY_TYPE(type, action) \
  switch (type) { \
    case FLOAT32: { typedef float Other; action; } break; case FLOAT64: { typedef double Other; action; } break; \
    case INT64: { typedef Int Other; action; } break; case INT32: { typedef int Other; action; } break; \
    case UINT8: { typedef unsigned char Other; action; } break; default: { typedef bool Other; action; } \
  }

template <class T> INLINE T number_at(const char *from, Int type) {
  if (type == Of<T>::TYPE) return *(T *)from;
  BY_TYPE(type == BOOL ? UINT8 : type, return (T) * (Other *)from)
}

// It may fill `to` up to a whole vector.
template <class T> APART void load(T *to, const char *from, Int stride, Int type, Int count) {
  typedef Of<T> O;
  typedef typename O::V V;
  Int i = 0;
  if (type == O::TYPE && stride == sizeof(T)) {
    for (; i < count; i += O::WIDTH) *(Floats *)(to + i) = some((float *)((T *)from + i), least(O::WIDTH, count - i) * sizeof(T) / 4);
    return;
  }
  if (type >= UINT8 && stride == 1)
    for (; i + O::WIDTH <= count; i += O::WIDTH)
      *(V *)(to + i) = AS(AS(AS(*(typename O::Bytes *)(from + i), typename O::Shorts), typename O::Ints), V);
  if (O::TYPE == FLOAT64 && type == FLOAT32 && stride == 4)
    for (; i + O::WIDTH <= count; i += O::WIDTH) *(V *)(to + i) = AS(*(typename O::Singles *)(from + 4 * i), V);
  BY_TYPE(type == BOOL ? UINT8 : type, for (; i < count; i++) to[i] = (T) * (Other *)(from + i * stride))
}

template <class T> APART void store(char *to, Int stride, Int type, const T *from, Int count) {
  typedef Of<T> O;
  typedef typename O::V V;
  Int i = 0;
  if (type == O::TYPE && stride == sizeof(T))
    for (; i + O::WIDTH <= count; i += O::WIDTH) *(V *)((T *)to + i) = *(V *)(from + i);
  if (type == BOOL && stride == 1)
    for (; i + O::WIDTH <= count; i += O::WIDTH)
      *(typename O::Bytes *)(to + i) = AS(AS(AS(-(*(V *)(from + i) != V{}), typename O::Ints), typename O::Shorts), typename O::Bytes);
  if (O::TYPE == FLOAT64 && type == FLOAT32 && stride == 4)
    for (; i + O::WIDTH <= count; i += O::WIDTH) *(typename O::Singles *)(to + 4 * i) = AS(*(V *)(from + i), typename O::Singles);
  BY_TYPE(type, for (; i < count; i++) *(Other *)(to + i * stride) = (Other)from[i])
}

INLINE Matrix floats_of(const Operand &operand, char *at) { return {(float *)at, operand.down / 4, operand.stride / 4}; }

// Whole vectors of T, in two loops: the bytes from one to the next, and from the end of a line to the next line.
struct Tile { char *at; Int inner, jump; };
struct Link { unsigned char function, out, a, b, c, unused[3]; };

template <class T> INLINE T whole_number(Int function, T a, T b) {
  if (b == 0 || b == -1) return function == DIV || function == FLOOR_DIV ? a * b : 0;
  const T rest = a % b, wrong_side = rest && (rest < 0) != (b < 0);
  return function == DIV ? a / b : function == FMOD ? rest : function == FLOOR_DIV ? a / b - wrong_side : rest + wrong_side * b;
}

APART double by_library(Int function, double a, double b) {
  switch (function) {
    case SQRT: return __builtin_sqrt(a);    case EXP: return __builtin_exp(a);      case LOG: return __builtin_log(a);
    case LOG1P: return __builtin_log1p(a);  case TANH: return __builtin_tanh(a);    case ERF: return __builtin_erf(a);
    case SIN: return __builtin_sin(a);      case COS: return __builtin_cos(a);      case POW: return __builtin_pow(a, b);
    case NORMAL_CDF: return __builtin_erfc(a * -0.7071067811865476) / 2;
    case SIGMOID: return 1 / (1 + __builtin_exp(-a));
    default: return __builtin_fmod(a, b);
  }
}

// Adding a large power of two rounds to the nearest whole number. Larger numbers are whole already.
template <class T, class V> INLINE V rounded(V x) {
  const V large = (sizeof(T) == 4 ? T(0x1p23) : T(0x1p52)) - V{}, size = x < V{} ? -x : x, whole = size + large - large;
  return size < large ? (x < V{} ? -whole : x > V{} ? whole : x) : x;
}

// One function on a tile of `lines` times `count` vectors. Its lines have `columns` numbers, unless it runs downwards.
template <class T> INLINE void apply(Link link, const Tile *tiles, Int lines, Int count, Int columns, bool downwards) {
  typedef typename Of<T>::V V;
  constexpr Type TYPE = Of<T>::TYPE;
  const Tile &O = tiles[link.out], &X = tiles[link.a], &Y = tiles[link.b], &Z = tiles[link.c];
  char *o = O.at, *x = X.at, *y = Y.at, *z = Z.at;
  const Int d = O.inner, dx = X.inner, dy = Y.inner, dz = Z.inner;
  const V zero = {}, one = zero + 1;
#define LINES for (; lines--; o += O.jump, x += X.jump, y += Y.jump, z += Z.jump)
#define VECTORS(code, ...) \
  case code: LINES { \
    Int left = count; \
    do { const V a = *(V *)x, b = *(V *)y, c = *(V *)z; *(V *)o = __VA_ARGS__; o += d, x += dx, y += dy, z += dz; } while (--left); \
  } return
  switch (link.function) {
    VECTORS(COPY, a); VECTORS(ADD, a + b); VECTORS(SUB, a - b); VECTORS(MUL, a * b);
    VECTORS(MIN, smaller(a, b)); VECTORS(MAX, larger(a, b)); VECTORS(ABS, a <= zero ? zero - a : a);
    VECTORS(LT, a < b ? one : zero); VECTORS(LE, a <= b ? one : zero);
    VECTORS(EQ, a == b ? one : zero); VECTORS(NE, a != b ? one : zero);
    VECTORS(WHERE, a != zero ? b : c); VECTORS(ADD_PRODUCT, a + b * c); VECTORS(GATE, gated(a, b, c));
  }
  if constexpr (TYPE != INT64) switch (link.function) {
    VECTORS(DIV, a / b); VECTORS(TANH_SLOPE, through_tanh(a, b));
    VECTORS(LERP, (c < T(0.5) ? a : b) + (c < T(0.5) ? c : c - one) * (b - a));
    VECTORS(ROUND, rounded<T>(a)); VECTORS(FLOOR, rounded<T>(a) > a ? rounded<T>(a) - one : rounded<T>(a));
  }
  if constexpr (TYPE == FLOAT32) switch (link.function) {
    VECTORS(EXP, exp_of(a)); VECTORS(LOG, log_of(a)); VECTORS(LOG1P, log1p_of(a)); VECTORS(TANH, tanh_of(a));
    VECTORS(NORMAL_CDF, normal_cdf_of(a)); VECTORS(SIGMOID, 1 / (1 + exp_of(-a))); VECTORS(HASH, hash_of(a, b, c));
    VECTORS(SQRT, sqrt_of(a));
  }
  const Int all_lines = lines;
  LINES for (Int v = 0; v < count; v++, o += d, x += dx, y += dy)
    for (Int i = 0; i < least(Of<T>::WIDTH, columns - (downwards ? all_lines - 1 - lines : v) * Of<T>::WIDTH); i++) {
      if constexpr (TYPE == INT64) ((T *)o)[i] = whole_number(link.function, ((T *)x)[i], ((T *)y)[i]);
      else ((T *)o)[i] = by_library(link.function, ((T *)x)[i], ((T *)y)[i]);
    }
}

// The whole chain runs on one tile after another, so its values stay in the nearest cache. What is not whole vectors
// of T in order goes through `room`, so every number meets the same arithmetic.
template <class T> static bool map(const Step &step, char *const *at, char *room) {
  typedef typename Of<T>::V V;
  constexpr Int WIDTH = Of<T>::WIDTH, TYPE = Of<T>::TYPE;
  const Operand *operands = step.operand;
  const Link *links = (const Link *)(operands + step.operands), *end = links + step.links;
  const Int tall = step.core[0], wide = step.core[1], known = step.operands, pitch = (wide + WIDTH - 1) / WIDTH * BYTES, span = tall * pitch;
  if (TYPE == FLOAT32 && step.function == COPY)
    return copy(floats_of(operands[links->out], at[links->out]), floats_of(operands[links->a], at[links->a]), step.height, step.size), true;
  const bool downwards = tall * BYTES > pitch;  // the inner loop is the longer
  Tile tiles[MOST_OPERANDS];
  Int count = 0;
  auto tile = [&](char *place, Int across, Int down) {
    return downwards ? Tile{place, down, across - count * down} : Tile{place, across, down - count * across};
  };
  for (Int line = 0; line < step.height; line += tall)
    for (Int column = 0, columns; column < step.size; column += columns) {
      columns = least(wide, step.size - column);
      if (columns > 8 * WIDTH) columns -= columns % WIDTH;  // so that only the last few numbers go through `room`
      const Int rows = least(tall, step.height - line), vectors = (columns + WIDTH - 1) / WIDTH;
      if (count != (downwards ? rows : vectors)) {
        count = downwards ? rows : vectors;
        for (Int i = known; i < known + step.core[2]; i++) tiles[i] = tile(room + i * span, BYTES, pitch);
      }
      unsigned long long staged = 0;
      for (Int i = 0; i < known; i++) {
        const Operand &operand = operands[i];
        const Int role = operand.core[0], stride = operand.stride, down = operand.down, type = operand.type;
        char *place = at[i] + line * down + column * stride, *own = room + i * span;
        if (type == TYPE && stride == sizeof(T) && (columns % WIDTH == 0 || role & PADDED)) { tiles[i] = tile(place, BYTES, down); continue; }
        if (!(stride | down) && (line | column)) continue;
        tiles[i] = tile(own, stride ? BYTES : 0, !down ? 0 : stride ? pitch : BYTES);
        staged |= (unsigned long long)(role & WRITTEN ? 1 : 0) << i;
        if (!(role & READ)) continue;
        const Int lines = down ? rows : 1;
        if (!stride) for (Int r = 0; r < lines; r++) ((V *)own)[r] = number_at<T>(place + r * down, type) - V{};
        else if (TYPE == FLOAT32 && type == FLOAT32 && stride != 4) copy({(float *)own, pitch / 4, 1}, floats_of(operand, place), lines, columns);
        else for (Int r = 0; r < lines; r++) load((T *)(own + r * pitch), place + r * down, stride, type, columns);
      }
      for (const Link *link = links; link < end; link++) apply<T>(*link, tiles, downwards ? vectors : rows, count, columns, downwards);
      for (; staged; staged &= staged - 1) {
        const Int i = __builtin_ctzll(staged);
        const Operand &operand = operands[i];
        char *place = at[i] + line * operand.down + column * operand.stride, *own = room + i * span;
        if (!operand.stride && operand.type == TYPE) *(T *)place = *(T *)own;
        else if (TYPE == FLOAT32 && operand.type == FLOAT32) copy(floats_of(operand, place), {(float *)own, pitch / 4, 1}, rows, columns);
        else for (Int r = 0; r < rows; r++) store(place + r * operand.down, operand.stride, operand.type, (T *)(own + r * pitch), columns);
      }
    }
  return true;
}

// Folds. With SUMS, they are of float32 by ADD, which is nearly all of them.
template <bool SUMS, class V> INLINE V combined(Int function, V a, V b) {
  return SUMS || function == ADD ? a + b : function == MAX ? larger(a, b) : smaller(a, b);
}

template <class T> INLINE typename Of<T>::V fetch(const char *from, Int stride, Int type, Int count) {
  typedef typename Of<T>::V V;
  if (type == Of<T>::TYPE && stride == sizeof(T)) return (V)some((float *)from, count * sizeof(T) / 4);
  if (count == 1) return number_at<T>(from, type) - V{};
  V values = {};
  return load((T *)&values, from, stride, type, count), values;
}

// Vectors run along the results, and each takes its terms in order.
template <class T, bool SUMS> static void fold(const Step &step, char *to, const char *from, char *room) {
  typedef typename Of<T>::V V;
  constexpr Int WIDTH = Of<T>::WIDTH;
  const Operand &out = step.operand[0], &in = step.operand[1];
  const Int length = step.core[0], next = in.core[0], function = step.function, stride = in.stride, type = in.type;
  for (Int i = 0, count; i < step.size; i += count) {
    const char *term = from + i * stride;
    V result[4];
    if (SUMS && stride == 4 && i + (count = 4 * WIDTH) <= step.size) {
      V sums[4];
      UNROLLED for (int v = 0; v < 4; v++) sums[v] = ((V *)term)[v];
      for (Int k = 1; k < length; k++) UNROLLED for (int v = 0; v < 4; v++) sums[v] += ((V *)(term + k * next))[v];
      UNROLLED for (int v = 0; v < 4; v++) result[v] = sums[v];
    } else if (SUMS && next == 4 && length > 2) {
      V sum = -V{};
      count = least(WIDTH, step.size - i);
      for (Int start = 0; start < length; start += CHUNK) {
        copy({(float *)room, LANES, 1}, {(float *)term + start, 1, stride / 4}, least(CHUNK, length - start), count);
        for (Int k = 0; k < least(CHUNK, length - start); k++) sum += ((V *)room)[k];
      }
      result[0] = sum;
    } else {
      V sum = fetch<T>(term, stride, type, count = least(WIDTH, step.size - i));
      for (Int k = 1; k < length; k++) sum = combined<SUMS>(function, sum, fetch<T>(term + k * next, stride, type, count));
      result[0] = sum;
    }
    store(to + i * out.stride, out.stride, out.type, (T *)result, count);
  }
}

// Vectors run along the terms, of which there are at least 16. It is for folds whose order does not matter.
template <class T> static void fold_lines(const Step &step, char *to, const char *from, char *room) {
  typedef typename Of<T>::V V;
  constexpr Int WIDTH = Of<T>::WIDTH;
  const Operand &out = step.operand[0], &in = step.operand[1];
  const Int length = step.core[0], function = step.function, next = in.core[0];
  const bool plain = in.type == Of<T>::TYPE && next == sizeof(T);
  auto combine = [=](auto a, auto b) { return combined<false>(function, a, b); };
  for (Int i = 0; i < step.size; i += LANES) {
    const Int count = least(LANES, step.size - i);
    V lines[LANES];
    alignas(64) T results[LANES];
    for (Int n = 0; n < count; n++, from += in.stride) {
      V sum = function == ADD ? V{} : number_at<T>(from, in.type) - V{};
      const V idle = sum;
      for (Int start = 0; start < length; start += CHUNK) {
        const Int terms = least(CHUNK, length - start);
        const T *x = (const T *)(plain ? from + start * next : room);
        if (!plain) load((T *)room, from + start * next, next, in.type, terms);
        for (Int k = 0; k < terms; k += WIDTH) {
          const int words = least(WIDTH, terms - k) * sizeof(T) / 4;
          sum = combine(sum, (V)(lane_numbers() < words ? some((float *)(x + k), words) : (Floats)idle));
        }
      }
      lines[n] = sum;
    }
    if constexpr (sizeof(T) == 4) {
      if (count == LANES) *(Floats *)results = totals((Floats *)lines, combine);
      else for (Int n = 0; n < count; n++) results[n] = total(lines[n], combine);
    } else
      for (Int n = 0; n < count; n++) {
        results[n] = lines[n][0];
        for (Int lane = 1; lane < WIDTH; lane++) results[n] = combine(results[n], (T)lines[n][lane]);
      }
    store(to + i * out.stride, out.stride, out.type, results, count);
  }
}
