/* The two passes of a step over many float32 or bfloat16 tensors on the CPU. native.py is the only caller, and
 * reference.py and rounding.py have the formulas.
 *
 * Results do not depend on the number of threads or the vector width: work is cut into fixed chunks, and each sum is
 * taken in LANES fixed lanes. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum { CHUNK = 32768, LANES = 16, MIN_CHUNKS_FOR_THREADS = 4 };
/* The table is these columns of int64, one after another, with a row for each tensor. No average is address 0. */
enum { SIZE, WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, AVERAGE, COLUMNS };

typedef struct {
    void *w, *g, *m, *v, *mean;
    int size;
    uint32_t start;
    double sums[3];
} Chunk;

typedef struct {
    float grad_factor, beta1, rest1, beta2, rest2, eps, keep, lr, mean_weight;
} Scalars;

INLINE float load(const void *from, int i, int narrow) {
    if (!narrow) return ((const float *)from)[i];
    uint32_t bits = (uint32_t)((const uint16_t *)from)[i] << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE void store(void *to, int i, int narrow, float value, uint32_t dither) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if (narrow) ((uint16_t *)to)[i] = (uint16_t)((bits + (dither >> 16)) >> 16);
    else ((float *)to)[i] = value;
}

INLINE void measure_as(Chunk *chunk, int narrow) {
    const void *g = chunk->g, *w = chunk->mean ? chunk->w : g, *mean = chunk->mean ? chunk->mean : g;
    float l1[LANES] = {0}, squares[LANES] = {0}, slope[LANES] = {0};
    int at = 0;
#define ADD(lane) { \
        float grad = load(g, at + lane, narrow); \
        l1[lane] += fabsf(grad); \
        squares[lane] += grad * grad; \
        slope[lane] += grad * (load(w, at + lane, narrow) - load(mean, at + lane, narrow)); \
    }
    for (; at + LANES <= chunk->size; at += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) ADD(lane)
    }
    for (int lane = 0; at + lane < chunk->size; lane++) ADD(lane)
    for (int lane = 0; lane < LANES; lane++) {
        chunk->sums[0] += l1[lane];
        chunk->sums[1] += squares[lane];
        chunk->sums[2] += slope[lane];
    }
}

INLINE void update_as(Chunk c, Scalars s, const uint32_t *phases, int narrow, int averaged) {
    const uint32_t phase_w = phases[0], phase_m = phases[1], phase_v = phases[2], phase_mean = phases[3];
#pragma omp simd
    for (int i = 0; i < c.size; i++) {
        uint32_t hash = (c.start + (uint32_t)i) * 0x2C1B3C6Du;
        hash = (hash ^ (hash >> 15)) * 0x297A2D39u;
        float g = load(c.g, i, narrow) * s.grad_factor;
        float m = s.beta1 * load(c.m, i, narrow) + s.rest1 * g;
        float v = s.beta2 * load(c.v, i, narrow) + s.rest2 * g * g;
        float w = s.keep * load(c.w, i, narrow) - s.lr * m / (sqrtf(v) + s.eps);
        store(c.w, i, narrow, w, hash + phase_w);
        store(c.m, i, narrow, m, hash + phase_m);
        store(c.v, i, narrow, v, hash + phase_v);
        if (averaged) {
            float mean = load(c.mean, i, narrow);
            store(c.mean, i, narrow, mean + s.mean_weight * (w - mean), hash + phase_mean);
        }
    }
}

/* Each branch passes constants, so that the compiler makes a loop with no branches for it. */
FOR_EACH_CPU static void measure_chunk(Chunk *chunk, int narrow) {
    if (narrow) measure_as(chunk, 1);
    else measure_as(chunk, 0);
}

FOR_EACH_CPU static void update_chunk(const Chunk *c, const Scalars *s, const uint32_t *phases, int narrow) {
    if (narrow && c->mean) update_as(*c, *s, phases, 1, 1);
    else if (narrow) update_as(*c, *s, phases, 1, 0);
    else if (c->mean) update_as(*c, *s, phases, 0, 1);
    else update_as(*c, *s, phases, 0, 0);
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
            *next++ = (Chunk){at[WEIGHT], at[GRAD], at[EXP_AVG], at[EXP_AVG_SQ], at[AVERAGE], length, (uint32_t)start};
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
    if (scalar_bytes != sizeof(Scalars) || phase_bytes != 4 * sizeof(uint32_t))
        return PyErr_Format(PyExc_RuntimeError, "hf-emonavi's compiled kernel is out of date. Install it again.");
    Chunk *chunks = cut((const int64_t *)table, bytes, narrow, &count);
    if (!chunks) return NULL;
    Py_BEGIN_ALLOW_THREADS
    /* Backwards, since the cache still holds what measure() read last. */
#pragma omp parallel for schedule(guided) num_threads(threads) if (count >= MIN_CHUNKS_FOR_THREADS)
    for (int64_t i = count - 1; i >= 0; i--)
        update_chunk(chunks + i, (const Scalars *)scalars, (const uint32_t *)phases, narrow);
    Py_END_ALLOW_THREADS
    PyMem_Free(chunks);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"measure", measure, METH_VARARGS}, {"update", update, METH_VARARGS}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
