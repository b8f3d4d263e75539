// out = function(bias + a b, other), for matrices of any strides, in two orders of summing.

struct Product {
  Matrix out, a, b, bias, other;
  Int function;
  float limit;
};

// A tile of the result stays in registers: TALL rows of up to BROAD vectors.
// Three vectors take all of 16 registers, which later releases of Clang do not manage without spilling.
#if __clang_major__ > 14
constexpr int BROAD = REGISTERS == 32 ? 4 : 2;
#else
constexpr int BROAD = REGISTERS == 32 ? 4 : 3;
#endif
constexpr int TALL = 4, PANEL = BROAD * LANES, DEEP = 256, STAGED = 32, LONG = 512;
constexpr int FEW = LANES == 16 ? 4 : 2;

// Its rows are whole vectors that lie in order, except that a row of the bias may be one number.
template <int ROWS, int VECTORS> APART void strip(const Product &p, Int first, Int end, Int depth) {
#define TILE UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++)
#define OF(matrix) ((Floats *)(p.matrix.at + row[i] * p.matrix.down))[v]
  for (; first < end; first += ROWS) {
    Int row[ROWS];
    const float *lines[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) lines[i] = p.a.at + (row[i] = least(first + i, end - 1)) * p.a.down;
    Floats sums[ROWS][VECTORS];
    if (p.bias.across) { TILE sums[i][v] = OF(bias); } else { TILE sums[i][v] = all(p.bias(row[i], 0)); }
    const float *next = p.b.at;
    for (Int k = depth, at = 0; k--; at += p.a.across, next += p.b.down) {
      Floats b[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) b[v] = ((const volatile Floats *)next)[v];  // or each row loads it again
      TILE sums[i][v] += lines[i][at] * b[v];
    }
    if (p.function == MAX) { TILE sums[i][v] = larger(sums[i][v], all(p.limit)); }
    else if (p.function == GATE) { TILE sums[i][v] = gated<Floats>(sums[i][v], OF(other), all(p.limit)); }
    else if (p.function == TANH_SLOPE) { TILE sums[i][v] = through_tanh<Floats>(sums[i][v], OF(other)); }
    const Product q = p;  // the stores might change p, for all that the compiler knows
    TILE ((Floats *)(q.out.at + row[i] * q.out.down))[v] = sums[i][v];
  }
}

INLINE void strips(const Product &p, Int rows, Int vectors, Int depth) {
  if (vectors < BROAD) return (vectors == 1 ? strip<TALL, 1> : vectors == 2 ? strip<TALL, 2> : strip<TALL, 3>)(p, 0, rows, depth);
  const Int most = (rows + 1) / TALL * TALL;
  if (most) strip<TALL, BROAD>(p, 0, least(most, rows), depth);
  if (most < rows) strip<2, BROAD>(p, most, rows, depth);
}

