/* The two passes of EmoNavi's step over many float32 or bfloat16 tensors on the CPU. native.py is the only caller, and
 * directions.py and rounding.py have the formulas.
 *
 * Results do not depend on the number of threads or the vector width: work is cut into fixed chunks, and each sum is
 * taken in fixed lanes. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The first bfloat16 of a pair is taken to be the lower half of its word."
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_DATE "hf-emonavi's compiled kernel is out of date. Install it again."

/* One over the divisor, then Move.for_kernels */
typedef struct {
    float grad_factor, beta1, rest1, beta2, rest2, eps, keep, lr, mean_weight, momentum, least; /* bfloat16 has no momentum */
} Scalars;

enum { L1, SQUARES, SLOPE };
enum { CHUNK = 32768, MIN_CHUNKS_FOR_THREADS = 4 };
enum { LANES = 32, AHEAD = 192, CACHE_LINE = 16 }; /* in words */
/* The table is these columns of int64, one after another, with a row for each tensor. No buffer is address 0. */
enum { SIZE, GRAD, WEIGHT, EXP_AVG, EXP_AVG_SQ, AVERAGE, COLUMNS };

typedef struct {
    void *w, *g, *m, *v, *mean;
    int size;
    int64_t start;
    double sums[3];
} Chunk;

/* Memory is read as 32-bit words, each one float32 or two bfloat16s. A bfloat16 is the upper half of a float32, so
 * both of a pair come out by a shift or a mask, with no shuffling between the lanes of a vector. */
typedef uint32_t Word __attribute__((aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(32), aligned(2), may_alias));
typedef float Floats __attribute__((vector_size(32)));
#define UPPER 0xFFFF0000u
#define ONE 0x3F80u

INLINE float value(uint32_t bits) {
    float result;
    memcpy(&result, &bits, 4);
    return result;
}

INLINE uint32_t bits_of(float value) {
    uint32_t result;
    memcpy(&result, &value, 4);
    return result;
}

#define ADD(sums, g) (sums[L1] += (Floats)((g) & 0x7FFFFFFFu), sums[SQUARES] += (Floats)(g) * (Floats)(g))

FOR_EACH_CPU static void measure_chunk(Chunk *chunk, int narrow) {
    const Words *g = chunk->g;
    const int bytes = chunk->size * (narrow ? 2 : 4), pairs = bytes / (2 * (int)sizeof(Words));
    Words last[2] = {0}; /* the ragged end, padded with zeros */
    memcpy(last, g + 2 * pairs, bytes % sizeof last);
    Floats sums[4][2] = {0};
    for (int i = 0; i <= pairs; i++) {
        const Words *next = i < pairs ? g + 2 * i : last;
        __builtin_prefetch((const Word *)next + 2 * AHEAD);
        if (narrow) {
            ADD(sums[0], next[0] << 16), ADD(sums[1], next[0] & UPPER);
            ADD(sums[2], next[1] << 16), ADD(sums[3], next[1] & UPPER);
        } else ADD(sums[0], next[0]), ADD(sums[1], next[1]);
    }
    for (int which = L1; which <= SQUARES; which++) {
        const Floats total = (sums[0][which] + sums[1][which]) + (sums[2][which] + sums[3][which]);
        for (int lane = 0; lane < 8; lane++) chunk->sums[which] += total[lane];
    }
}

typedef struct {
    uint32_t w, m, v, mean;
} Phases;

#define EACH(count) _Pragma("omp simd") for (int i = 0; i < (count); i++)
#define NEXT_M(m, g) (lean ? (g) : s->beta1 * (m) + s->rest1 * (g))
#define NEXT_V(v, g) (s->beta2 * (v) + s->rest2 * (g) * (g))
#define STEP(m, v) (s->lr * (m) / (sqrtf(v) + s->eps))
#define FILTERED(step, g) (!lean && fabsf(g) < s->least ? 0 : (step))
#define NEXT_MEAN(mean, w) ((mean) + s->mean_weight * ((w) - (mean)))

/* Both of these update up to LANES words, and add each word's part of the slope, as it was before, to its lane.
 * `lean` is the default step, which has no first moment and no filter. */

INLINE void update_wide(const Chunk *c, int words, const Scalars *s, int averaged, int lean, float *lanes) {
    float *w = c->w, *raw = c->g, *m = c->m, *v = c->v, *mean = c->mean;
    EACH(words) {
        const float g = raw[i] * s->grad_factor, m1 = NEXT_M(m[i], g), v1 = NEXT_V(v[i], g);
        const float w1 = s->keep * w[i] - FILTERED(STEP(m1, v1), g);
        if (averaged) lanes[i] += raw[i] * (w[i] - mean[i]), mean[i] = NEXT_MEAN(mean[i], w1);
        if (!lean) m[i] = m1;
        w[i] = averaged ? w1 + s->momentum * (w1 - mean[i]) : w1, v[i] = v1;
    }
}

