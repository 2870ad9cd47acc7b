/* The two passes of EmoNavi's step over many float32 or bfloat16 tensors on the CPU. native.py is the only caller, and
 * reference.py and rounding.py have the formulas.
 *
 * Results do not depend on the number of threads or the vector width: work is cut into fixed chunks, and each sum is
 * taken in fixed lanes. */
#include "_native.h"

enum { CHUNK = 32768, MIN_CHUNKS_FOR_THREADS = 4 };
/* The table is these columns of int64, one after another, with a row for each tensor. No average is address 0. */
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
        sums[0] += (Floats)((g) & 0x7FFFFFFFu); \
        sums[1] += (Floats)(g) * (Floats)(g); \
        sums[2] += (Floats)(g) * ((Floats)(w) - (Floats)(mean)); \
    }

FOR_EACH_CPU static void measure_chunk(Chunk *chunk, int narrow) {
    const Words *g = chunk->g, *w = chunk->mean ? chunk->w : g, *mean = chunk->mean ? chunk->mean : g;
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

typedef struct {
    uint32_t w, m, v, mean;
} Element; /* as the bits of float32s */

INLINE Element updated(uint32_t w0, uint32_t g0, uint32_t m0, uint32_t v0, uint32_t mean0, Scalars s) {
    float g = value(g0) * s.grad_factor;
    float m = s.beta1 * value(m0) + s.rest1 * g;
    float v = s.beta2 * value(v0) + s.rest2 * g * g;
    float w = s.keep * value(w0) - s.lr * m / (sqrtf(v) + s.eps);
    return (Element){bits_of(w), bits_of(m), bits_of(v), bits_of(value(mean0) + s.mean_weight * (w - value(mean0)))};
}

INLINE uint32_t pair(uint32_t low, uint32_t high, uint32_t dither) {
    return (low + (dither >> 16)) >> 16 | ((high + (dither >> 16)) & UPPER);
}

INLINE void update_words(Chunk c, int words, Scalars s, Element phase, int narrow, int averaged) {
    Word *w = c.w, *g = c.g, *m = c.m, *v = c.v, *mean = c.mean;
#pragma omp simd
    for (int i = 0; i < words; i++) {
        const uint32_t mean0 = averaged ? mean[i] : 0;
        if (narrow) {
            Element low = updated(w[i] << 16, g[i] << 16, m[i] << 16, v[i] << 16, mean0 << 16, s);
            Element high = updated(w[i] & UPPER, g[i] & UPPER, m[i] & UPPER, v[i] & UPPER, mean0 & UPPER, s);
            uint32_t hash = ((uint32_t)(c.start / 2) + (uint32_t)i) * 0x2C1B3C6Du;
            hash = (hash ^ hash >> 15) * 0x297A2D39u;
            w[i] = pair(low.w, high.w, hash + phase.w);
            m[i] = pair(low.m, high.m, hash + phase.m);
            v[i] = pair(low.v, high.v, hash + phase.v);
            if (averaged) mean[i] = pair(low.mean, high.mean, hash + phase.mean);
        } else {
            Element next = updated(w[i], g[i], m[i], v[i], mean0, s);
            w[i] = next.w, m[i] = next.m, v[i] = next.v;
            if (averaged) mean[i] = next.mean;
        }
    }
}

FOR_EACH_CPU static void update_chunk(const Chunk *c, const Scalars *s, const Element *phase, int narrow) {
    /* Each branch passes constants, so that the compiler makes a loop with no branches for it. */
    if (narrow && c->mean) update_words(*c, c->size / 2, *s, *phase, 1, 1);
    else if (narrow) update_words(*c, c->size / 2, *s, *phase, 1, 0);
    else if (c->mean) update_words(*c, c->size, *s, *phase, 0, 1);
    else update_words(*c, c->size, *s, *phase, 0, 0);
    if (narrow && c->size % 2) { /* the odd one out borrows a partner */
        uint16_t *from[5] = {c->w, c->g, c->m, c->v, c->mean ? c->mean : c->g};
        uint32_t word[5];
        for (int k = 0; k < 5; k++) word[k] = from[k][c->size - 1];
        Chunk last = {word, word + 1, word + 2, word + 3, word + 4, 2, c->start + c->size - 1};
        update_words(last, 1, *s, *phase, 1, 1);
        for (int k = 0; k < (c->mean ? 5 : 4); k++)
            if (k != 1) from[k][c->size - 1] = (uint16_t)word[k];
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
    if (scalar_bytes != sizeof(Scalars) || phase_bytes != sizeof(Element))
        return PyErr_Format(PyExc_RuntimeError, OUT_OF_DATE);
    Chunk *chunks = cut((const int64_t *)table, bytes, narrow, &count);
    if (!chunks) return NULL;
    Py_BEGIN_ALLOW_THREADS
    /* Backwards, since the cache still holds what measure() read last. */
#pragma omp parallel for schedule(guided) num_threads(threads) if (count >= MIN_CHUNKS_FOR_THREADS)
    for (int64_t i = count - 1; i >= 0; i--)
        update_chunk(chunks + i, (const Scalars *)scalars, (const Element *)phases, narrow);
    Py_END_ALLOW_THREADS
    PyMem_Free(chunks);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"measure", measure, METH_VARARGS},
    {"update", update, METH_VARARGS},
    {"update_member", update_member, METH_VARARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
