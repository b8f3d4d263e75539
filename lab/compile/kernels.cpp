// Runs a list of steps on strided memory. It is built once for each machine, and knows nothing of nets or shapes.
// assembly.py writes the steps, and reads the names of the kinds and the functions below.

#include "vectors.h"

enum Kind { MAP, FOLD, FOLD_LINES, PLACE, SQUARES, SCAN, RANK, PRODUCT, DOTS, GATHER, SCATTER };
enum Type { FLOAT32, FLOAT64, INT64, INT32, UINT8, BOOL };
enum Function {
  COPY, ADD, SUB, MUL, MIN, MAX, ABS, LT, LE, EQ, NE, WHERE, ADD_PRODUCT, GATE, DIV, FMOD, FLOOR_DIV, REMAINDER,
  LERP, SQRT, EXP, LOG, LOG1P, TANH, TANH_SLOPE, SIGMOID, FLOOR, ROUND, SIN, COS, ERF, NORMAL_CDF, POW, HASH, CHAIN
};
// What a map does with an operand, in its `core`. With PADDED, whole vectors may run past the end of a line.
enum Role { READ = 1, WRITTEN = 2, PADDED = 4 };

// Strides are in bytes. A kernel takes two loops: `height` lines, `down` apart, of `size` entries, `stride` apart.
// A step's `core` has the sizes of any axes that its kernel handles besides, and an operand's has its strides in them.
// For a map, it has the height and the width of a tile, and the number of tiles that never reach memory.
struct Operand { Int slot, offset, row, type, stride, down, core[2]; };
// The operands are followed by a map's links, and then by the size and the strides of each further loop.
struct Step { Int kind, function, type, operands, links, loops, height, size, core[3]; Operand operand[]; };
struct Slot { Int address, repeat; };

constexpr int MOST_OPERANDS = 64, MOST_LOOPS = 16, CHUNK = 256, ROOM = 80 << 10;

#include "maps.h"
#include "product.h"

template <class T> static bool folds(const Step &step, char *const *at, char *room) {
  const bool sums = step.function == ADD && step.operand[1].type == FLOAT32;
  const auto kernel = step.kind == FOLD ? (sums ? fold<T, sizeof(T) == 4> : fold<T, false>) : fold_lines<T>;
  for (Int line = 0; line < step.height; line++) kernel(step, at[0] + line * step.operand[0].down, at[1] + line * step.operand[1].down, room);
  return true;
}

// Where the first largest or smallest is. A NaN counts as that. Vectors run along the results.
template <class T> static bool place(const Step &step, char *const *at, char *) {
  typedef typename Of<T>::V V;
  const Operand &out = step.operand[0], &in = step.operand[1];
  const T sign = step.function == MAX ? 1 : -1;
  for (Int line = 0; line < step.height; line++)
    for (Int i = 0; i < step.size; i += Of<T>::WIDTH) {
      const Int count = least(Of<T>::WIDTH, step.size - i);
      const char *from = at[1] + line * in.down + i * in.stride;
      V best = fetch<T>(from, in.stride, in.type, count) * sign, found = {};
      for (Int k = 1; k < step.core[0]; k++) {
        const V value = fetch<T>(from + k * in.core[0], in.stride, in.type, count) * sign;
        found = best != best ? found : value <= best ? found : T(k) - V{}, best = larger(best, value);
      }
      store(at[0] + line * out.down + i * out.stride, out.stride, INT64, (T *)&found, count);
    }
  return true;
}

// The sum of a line's squares, as for the norm of a gradient.
static void squares(const Step &step, char *to, const char *from, char *room) {
  const Int length = step.core[0], next = step.operand[1].core[0];
  Floats sums[8] = {};
  for (Int k = 0; k < length; k += 8 * LANES) {
    const Floats *x = (const Floats *)(from + k * next);
    if (next != 4 || k + 8 * LANES > length) {
      UNROLLED for (int i = 0; i < 8; i++) ((Floats *)room)[i] = Floats{};
      load((float *)room, (const char *)x, next, FLOAT32, least(8 * LANES, length - k)), x = (Floats *)room;
    }
    UNROLLED for (int i = 0; i < 8; i++) sums[i] += x[i] * x[i];
  }
  *(float *)to = total(in_pairs<8>(sums));
}

// Running sums.
template <class T> static void scan(const Step &step, char *to, const char *from, char *room) {
  const Operand &out = step.operand[0], &in = step.operand[1];
  T *values = (T *)room, sum = 0;
  for (Int start = 0; start < step.core[0]; start += CHUNK) {
    const Int count = least(CHUNK, step.core[0] - start);
    load(values, from + start * in.core[0], in.core[0], in.type, count);
    for (Int k = 0; k < count; k++) values[k] = sum += values[k];
    store(to + start * out.core[0], out.core[0], out.type, values, count);
  }
}

