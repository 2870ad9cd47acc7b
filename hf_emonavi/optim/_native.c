/* The two passes of EmoNavi's step over many float32 or bfloat16 tensors on the CPU. native.py is the only caller, and
 * reference.py and rounding.py have the formulas.
 *
 * Results do not depend on the number of threads or the vector width: work is cut into fixed chunks, and each sum is
 * taken in fixed lanes. */
#include "_native.h"

enum { L1, SQUARES, SLOPE };
enum { CHUNK = 32768, MIN_CHUNKS_FOR_THREADS = 4 };
enum { LANES = 32, AHEAD = 192, CACHE_LINE = 16 }; /* in words */
/* The table is these columns of int64, one after another, with a row for each tensor. No buffer is address 0. */
enum { SIZE, WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, AVERAGE, COLUMNS };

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

#define ADD(sums, g, w, mean) { \
        sums[L1] += (Floats)((g) & 0x7FFFFFFFu); \
        sums[SQUARES] += (Floats)(g) * (Floats)(g); \
        if (sloped) sums[SLOPE] += (Floats)(g) * ((Floats)(w) - (Floats)(mean)); \
    }

INLINE void measure_words(Chunk *chunk, int narrow, int sloped) {
    const Words *g = chunk->g, *w = sloped ? chunk->w : g, *mean = sloped ? chunk->mean : g;
    const int bytes = chunk->size * (narrow ? 2 : 4), whole = bytes / (int)sizeof(Words);
    Words last[3] = {0}; /* the ragged end, padded with zeros */
    memcpy(last + 0, g + whole, bytes % sizeof(Words));
    memcpy(last + 1, w + whole, bytes % sizeof(Words));
    memcpy(last + 2, mean + whole, bytes % sizeof(Words));
    Floats low[3] = {0}, high[3] = {0};
    if (narrow) {
        for (int i = 0; i < whole; i++) {
            ADD(low, g[i] << 16, w[i] << 16, mean[i] << 16)
            ADD(high, g[i] & UPPER, w[i] & UPPER, mean[i] & UPPER)
        }
        ADD(low, last[0] << 16, last[1] << 16, last[2] << 16)
        ADD(high, last[0] & UPPER, last[1] & UPPER, last[2] & UPPER)
    } else {
        for (int i = 0; i < whole; i++) ADD(low, g[i], w[i], mean[i])
        ADD(high, last[0], last[1], last[2])
    }
    const Floats totals[3] = {low[0] + high[0], low[1] + high[1], low[2] + high[2]};
    for (int which = 0; which < 3; which++)
        for (int lane = 0; lane < 8; lane++) chunk->sums[which] += totals[which][lane];
}

FOR_EACH_CPU static void measure_chunk(Chunk *chunk, int narrow) {
    if (chunk->mean) measure_words(chunk, narrow, 1);
    else measure_words(chunk, narrow, 0);
}

typedef struct {
    uint32_t w, m, v, mean;
} Phases;

#define EACH(count) _Pragma("omp simd") for (int i = 0; i < (count); i++)
#define NEXT_M(m, g) (s->beta1 * (m) + s->rest1 * (g))
#define NEXT_V(v, g) (s->beta2 * (v) + s->rest2 * (g) * (g))
#define STEP(m, v) (s->lr * (m) / (sqrtf(v) + s->eps))
#define NEXT_MEAN(mean, w) ((mean) + s->mean_weight * ((w) - (mean)))

/* Both of these update up to LANES words, and add each word's part of the slope, as it was before, to its lane. */

INLINE void update_wide(const Chunk *c, int words, const Scalars *s, int averaged, float *lanes) {
    float *w = c->w, *raw = c->g, *m = c->m, *v = c->v, *mean = c->mean;
    EACH(words) {
        const float g = raw[i] * s->grad_factor, m1 = NEXT_M(m[i], g), v1 = NEXT_V(v[i], g);
        const float w1 = s->keep * w[i] - STEP(m1, v1);
        if (averaged) lanes[i] += raw[i] * (w[i] - mean[i]), mean[i] = NEXT_MEAN(mean[i], w1);
        w[i] = w1, m[i] = m1, v[i] = v1;
    }
}

#define LOW(word) value((word) << 16)
#define HIGH(word) value((word) & UPPER)

INLINE uint32_t pair(float low, float high, uint32_t dither) {
    return (bits_of(low) + (dither >> 16)) >> 16 | ((bits_of(high) + (dither >> 16)) & UPPER);
}

