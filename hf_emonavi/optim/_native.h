/* What the two CPU kernels share. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The first bfloat16 of a pair is taken to be the lower half of its word."
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_DATE "hf-emonavi's compiled kernel is out of date. Install it again."

/* Move.for_kernels */
typedef struct {
    float grad_factor, beta1, rest1, beta2, rest2, eps, keep, lr, mean_weight;
} Scalars;

PyObject *update_member(PyObject *module, PyObject *args);