#define LOW(word) value((word) << 16)
#define HIGH(word) value((word) & UPPER)

INLINE uint32_t pair(float low, float high, uint32_t dither) {
    return (bits_of(low) + (dither >> 16)) >> 16 | ((bits_of(high) + (dither >> 16)) & UPPER);
}

/* In two loops: as one, its chain of dependent instructions is too long for a CPU to overlap with the next. */
INLINE void update_narrow(const Chunk *c, int words, const Scalars *s, const Phases *phase, int averaged, int lean,
                          float *lanes) {
    Word *w = c->w, *g = c->g, *m = c->m, *v = c->v, *mean = c->mean;
    uint32_t hashes[LANES];
    float g0[LANES], g1[LANES], m0[LANES], m1[LANES], v0[LANES], v1[LANES];
    EACH(words) {
        const uint32_t hash = (((uint32_t)(c->start / 2) + (uint32_t)i) & 0x7FFFu) * 0x2C1B3C6Du;
        g0[i] = LOW(g[i]) * s->grad_factor, g1[i] = HIGH(g[i]) * s->grad_factor;
        hashes[i] = (hash ^ hash >> 15) * 0x297A2D39u;
        m0[i] = NEXT_M(LOW(m[i]), g0[i]), m1[i] = NEXT_M(HIGH(m[i]), g1[i]);
        v0[i] = NEXT_V(LOW(v[i]), g0[i]), v1[i] = NEXT_V(HIGH(v[i]), g1[i]);
    }
    EACH(words) {
        const float step0 = FILTERED(STEP(m0[i], v0[i]), g0[i]), step1 = FILTERED(STEP(m1[i], v1[i]), g1[i]);
        if (!lean) m[i] = pair(m0[i], m1[i], hashes[i] + phase->m);
        v[i] = pair(v0[i], v1[i], hashes[i] + phase->v);
        const float low = s->keep * LOW(w[i]) - step0, high = s->keep * HIGH(w[i]) - step1;
        if (averaged) {
            lanes[i] += LOW(g[i]) * (LOW(w[i]) - LOW(mean[i])) + HIGH(g[i]) * (HIGH(w[i]) - HIGH(mean[i]));
            mean[i] = pair(NEXT_MEAN(LOW(mean[i]), low), NEXT_MEAN(HIGH(mean[i]), high), hashes[i] + phase->mean);
        }
        w[i] = pair(low, high, hashes[i] + phase->w);
    }
}

INLINE double update_words(Chunk c, Scalars s, Phases phase, int narrow, int averaged, int lean) {
    const int words = narrow ? c.size / 2 : c.size;
    float lanes[LANES] = {0};
    float spare[2][LANES]; /* for moments that are absent, which read as 1 */
    for (int i = 0; i < LANES; i++) spare[0][i] = spare[1][i] = value(narrow ? ONE << 16 | ONE : ONE << 16);
    for (int first = 0; first < words; first += LANES) {
        Word *w = (Word *)c.w + first, *g = (Word *)c.g + first;
        Word *m = c.m ? (Word *)c.m + first : (Word *)spare[0], *v = c.v ? (Word *)c.v + first : (Word *)spare[1];
        const Chunk part = {w, g, m, v, averaged ? (Word *)c.mean + first : NULL, 0, c.start + 2 * first};
        for (int at = AHEAD; at < AHEAD + LANES && first + at < words; at += CACHE_LINE) {
            __builtin_prefetch(w + at), __builtin_prefetch(g + at), __builtin_prefetch(v + at);
            if (!lean) __builtin_prefetch(m + at);
            if (averaged) __builtin_prefetch((Word *)part.mean + at);
        }
        const int count = words - first < LANES ? words - first : LANES;
        if (narrow && count == LANES) update_narrow(&part, LANES, &s, &phase, averaged, lean, lanes); /* unrolled */
        else if (narrow) update_narrow(&part, count, &s, &phase, averaged, lean, lanes);
        else update_wide(&part, count, &s, averaged, lean, lanes);
    }
    double slope = 0;
    for (int i = 0; i < LANES; i++) slope += lanes[i];
    return slope;
}