// Each sum is taken in the order of k. Whatever does not lie as `strip` needs goes through `room`.
static void product(const Product &whole, Int rows, Int columns, Int depth, float *room) {
  const bool plain = whole.out.across == 1 && whole.b.across == 1 && !whole.bias.across && whole.function == COPY;
  if (plain && rows <= TALL && columns <= PANEL && columns % LANES == 0) return strips(whole, rows, columns / LANES, depth);  // as in attention
  const Matrix stage = {room + DEEP * PANEL, PANEL, 1}, second = stage.from(STAGED, 0);
  for (Int column = 0; column < columns; column += PANEL)
    for (Int k = 0; k < depth; k += DEEP) {
      const Int width = least(PANEL, columns - column), vectors = (width + LANES - 1) / LANES, deep = least(DEEP, depth - k);
      const Matrix out = whole.out.from(0, column), bias = k ? out : whole.bias.from(0, column), other = whole.other.from(0, column);
      Product p = {out, whole.a.from(0, k), whole.b.from(k, column), bias, other, k + deep < depth ? COPY : whole.function, whole.limit};
      const bool ragged = width % LANES, reads_other = p.function == GATE || p.function == TANH_SLOPE;
      // Lines that are far apart compete for the same places in the cache, and one that is not aligned is two.
      const bool awkward = rows > 4 * TALL && (p.b.down * deep > 8192 || ((Int)p.b.at | p.b.down * 4) % BYTES);
      if (ragged || p.b.across != 1 || awkward) {
        const Matrix panel = {room, vectors * LANES, 1};
        for (Int i = 0; ragged && i < deep; i++) *(Floats *)&panel(i, panel.down - LANES) = Floats{};
        copy(panel, p.b, deep, width);
        p.b = panel;
      }
      const bool odd_out = ragged || out.across != 1, odd_bias = bias.across && (ragged || bias.across != 1);
      const bool odd_other = reads_other && (ragged || other.across != 1);
      if (!(odd_out || odd_bias || odd_other)) { strips(p, rows, vectors, deep); continue; }
      for (Int row = 0; row < rows; row += STAGED) {
        const Int tall = least(STAGED, rows - row);
        p.a = whole.a.from(row, k), p.out = odd_out ? stage : out.from(row, 0);
        p.bias = bias.from(row, 0), p.other = other.from(row, 0);
        if (odd_bias) copy(stage, p.bias, tall, width), p.bias = stage;
        if (odd_other) copy(second, p.other, tall, width), p.other = second;
        strips(p, tall, vectors, deep);
        if (odd_out) copy(out.from(row, 0), stage, tall, width);
      }
    }
}

// The other order is for few rows, and for plain sums. Within each LONG terms, those left over from whole vectors come
// first, each lane sums its own, and the lanes are added in pairs. The next three functions all keep to that.
INLINE Int left_over(Int depth) { return (depth - 1) % LANES + 1; }

INLINE float dot(const float *a, const float *b, Int depth) {
  Floats sum = {};
  sum += some(a, left_over(depth)) * some(b, left_over(depth));
  for (Int k = left_over(depth); k < depth; k += LANES) sum += *(Floats *)(a + k) * *(Floats *)(b + k);
  return total(sum);
}

// LANES dot products at once, of rows of `a` with rows of `b`, which lie in order.
template <int ROWS> APART void dot_tile(Matrix out, Matrix a, Matrix b, Int rows, Int columns, Int depth) {
  constexpr int VECTORS = LANES / ROWS;
  const Int first = left_over(depth);
  const float *left[ROWS], *right[VECTORS];
  UNROLLED for (int i = 0; i < ROWS; i++) left[i] = a.at, a.at += i + 1 < rows ? a.down : 0;
  for (Int column = 0; column < columns; column += VECTORS) {
    UNROLLED for (int v = 0; v < VECTORS; v++) right[v] = b.at, b.at += column + v + 1 < columns ? b.down : 0;
    Floats sums[LANES] = {};
    TILE sums[i * VECTORS + v] += some(left[i], first) * some(right[v], first);
    for (Int k = first; k < depth; k += LANES) {
      Floats x[ROWS];
      UNROLLED for (int i = 0; i < ROWS; i++) x[i] = *(const volatile Floats *)(left[i] + k);
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        const Floats y = *(const volatile Floats *)(right[v] + k);
        UNROLLED for (int i = 0; i < ROWS; i++) sums[i * VECTORS + v] += x[i] * y;
      }
    }
    const Floats found = totals(sums);
    UNROLLED for (int i = 0; i < ROWS; i++) __builtin_memcpy(out.at + i * out.down + column, (float *)&found + i * VECTORS, 4 * VECTORS);
  }
}

template <int COUNT> INLINE Floats in_pairs(const Floats *x) {
  if constexpr (COUNT == 1) return *x; else return in_pairs<COUNT / 2>(x) + in_pairs<COUNT / 2>(x + COUNT / 2);
}

