// out = bias + a b, for matrices of any strides. Panels of b are copied so that they lie in order and in cache.

// A tile of the result stays in registers: TALL rows of up to BROAD vectors.
constexpr int TALL = 4, BROAD = REGISTERS == 32 ? 4 : 3, DEEP = 256;

static void pack(Matrix b, Int depth, Int columns, Int vectors, Floats *panel) {
  for (Int v = 0; v < vectors; v++) {
    const Int lanes = least(LANES, columns - v * LANES);
    const Matrix part = b.from(0, v * LANES);
    Int k = 0;
    if (lanes == LANES && b.across == 1)
      for (; k < depth; k++) panel[k * vectors + v] = *(Floats *)&part(k, 0);
    if (b.down == 1 && lanes > 2)
      for (; k + LANES <= depth; k += LANES) {
        Floats block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = *(Floats *)&part(k, least(i, lanes - 1));
        transpose(block);
        UNROLLED for (int i = 0; i < LANES; i++) panel[(k + i) * vectors + v] = block[i];
      }
    for (; k < depth; k++) {
      float *to = (float *)&(panel[k * vectors + v] = Floats{});
      for (Int i = 0; i < lanes; i++) to[i] = part(k, i);
    }
  }
}

// The rare edges of a matrix, and strides that vectors cannot follow.
static __attribute__((noinline)) void finish(Matrix out, Matrix bias, const float *sums, Int rows, Int columns) {
  for (Int i = 0; i < rows; i++)
    for (Int j = 0; j < columns; j++) out(i, j) = bias(i, j) + sums[i * BROAD * LANES + j];
}

template <int VECTORS>
static void strip(Matrix out, Matrix bias, Matrix a, const Floats *panel, Int rows, Int columns, Int depth) {
  const bool regular = columns == VECTORS * LANES && out.across == 1 && bias.across <= 1;
  for (Int row = 0; row < rows; row += TALL) {
    const Int tall = least(TALL, rows - row);
    const float *lines[TALL];
    UNROLLED for (int i = 0; i < TALL; i++) lines[i] = &a(row + least(i, tall - 1), 0);
    Floats sums[TALL][VECTORS] = {};
    const volatile Floats *next = panel;  // or the compiler loads each vector again for each row
    for (Int k = 0, at = 0; k < depth; k++, at += a.across) {
      Floats b[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) b[v] = *next++;
      UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += lines[i][at] * b[v];
    }
    if (regular) {
      UNROLLED for (int i = 0; i < TALL; i++) {
        if (i >= tall) break;
        Floats *to = (Floats *)&out(row + i, 0);
        const float *plus = &bias(row + i, 0);
        UNROLLED for (int v = 0; v < VECTORS; v++) to[v] = sums[i][v] + (bias.across ? ((Floats *)plus)[v] : all(*plus));
      }
    } else {
      Floats spilled[TALL][BROAD];
      UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int v = 0; v < VECTORS; v++) spilled[i][v] = sums[i][v];
      finish(out.from(row, 0), bias.from(row, 0), (float *)spilled, tall, columns);
    }
  }
}

static void product(Matrix out, Matrix a, Matrix b, Matrix bias, Int rows, Int columns, Int depth) {
  alignas(64) Floats panel[DEEP * BROAD];
  for (Int column = 0; column < columns; column += BROAD * LANES) {
    const Int width = least(BROAD * LANES, columns - column), vectors = (width + LANES - 1) / LANES;
    const auto run = vectors == 1 ? strip<1> : vectors == 2 ? strip<2> : vectors == 3 ? strip<3> : strip<BROAD>;
    for (Int k = 0; k < depth; k += DEEP) {
      const Int deep = least(DEEP, depth - k);
      pack(b.from(k, column), deep, width, vectors, panel);
      run(out.from(0, column), (k ? out : bias).from(0, column), a.from(0, k), panel, rows, width, deep);
    }
  }
}

// LANES small products, such as those of attention, with one in each lane. `apart` is the way to the next one.
// The sums are taken in the same order as above. Says whether the matrices were small enough.
static bool side_by_side(const Matrix *m, const Int *apart, Int rows, Int columns, Int depth) {
  constexpr int SPAN = 256;
  alignas(64) Floats lanes[4][SPAN];
  auto span = [&](int n) { return ((n == 2 ? depth : rows) - 1) * m[n].down + ((n == 1 ? depth : columns) - 1) * m[n].across + 1; };
  for (int n = 0; n < 4; n++)
    if (span(0) != rows * columns || span(n) > SPAN) return false;
  for (int n = 1; n < 4; n++) copy({(float *)lanes[n], LANES, 1}, {m[n].at, 1, apart[n]}, span(n), LANES);
  for (Int i = 0; i < rows; i++)
    for (Int first = 0; first < columns; first += TALL) {
      const Floats *a = lanes[1] + i * m[1].down, *b = lanes[2];
      Floats sums[TALL] = {};
      Int j[TALL];
      UNROLLED for (int n = 0; n < TALL; n++) j[n] = least(first + n, columns - 1);
      for (Int k = 0; k < depth; k++, a += m[1].across, b += m[2].down)
        UNROLLED for (int n = 0; n < TALL; n++) sums[n] += *a * b[j[n] * m[2].across];
      UNROLLED for (int n = 0; n < TALL; n++)
        lanes[0][i * m[0].down + j[n] * m[0].across] = sums[n] + lanes[3][i * m[3].down + j[n] * m[3].across];
    }
  copy({m[0].at, apart[0], 1}, {(float *)lanes[0], 1, LANES}, LANES, span(0));
  return true;
}
