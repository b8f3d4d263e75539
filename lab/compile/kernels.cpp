// Runs a list of steps on strided memory. It is built once for each machine, and knows nothing of nets or shapes.
// assembly.py writes the steps, and reads the names in the three enums below.

#include "vectors.h"
#include "product.h"

enum Kind { MAP, FOLD, PLACE, PRODUCT, GATHER, SCATTER };
enum Type { FLOAT32, FLOAT64, INT64, INT32, UINT8, BOOL };
enum Function {
  COPY, ADD, SUB, MUL, MIN, MAX, ABS, LT, LE, EQ, NE, WHERE, ADD_PRODUCT, GATE,
  DIV, LERP, SQRT, EXP, LOG, LOG1P, TANH, TANH_SLOPE, SIGMOID, FLOOR, ROUND, SIN, COS, ERF, NORMAL_CDF, POW, FMOD, HASH
};

// A step is this header, the sizes of its loops, then its operands with the result first. Strides are in bytes.
struct Step { Int kind, function, type, operands, loops, core[3], sizes[]; };
struct Operand { Int slot, offset, row, type, core[2], strides[]; };
struct Slot { Int address, repeat; };
// An operand along the innermost loop. `down` is its stride in the loop around that.
struct Run {
  char *at; Int stride, type; const Int *core; Int down;
  Matrix lines(Int line, Int column) const { return {(float *)(at + line * down + column * stride), down / 4, stride / 4}; }
};

constexpr int CHUNK = 256, TILE = 1024, MOST_LOOPS = 16;
typedef short Shorts __attribute__((vector_size(2 * LANES)));  // GCC only vectorises one step in width at a time
#define AS __builtin_convertvector
typedef unsigned char Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

template <class To, class From> INLINE void convert(char *to, Int to_stride, const char *from, Int stride, Int count) {
  for (Int i = 0; i < count; i++, to += to_stride, from += stride) *(To *)to = (To) * (const From *)from;
}

template <class T> static void load(T *to, const char *from, Int stride, Int type, Int count) {
  Int i = 0;
  if (sizeof(T) == 4 && type >= UINT8 && stride == 1)
    for (; i + LANES <= count; i += LANES)
      *(Floats *)(to + i) = AS(AS(AS(*(Bytes *)(from + i), Shorts), Bits), Floats);
#define FROM(code, From) case code: return convert<T, From>((char *)(to + i), sizeof(T), from + i, stride, count - i)
  switch (type) {
    FROM(FLOAT32, float); FROM(FLOAT64, double); FROM(INT64, Int); FROM(INT32, int);
    case BOOL: FROM(UINT8, unsigned char);
  }
}

template <class T> static void store(char *to, Int stride, Int type, const T *from, Int count) {
  Int i = 0;
  if (sizeof(T) == 4 && type == BOOL && stride == 1)
    for (; i + LANES <= count; i += LANES)
      *(Bytes *)(to + i) = AS(AS(-(*(Floats *)(from + i) != 0.f), Shorts), Bytes);
#define TO(code, To) case code: return convert<To, T>(to + i, stride, (const char *)(from + i), sizeof(T), count - i)
  switch (type) {
    TO(FLOAT32, float); TO(FLOAT64, double); TO(INT64, Int); TO(INT32, int); TO(UINT8, unsigned char); TO(BOOL, bool);
  }
}