// The first places in a stable order, with NaNs as the largest. Each number counts those that go before it, for LANES
// lines at once.
static bool rank(const Step &step, char *const *at, char *room) {
  const Operand out = step.operand[0], in = step.operand[1];
  const Int length = step.core[0], kept = step.core[1];
  Bits *keys = (Bits *)room;
  Int spare;
  for (Int line = 0; line < step.height; line++)
    for (Int first = 0; first < step.size; first += LANES) {
      const Int count = least(LANES, step.size - first);
      char *to = at[0] + line * out.down + first * out.stride;
      copy({(float *)room, LANES, 1}, {(float *)(at[1] + line * in.down + first * in.stride), in.core[0] / 4, in.stride / 4}, length, count);
      for (Int i = 0; i < length; i++) {
        const Floats x = (Floats)keys[i];
        const Bits size = keys[i] & 0x7FFFFFFF, key = x != x ? 0x7FC00000 - Bits{} : x < 0.f ? -size : size;
        keys[i] = step.function == MAX ? -key : key;
      }
      for (Int i = 0; i < length; i += 4) {
        Bits bars[4], before[4] = {};
        auto count_up = [&](Int j) { UNROLLED for (int n = 0; n < 4; n++) before[n] = keys[j] < bars[n] ? before[n] + 1 : before[n]; };
        UNROLLED for (int n = 0; n < 4; n++) bars[n] = keys[i + n] + 1;  // an equal counts only if it comes earlier
        for (Int j = 0; j < i; j++) count_up(j);
        UNROLLED for (int n = 0; n < 4; n++) if (i + n < length) bars[n] -= 1, count_up(i + n);
        for (Int j = i + 4; j < length; j++) count_up(j);
        UNROLLED for (int n = 0; n < 4; n++) keys[length + 4 + n] = before[n];
        for (Int n = 0; n < least(4, length - i); n++)
          for (Int lane = 0; lane < count; lane++) {
            const Int place = keys[length + 4 + n][lane];
            *(place < kept ? (Int *)(to + lane * out.stride + place * out.core[0]) : &spare) = i + n;
          }
      }
    }
  return true;
}

template <void (*KERNEL)(const Step &, char *, const char *, char *)> static bool each_line(const Step &step, char *const *at, char *room) {
  const Operand &out = step.operand[0], &in = step.operand[1];
  for (Int line = 0; line < step.height; line++)
    for (Int i = 0; i < step.size; i++) KERNEL(step, at[0] + line * out.down + i * out.stride, at[1] + line * in.down + i * in.stride, room);
  return true;
}

// The operands are out, a, b and the bias, and then those of the function, of which the last is a limit.
static bool products(const Step &step, char *const *at, char *room) {
  const Int rows = step.core[0], last = step.operands - 1;
  const bool in_order = step.operand[1].core[1] == 4 && step.operand[2].core[0] == 4;
  const bool one_tile = in_order && rows > 1 && rows <= FEW && step.core[1] <= LANES / FEW && step.core[2] <= LONG;
  const auto kernel = step.kind == PRODUCT ? product : one_tile ? few_dots : dots;
  for (Int line = 0; line < step.height; line++)
    for (Int i = 0; i < step.size; i++) {
      auto matrix = [&](Int n) {
        const Operand &one = step.operand[n];
        return Matrix{(float *)(at[n] + line * one.down + i * one.stride), one.core[0] >> 2, one.core[1] >> 2};
      };
      const Product p = {matrix(0), matrix(1), matrix(2), matrix(3), matrix(least(4, last)), step.function, *matrix(last).at};
      kernel(p, rows, step.core[1], step.core[2], (float *)room);
    }
  return true;
}