// One row of `a` with a vector of columns of `b`. What was a lane above is a whole vector here.
APART Floats dot_columns(const float *a, Matrix b, Int columns, Int depth) {
  const Int first = left_over(depth);
  Floats sums[LANES] = {};
  UNROLLED for (int i = 0; i < LANES; i++) if (i < first) sums[i] += *a++ * some(b.at, columns), b.at += b.down;
  for (Int k = first; k < depth; k += LANES)
    UNROLLED for (int i = 0; i < LANES; i++) sums[i] += *a++ * some(b.at, columns), b.at += b.down;
  return in_pairs<LANES>(sums);
}

// A whole product that is one tile, as in attention over a few frames.
static void few_dots(const Product &p, Int rows, Int columns, Int depth, float *) {
  constexpr int ROWS = FEW, VECTORS = LANES / FEW;
  const Matrix out = p.out, bias = p.bias;
  Floats sums[LANES] = {}, x[ROWS], y[VECTORS];
  for (Int k = 0, count = left_over(depth); k < depth; k += count, count = LANES) {
    UNROLLED for (int i = 0; i < ROWS; i++) x[i] = some(p.a.at + least(i, rows - 1) * p.a.down + k, count);
    UNROLLED for (int v = 0; v < VECTORS; v++) y[v] = some(p.b.at + least(v, columns - 1) * p.b.across + k, count);
    TILE sums[i * VECTORS + v] += x[i] * y[v];
  }
  const Floats found = totals(sums);
  for (Int i = 0; i < rows; i++)
    if (out.across == 1 && !bias.across) put_some(&out(i, 0), some((float *)&found + i * VECTORS, columns) + bias(i, 0), columns);
    else for (Int j = 0; j < columns; j++) out(i, j) = found[i * VECTORS + j] + bias(i, j);
}

static void dots(const Product &p, Int rows, Int columns, Int depth, float *room) {
  constexpr int PITCH = LONG + LANES;
  const Matrix found = {room, 256, 1}, own_a = {room + FEW * 256, PITCH, 1}, own_b = own_a.from(FEW, 0);
  const bool by_columns = p.b.across == 1 && p.b.down != 1, packs = !by_columns && p.b.down != 1;
  const Int step = packs ? LANES : found.down;
  for (Int k = 0; k < depth; k += LONG)
    for (Int row = 0; row < rows; row += FEW) {
      const Int deep = least(LONG, depth - k), tall = least(FEW, rows - row);
      Matrix a = p.a.from(row, k);
      if (a.across != 1) copy(own_a, a, tall, deep), a = own_a;
      for (Int column = 0; column < columns; column += step) {
        const Int wide = least(step, columns - column);
        Matrix b = p.b.from(k, column).turned();
        if (packs) copy(own_b, b, wide, deep), b = own_b;
        if (by_columns)
          for (Int j = 0; j < wide; j += LANES)
            for (Int i = 0; i < tall; i++) *(Floats *)&found(i, j) = dot_columns(&a(i, 0), b.from(j, 0).turned(), least(LANES, wide - j), deep);
        else if (tall * wide < 4 || (tall == 1 && deep == LONG))
          for (Int i = 0; i < tall; i++) for (Int j = 0; j < wide; j++) found(i, j) = dot(&a(i, 0), &b(j, 0), deep);
        else (tall == 1 ? dot_tile<1> : tall == 2 ? dot_tile<2> : dot_tile<FEW>)(found, a, b, tall, wide, deep);
        const Matrix out = p.out.from(row, column), bias = k ? out : p.bias.from(row, column);
        if (wide < LANES || (bias.across && bias.across != 1)) {
          for (Int i = 0; i < tall; i++) for (Int j = 0; j < wide; j++) out(i, j) = found(i, j) + bias(i, j);
          continue;
        }
        for (Int i = 0; i < tall; i++)
          for (Int j = 0; j < wide; j += LANES)
            *(Floats *)&found(i, j) += bias.across ? some(&bias(i, j), least(LANES, wide - j)) : all(bias(i, 0));
        copy(out, found, tall, wide);
      }
    }
}