// Inputs hold whole vectors, and move on by `moves` of them: 0 for one value that is repeated.
template <class T, Type TYPE> static void apply(Int function, Int count, T *result, T *const *in, const Int *moves) {
  typedef T V __attribute__((vector_size(BYTES), aligned(4), may_alias));
  constexpr int WIDTH = BYTES / sizeof(T);
  const V *x = (V *)in[0], *y = (V *)in[1], *z = (V *)in[2], zero = {}, one = zero + 1;
  V *out = (V *)result, *end = out + (count + WIDTH - 1) / WIDTH;
  const Int dx = moves[0], dy = moves[1], dz = moves[2];
#define VECTORS(code, formula) \
  case code: for (; out < end; out++, x += dx, y += dy, z += dz) { const V a = *x, b = *y, c = *z; *out = formula; } return
#define NUMBERS(code, formula) \
  case code: for (Int i = 0; i < count; i++) { const double a = in[0][i * dx], b = in[1][i * dy]; result[i] = formula; } return
  switch (function) {
    VECTORS(COPY, a); VECTORS(ADD, a + b); VECTORS(SUB, a - b); VECTORS(MUL, a * b);
    VECTORS(MIN, a != a ? a : a < b ? a : b); VECTORS(MAX, a != a ? a : a > b ? a : b);  // a NaN wins, as in torch
    VECTORS(ABS, a <= zero ? zero - a : a);
    VECTORS(LT, a < b ? one : zero); VECTORS(LE, a <= b ? one : zero);
    VECTORS(EQ, a == b ? one : zero); VECTORS(NE, a != b ? one : zero);
    VECTORS(WHERE, a != zero ? b : c); VECTORS(ADD_PRODUCT, a + b * c); VECTORS(GATE, b <= c ? zero : a);
  }
  if constexpr (TYPE == INT64)
    for (Int i = 0; i < count; i++) {
      const Int a = in[0][i * dx], b = in[1][i * dy];
      result[i] = b == 0 || b == -1 ? (function == DIV) * a * b : function == DIV ? a / b : a % b;
    }
  if constexpr (TYPE == FLOAT32) switch (function) {
    VECTORS(EXP, exp_of(a)); VECTORS(LOG, log_of(a)); VECTORS(LOG1P, log1p_of(a)); VECTORS(TANH, tanh_of(a));
    VECTORS(NORMAL_CDF, normal_cdf_of(a)); VECTORS(SIGMOID, 1 / (1 + exp_of(-a))); VECTORS(HASH, hash_of(a, b, c));
    case SQRT:
      for (; out < end; out++, x += dx) {
        V a = *x;
#pragma omp simd simdlen(LANES)
        for (int i = 0; i < LANES; i++) ((float *)&a)[i] = __builtin_sqrtf(((float *)&a)[i]);
        *out = a;
      }
      return;
  }
  if constexpr (TYPE != INT64) switch (function) {
    VECTORS(DIV, a / b); VECTORS(TANH_SLOPE, a * (one - b * b));
    VECTORS(LERP, c < T(0.5) ? a + c * (b - a) : b - (b - a) * (one - c));
    NUMBERS(SQRT, __builtin_sqrt(a)); NUMBERS(EXP, __builtin_exp(a)); NUMBERS(LOG, __builtin_log(a));
    NUMBERS(LOG1P, __builtin_log1p(a)); NUMBERS(TANH, __builtin_tanh(a)); NUMBERS(ERF, __builtin_erf(a));
    NUMBERS(FLOOR, __builtin_floor(a)); NUMBERS(ROUND, __builtin_nearbyint(a));
    NUMBERS(SIN, __builtin_sin(a)); NUMBERS(COS, __builtin_cos(a));
    NUMBERS(NORMAL_CDF, __builtin_erfc(a * -0.7071067811865476) / 2); NUMBERS(SIGMOID, 1 / (1 + __builtin_exp(-a)));
    NUMBERS(POW, __builtin_pow(a, b)); NUMBERS(FMOD, __builtin_fmod(a, b));
  }
}

// What is not whole vectors of T in order goes through a buffer, so every number meets the same arithmetic.
template <class T, Type TYPE> static void map(Int function, Int operands, const Run *runs, Int size) {
  typedef T V __attribute__((vector_size(BYTES), may_alias));
  constexpr int WIDTH = BYTES / sizeof(T);
  alignas(64) T buffers[4][CHUNK];
  T *at[4] = {buffers[0], buffers[1], buffers[1], buffers[1]};
  Int moves[4] = {}, longest = size;
  bool direct[4];
  for (Int i = 0; i < operands; i++) {
    const Run &run = runs[i];
    direct[i] = run.type == TYPE && run.stride == sizeof(T);
    if (!(moves[i] = !i || run.stride)) {
      T value;
      if (run.type == TYPE) value = *(T *)run.at; else load(&value, run.at, 0, run.type, 1);
      *(V *)(at[i] = buffers[i]) = value - V{};
    } else if (!direct[i]) longest = CHUNK;
  }
  for (Int done = 0, count; done < size; done += count) {
    count = size - done < WIDTH ? size - done : least(longest, size - done) / WIDTH * WIDTH;
    for (Int i = 0; i < operands; i++) {
      char *place = runs[i].at + done * runs[i].stride;
      if (direct[i] && count >= WIDTH) at[i] = (T *)place;
      else if (at[i] = buffers[i]; i && moves[i]) load(buffers[i], place, runs[i].stride, runs[i].type, count);
    }
    apply<T, TYPE>(function, count, at[0], at + 1, moves + 1);
    if (at[0] == buffers[0]) store(runs[0].at + done * runs[0].stride, runs[0].stride, runs[0].type, at[0], count);
  }
}

static void map_as(Int type, Int function, Int operands, const Run *runs, Int size) {
  (type == FLOAT32 ? map<float, FLOAT32> : type == FLOAT64 ? map<double, FLOAT64> : map<Int, INT64>)(
      function, operands, runs, size);
}