// The last operand indexes the core axis of the source (gather) or of the result (scatter). Negative places may count
// from the end, if the second number of the core is the length.
template <class T, bool ADDS> static bool indexed(const Step &step, char *const *at, char *) {
  const Operand out = step.operand[0], in = step.operand[1], index = step.operand[2];
  const Int length = step.core[0], end = step.core[1], size = step.size;
  const bool whole = !index.stride && out.stride == sizeof(T) && in.stride == sizeof(T);  // a line has one index
  auto valid = [=](Int &k) { return __builtin_expect((unsigned long long)k < (unsigned long long)length, 1) || (k < 0 && (k += end) >= 0); };
  if (length * in.core[0] > 1 << 16)  // a replay's rows are far apart, so ask for all of them at once
    for (Int i = 0; i < (whole ? step.height : size); i++)
      __builtin_prefetch(at[1] + i * (whole ? in.down : in.stride) + *(Int *)(at[2] + i * (whole ? index.down : index.stride)) * in.core[0]);
  for (Int line = 0, k; line < step.height; line++) {
    char *to = at[0] + line * out.down, *from = at[1] + line * in.down, *place = at[2] + line * index.down;
    if (whole) {
      if (!valid(k = *(Int *)place)) return false;
      T *target = (T *)(to + k * out.core[0]), *source = (T *)(from + k * in.core[0]);
      if (!ADDS) __builtin_memmove(target, source, size * sizeof(T));
      else _Pragma("omp simd") for (Int j = 0; j < size; j++) target[j] += source[j];
    } else
      for (Int i = size; i--; to += out.stride, from += in.stride, place += index.stride) {
        if (!valid(k = *(Int *)place)) return false;
        T &target = *(T *)(to + k * out.core[0]), source = *(T *)(from + k * in.core[0]);
        target = ADDS ? target + source : source;
      }
  }
  return true;
}

typedef bool (*Kernel)(const Step &, char *const *, char *);

INLINE Kernel kernel_of(const Step &step) {
  const Int type = step.type, own = step.operand[0].type;
  switch (step.kind) {
    case MAP: return type == FLOAT32 ? map<float> : type == FLOAT64 ? map<double> : map<Int>;
    case FOLD: case FOLD_LINES: return type == FLOAT32 ? folds<float> : type == FLOAT64 ? folds<double> : folds<Int>;
    case PLACE: return step.operand[1].type == FLOAT32 && step.core[0] < 1 << 24 ? place<float> : place<double>;
    case SQUARES: return each_line<squares>;
    case SCAN: return type == INT64 ? each_line<scan<Int>> : each_line<scan<double>>;
    case RANK: return rank;
    case PRODUCT: case DOTS: return products;
  }
  if (step.function == COPY) return own >= UINT8 ? indexed<char, false> : own == FLOAT32 || own == INT32 ? indexed<int, false> : indexed<Int, false>;
  return own == FLOAT32 ? indexed<float, true> : own == FLOAT64 ? indexed<double, true> : indexed<Int, true>;
}

// `code` is the numbers of rows and of steps, then the steps. A row makes all its repeats before the next row begins,
// so its weights stay in cache. Returns 0, or 1 if an index was out of range.
static int run_one(const Int *code, const Slot *slots, Int first, Int repeats, char *room) {
  for (Int row = 0; row < code[0]; row++)
    for (Int repeat = first; repeat < first + repeats; repeat++) {
      const Int *next = code + 2;
      for (Int number = 0; number < code[1]; number++) {
        const Step &step = *(const Step *)next;
        const Int operands = step.operands, *loops = (const Int *)(step.operand + operands) + step.links;
        next = loops + step.loops * (1 + operands);
        char *at[MOST_OPERANDS];
        for (Int i = 0; i < operands; i++) {
          const Operand &operand = step.operand[i];
          const Slot &slot = slots[operand.slot];
          at[i] = (char *)(slot.address + repeat * slot.repeat + operand.offset + row * operand.row);
        }
        const Kernel kernel = kernel_of(step);
        Int counters[MOST_LOOPS], loop;
        for (loop = 0; loop < step.loops; loop++) counters[loop] = loops[loop * (1 + operands)];
        do {
          if (!kernel(step, at, room)) return 1;
          for (loop = 0; loop < step.loops; loop++) {
            const Int *own = loops + loop * (1 + operands), move = --counters[loop] ? 1 : 1 - (counters[loop] = *own);
            for (Int i = 0; i < operands; i++) at[i] += move * own[1 + i];
            if (move == 1) break;
          }
        } while (loop < step.loops);
      }
    }
  return 0;
}

// A call is passed over unless one of its `flags` is set, if it has any. One without `code` is for Python to make.
struct Call { const Int *code; const Slot *slots; Int repeats; const char *when; Int flags; };

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

// Goes round and round a list of calls, from one place to another. Returns where it stopped, or -1 for a bad index.
extern "C" EXPORTED Int run(const Call *calls, Int count, Int place, Int end) {
  alignas(64) char room[ROOM];
  for (Int pass = place / count, at = place % count; place < end; place++, at = at + 1 < count ? at + 1 : (pass++, 0)) {
    const Call &call = calls[at];
    if (call.flags && !__builtin_memchr(call.when, 1, call.flags)) continue;
    if (!call.code) break;
    if (run_one(call.code, call.slots, pass, call.repeats, room)) return -1;
  }
  return place;
}