/* In short loops: as one, its chain of dependent instructions is too long for a CPU to overlap with the next. */
INLINE void update_narrow(const Chunk *c, int words, const Scalars *s, const Phases *phase, int averaged,
                          float *lanes) {
    Word *w = c->w, *g = c->g, *m = c->m, *v = c->v, *mean = c->mean;
    uint32_t hashes[LANES];
    float m0[LANES], m1[LANES], v0[LANES], v1[LANES], w0[LANES], w1[LANES];
    EACH(words) {
        const uint32_t hash = ((uint32_t)(c->start / 2) + (uint32_t)i) * 0x2C1B3C6Du;
        const float low = LOW(g[i]) * s->grad_factor, high = HIGH(g[i]) * s->grad_factor;
        hashes[i] = (hash ^ hash >> 15) * 0x297A2D39u;
        m0[i] = NEXT_M(LOW(m[i]), low), m1[i] = NEXT_M(HIGH(m[i]), high);
        v0[i] = NEXT_V(LOW(v[i]), low), v1[i] = NEXT_V(HIGH(v[i]), high);
    }
    EACH(words) {
        w0[i] = STEP(m0[i], v0[i]), w1[i] = STEP(m1[i], v1[i]);
        m[i] = pair(m0[i], m1[i], hashes[i] + phase->m), v[i] = pair(v0[i], v1[i], hashes[i] + phase->v);
    }
    EACH(words) {
        const float low = s->keep * LOW(w[i]) - w0[i], high = s->keep * HIGH(w[i]) - w1[i];
        if (averaged) {
            lanes[i] += LOW(g[i]) * (LOW(w[i]) - LOW(mean[i])) + HIGH(g[i]) * (HIGH(w[i]) - HIGH(mean[i]));
            mean[i] = pair(NEXT_MEAN(LOW(mean[i]), low), NEXT_MEAN(HIGH(mean[i]), high), hashes[i] + phase->mean);
        }
        w[i] = pair(low, high, hashes[i] + phase->w);
    }
}

INLINE double update_words(Chunk c, Scalars s, Phases phase, int narrow, int averaged) {
    const int words = narrow ? c.size / 2 : c.size;
    float lanes[LANES] = {0};
    float spare[LANES] = {0}; /* stands in for a first moment that is not kept, which a beta of 0 never reads */
    for (int first = 0; first < words; first += LANES) {
        Word *w = (Word *)c.w + first, *g = (Word *)c.g + first, *v = (Word *)c.v + first;
        Word *m = c.m ? (Word *)c.m + first : (Word *)spare;
        const Chunk part = {w, g, m, v, averaged ? (Word *)c.mean + first : NULL, 0, c.start + 2 * first};
        for (int at = AHEAD; at < AHEAD + LANES && first + at < words; at += CACHE_LINE) {
            __builtin_prefetch(w + at), __builtin_prefetch(g + at);
            __builtin_prefetch(m + at), __builtin_prefetch(v + at);
            if (averaged) __builtin_prefetch((Word *)part.mean + at);
        }
        const int count = words - first < LANES ? words - first : LANES;
        if (narrow && count == LANES) update_narrow(&part, LANES, &s, &phase, averaged, lanes); /* unrolled */
        else if (narrow) update_narrow(&part, count, &s, &phase, averaged, lanes);
        else update_wide(&part, count, &s, averaged, lanes);
    }
    double slope = 0;
    for (int i = 0; i < LANES; i++) slope += lanes[i];
    return slope;
}

FOR_EACH_CPU static void update_chunk(Chunk *c, const Scalars *s, const Phases *phase, int narrow) {
    /* Each branch passes constants, so that the compiler makes a loop with no branches for it. */
    if (narrow && c->mean) c->sums[SLOPE] = update_words(*c, *s, *phase, 1, 1);
    else if (narrow) update_words(*c, *s, *phase, 1, 0);
    else if (c->mean) c->sums[SLOPE] = update_words(*c, *s, *phase, 0, 1);
    else update_words(*c, *s, *phase, 0, 0);
    if (narrow && c->size % 2) { /* the odd one out borrows a partner */
        uint16_t *from[5] = {c->w, c->g, c->m ? c->m : c->g, c->v, c->mean ? c->mean : c->w};
        uint32_t word[5];
        for (int k = 0; k < 5; k++) word[k] = from[k][c->size - 1];
        Chunk last = {word, word + 1, word + 2, word + 3, word + 4, 2, c->start + c->size - 1};
        c->sums[SLOPE] += update_words(last, *s, *phase, 1, 1);
        for (int k = 0; k < (c->mean ? 5 : 4); k++)
            if (from[k] != c->g) from[k][c->size - 1] = (uint16_t)word[k];
    }
}

static Chunk *cut(const int64_t *table, Py_ssize_t bytes, int narrow, int64_t *count) {
    const int64_t rows = bytes / (COLUMNS * (int64_t)sizeof *table);
    *count = 0;
    for (int64_t row = 0; row < rows; row++) *count += (table[row] + CHUNK - 1) / CHUNK;
    Chunk *chunks = PyMem_Calloc(*count + 1, sizeof *chunks), *next = chunks;
    if (!chunks) return (Chunk *)PyErr_NoMemory();
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t start = 0, size = table[row]; start < size; start += CHUNK) {
            void *at[COLUMNS] = {0};
            for (int column = WEIGHT; column < COLUMNS; column++) {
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
    Chunk *chunks = cut((const int64_t *)table, bytes, narrow, &count);
    if (!chunks) return NULL;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for schedule(guided) num_threads(threads) if (count >= MIN_CHUNKS_FOR_THREADS)
    for (int64_t i = 0; i < count; i++) measure_chunk(chunks + i, narrow);
    Py_END_ALLOW_THREADS
    double sums[3] = {0};
    for (int64_t i = 0; i < count; i++)
        for (int which = 0; which < 3; which++) sums[which] += chunks[i].sums[which];
    PyMem_Free(chunks);
    return Py_BuildValue("ddd", sums[0], sums[1], sums[2]);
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
    Chunk *chunks = cut((const int64_t *)table, bytes, narrow, &count);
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
    {"update_member", update_member, METH_VARARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