// A map over two loops. Short lines, and floats that lie the other way round, are gathered into tiles.
static void map_lines(const Step &step, const Run *runs, Int height, Int size) {
  bool floats = step.type == FLOAT32, turned = false;
  for (Int i = 0; i < step.operands; i++)
    floats &= runs[i].type == FLOAT32, turned |= runs[i].down == 4 && runs[i].stride > 4 && height >= LANES;
  if (floats && step.function == COPY) return copy(runs[0].lines(0, 0), runs[1].lines(0, 0), height, size);
  const bool tiled = floats && (turned || size < CHUNK / 2);
  const Int wide = tiled ? least(size, turned ? TILE / LANES : TILE) : size, tall = tiled ? TILE / wide / (turned ? LANES : 1) * (turned ? LANES : 1) : 1;
  alignas(64) float tiles[4][TILE];
  for (Int line = 0; line < height; line += tall)
    for (Int column = 0; column < size; column += wide) {
      const Int rows = least(tall, height - line), columns = least(wide, size - column);
      Run flat[4];
      for (Int i = 0; i < step.operands; i++) {
        (flat[i] = runs[i]).at = (char *)runs[i].lines(line, column).at;
        if (!tiled || runs[i].down == runs[i].stride * columns) continue;
        flat[i].at = (char *)tiles[i], flat[i].stride = 4;
        if (i) copy({tiles[i], columns, 1}, runs[i].lines(line, column), rows, columns);
      }
      map_as(step.type, step.function, step.operands, flat, rows * columns);
      if (flat[0].at == (char *)tiles[0]) copy(runs[0].lines(line, column), {tiles[0], columns, 1}, rows, columns);
    }
}

static float sum(const float *x, Int count) {
  if (count > 1024) {  // by halves, so that the error stays small
    const Int half = count / 2 / LANES * LANES;
    return sum(x, half) + sum(x + half, count - half);
  }
  Floats even = {}, odd = {};
  Int i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) even += *(Floats *)(x + i), odd += *(Floats *)(x + i + LANES);
  if (i + LANES <= count) even += *(Floats *)(x + i), i += LANES;
  float result = i ? total(even + odd) : 0;
  for (; i < count; i++) result += x[i];
  return result;
}

static void fold(const Step &step, const Run *runs, Int size) {
  const Run &out = runs[0], &in = runs[1];
  const Int length = step.core[0];
  if (step.function == ADD && out.type == FLOAT32 && in.type == FLOAT32 && in.core[0] == 4) {
    for (Int i = 0; i < size; i++) *(float *)(out.at + i * out.stride) = sum((float *)(in.at + i * in.stride), length);
    return;
  }
  if (step.function == ADD && step.type != INT64 && size < 8) {  // too few results for vectors to run along
    double values[CHUNK];
    for (Int i = 0; i < size; i++) {
      double result = 0;
      for (Int start = 0, count; start < length; start += count) {
        load(values, in.at + i * in.stride + start * in.core[0], in.core[0], in.type, count = least(CHUNK, length - start));
        for (Int k = 0; k < count; k++) result += values[k];
      }
      store(out.at + i * out.stride, 0, out.type, &result, 1);
    }
    return;
  }
  if (step.function == ADD && out.type == FLOAT32 && in.type == FLOAT32 && out.stride == 4 && in.stride == 4 && size % LANES == 0) {
    for (Int at = 0; at < size * 4; at += BYTES) {
      Floats result = *(Floats *)(in.at + at);
      for (Int k = 1; k < length; k++) result += *(Floats *)(in.at + at + k * in.core[0]);
      *(Floats *)(out.at + at) = result;
    }
    return;
  }
  map_as(step.type, COPY, 2, runs, size);
  Run next[3] = {out, out, in};
  for (Int k = 1; k < length; k++) next[2].at += in.core[0], map_as(step.type, step.function, 3, next, size);
}

// Where the first largest or smallest is. A NaN counts as that.
static void place(const Step &step, const Run *runs, Int size) {
  double values[CHUNK];
  for (Int i = 0; i < size; i++) {
    double best = 0;
    Int found = 0;
    for (Int start = 0; start < step.core[0]; start += CHUNK) {
      const Int count = least(CHUNK, step.core[0] - start), stride = runs[1].core[0];
      load(values, runs[1].at + i * runs[1].stride + start * stride, stride, runs[1].type, count);
      for (Int k = 0; k < count; k++) {
        const double value = step.function == MAX ? values[k] : -values[k];
        const bool better = !(start + k) | ((best == best) & !(value <= best));
        best = better ? value : best, found = better ? start + k : found;
      }
    }
    *(Int *)(runs[0].at + i * runs[0].stride) = found;
  }
}