FOR_EACH_CPU static void update_chunk(Chunk *c, const Scalars *s, const Phases *phase, int narrow) {
    /* Each branch passes constants, so that the compiler makes a loop with no branches for it. */
    const int lean = c->mean && !c->m && !s->least;
    if (narrow && lean) c->sums[SLOPE] = update_words(*c, *s, *phase, 1, 1, 1);
    else if (narrow && c->mean) c->sums[SLOPE] = update_words(*c, *s, *phase, 1, 1, 0);
    else if (narrow) update_words(*c, *s, *phase, 1, 0, 0);
    else if (lean) c->sums[SLOPE] = update_words(*c, *s, *phase, 0, 1, 1);
    else if (c->mean) c->sums[SLOPE] = update_words(*c, *s, *phase, 0, 1, 0);
    else update_words(*c, *s, *phase, 0, 0, 0);
    if (narrow && c->size % 2) { /* the odd one out borrows a partner */
        uint16_t *from[5] = {c->w, c->g, c->m, c->v, c->mean};
        uint32_t word[5];
        for (int k = 0; k < 5; k++) word[k] = from[k] ? from[k][c->size - 1] : ONE;
        Chunk last = {word, word + 1, word + 2, word + 3, word + 4, 2, c->start + c->size - 1};
        const double slope = update_words(last, *s, *phase, 1, 1, 0);
        if (c->mean) c->sums[SLOPE] += slope;
        for (int k = 0; k < 5; k++)
            if (from[k] && from[k] != c->g) from[k][c->size - 1] = (uint16_t)word[k];
    }
}

static Chunk *cut(const int64_t *table, Py_ssize_t bytes, int columns, int narrow, int64_t *count) {
    const int64_t rows = bytes / (columns * (int64_t)sizeof *table);
    *count = 0;
    for (int64_t row = 0; row < rows; row++) *count += (table[row] + CHUNK - 1) / CHUNK;
    Chunk *chunks = PyMem_Calloc(*count + 1, sizeof *chunks), *next = chunks;
    if (!chunks) return (Chunk *)PyErr_NoMemory();
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t start = 0, size = table[row]; start < size; start += CHUNK) {
            void *at[COLUMNS] = {0};
            for (int column = GRAD; column < columns; column++) {
                int64_t address = table[column * rows + row];
                if (address) at[column] = (char *)(intptr_t)address + start * (narrow ? 2 : 4);
            }
            int length = size - start < CHUNK ? (int)(size - start) : CHUNK;
            *next++ = (Chunk){at[WEIGHT], at[GRAD], at[EXP_AVG], at[EXP_AVG_SQ], at[AVERAGE], length, start};
        }
    }
    return chunks;
}

static PyObject *measure(PyObject *module, PyObject *args) {
    const char *table;
    Py_ssize_t bytes;
    int narrow, threads;
    int64_t count;
    if (!PyArg_ParseTuple(args, "y#pi", &table, &bytes, &narrow, &threads)) return NULL;
    Chunk *chunks = cut((const int64_t *)table, bytes, GRAD + 1, narrow, &count);
    if (!chunks) return NULL;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for schedule(guided) num_threads(threads) if (count >= MIN_CHUNKS_FOR_THREADS)
    for (int64_t i = 0; i < count; i++) measure_chunk(chunks + i, narrow);
    Py_END_ALLOW_THREADS
    double l1 = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) l1 += chunks[i].sums[L1], squares += chunks[i].sums[SQUARES];
    PyMem_Free(chunks);
    return Py_BuildValue("dd", l1, squares);
}

static PyObject *update(PyObject *module, PyObject *args) {
    const char *table, *scalars, *phases;
    Py_ssize_t bytes, scalar_bytes, phase_bytes;
    int narrow, threads;
    int64_t count;
    if (!PyArg_ParseTuple(args, "y#piy#y#", &table, &bytes, &narrow, &threads, &scalars, &scalar_bytes, &phases,
                          &phase_bytes))
        return NULL;
    if (scalar_bytes != sizeof(Scalars) || phase_bytes != sizeof(Phases))
        return PyErr_Format(PyExc_RuntimeError, OUT_OF_DATE);
    Chunk *chunks = cut((const int64_t *)table, bytes, COLUMNS, narrow, &count);
    if (!chunks) return NULL;
    Py_BEGIN_ALLOW_THREADS
    /* Backwards, since the cache still holds what measure() read last. */
#pragma omp parallel for schedule(guided) num_threads(threads) if (count >= MIN_CHUNKS_FOR_THREADS)
    for (int64_t i = count - 1; i >= 0; i--)
        update_chunk(chunks + i, (const Scalars *)scalars, (const Phases *)phases, narrow);
    Py_END_ALLOW_THREADS
    double slope = 0;
    for (int64_t i = 0; i < count; i++) slope += chunks[i].sums[SLOPE];
    PyMem_Free(chunks);
    return PyFloat_FromDouble(slope);
}

static PyMethodDef methods[] = {
    {"measure", measure, METH_VARARGS},
    {"update", update, METH_VARARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