// The last operand indexes the core axis of the source (gather) or of the result (scatter).
template <class T> static bool indexed(const Step &step, const Run *runs, Int size) {
  const Run out = runs[0], in = runs[1], index = runs[2];
  const Int to_next = out.core[0], from_next = in.core[0], length = step.core[0], adds = step.function == ADD;
  for (Int i = 0; i < size; i++) {
    const Int k = *(Int *)(index.at + i * index.stride);
    if (k < 0 || k >= length) return false;
    if (!index.stride && out.stride == sizeof(T) && in.stride == sizeof(T)) {  // a whole line has this index
      T *to = (T *)(out.at + k * to_next), *from = (T *)(in.at + k * from_next);
      if (!adds) return __builtin_memcpy(to, from, size * sizeof(T));
#pragma omp simd
      for (Int j = 0; j < size; j++) to[j] += from[j];
      return true;
    }
    T &to = *(T *)(out.at + i * out.stride + k * to_next), from = *(T *)(in.at + i * in.stride + k * from_next);
    to = adds ? to + from : from;
  }
  return true;
}

static bool innermost(const Step &step, const Run *runs, Int height, Int size) {
  switch (step.kind) {
    case MAP: height > 1 ? map_lines(step, runs, height, size) : map_as(step.type, step.function, step.operands, runs, size); break;
    case FOLD: fold(step, runs, size); break;
    case PLACE: place(step, runs, size); break;
    case PRODUCT:
      for (Int i = 0; i < size; i++) {
        auto matrix = [&](int n) { return Matrix{(float *)(runs[n].at + i * runs[n].stride), runs[n].core[0] / 4, runs[n].core[1] / 4}; };
        const Matrix m[4] = {matrix(0), matrix(1), matrix(2), matrix(3)};
        const Int apart[4] = {runs[0].stride / 4, runs[1].stride / 4, runs[2].stride / 4, runs[3].stride / 4}, *n = step.core;
        if (i + LANES <= size && n[0] * n[1] * n[2] <= 1024 && side_by_side(m, apart, n[0], n[1], n[2])) i += LANES - 1;
        else product(m[0], m[1], m[2], m[3], n[0], n[1], n[2]);
      }
      break;
    default:
      const Int type = runs[0].type;
      return (type == FLOAT32 ? indexed<float> : type == FLOAT64 ? indexed<double> : type == INT64 ? indexed<Int>
              : type == INT32 ? indexed<int> : indexed<unsigned char>)(step, runs, size);
  }
  return true;
}

// `code` is the numbers of rows and of steps, then the steps. A row makes all its repeats before the next row begins,
// so its weights stay in cache. Returns 0, or 1 if an index was out of range.
static int run_one(const Int *code, const Slot *slots, Int first, Int repeats) {
  for (Int row = 0; row < code[0]; row++)
    for (Int repeat = first; repeat < first + repeats; repeat++) {
      const Int *next = code + 2;
      for (Int number = 0; number < code[1]; number++) {
        const Step &step = *(const Step *)next;
        const Int last = step.loops - 1, *strides[4];
        Run runs[4];
        next = step.sizes + step.loops;
        for (Int i = 0; i < step.operands; i++) {
          const Operand &operand = *(const Operand *)next;
          const Slot &slot = slots[operand.slot];
          char *at = (char *)(slot.address + repeat * slot.repeat + operand.offset + row * operand.row);
          runs[i] = {at, operand.strides[last], operand.type, operand.core, last ? operand.strides[last - 1] : 0};
          next = (strides[i] = operand.strides) + step.loops;
        }
        Int counters[MOST_LOOPS], loop;
        for (loop = 0; loop < last; loop++) counters[loop] = step.sizes[loop];
        const bool lines = step.kind == MAP && last;
        do {
          if (!innermost(step, runs, lines ? step.sizes[last - 1] : 1, step.sizes[last])) return 1;
          for (loop = last - 1 - lines; loop >= 0; loop--) {
            const Int move = --counters[loop] ? 1 : 1 - (counters[loop] = step.sizes[loop]);
            for (Int i = 0; i < step.operands; i++) runs[i].at += move * strides[i][loop];
            if (move == 1) break;
          }
        } while (loop >= 0);
      }
    }
  return 0;
}

// A call is passed over unless one of its `flags` is set, if it has any. One without `code` is for Python to make.
struct Call { const Int *code; const Slot *slots; Int repeats; const char *when; Int flags; };

// Goes round and round a list of calls, from one place to another. Returns where it stopped, or -1 for a bad index.
extern "C" Int run(const Call *calls, Int count, Int place, Int end) {
  for (Int pass = place / count, at = place % count; place < end; place++, at = at + 1 < count ? at + 1 : (pass++, 0)) {
    const Call &call = calls[at];
    if (call.flags && !__builtin_memchr(call.when, 1, call.flags)) continue;
    if (!call.code) break;
    if (run_one(call.code, call.slots, pass, call.repeats)) return -1;
  }
  return place;
}
