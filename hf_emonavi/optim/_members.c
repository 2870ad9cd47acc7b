/* The update of the members other than EmoNavi, on float32 tensors. It follows reference.py; native.py is the only
 * caller. Some directions need sums over a whole tensor first, so each tensor is one thread's task. */
#include "_native.h"

enum { SEGMENT = 1024 };
enum { ADAM, FACTOR, SIGN, CAUTIOUS, SOFT, UNIT_SOFT };
/* The table is these columns of int64, one after another, with a row for each tensor. No buffer is address 0. */
enum { SIZE, WEIGHT, GRAD, AVERAGE, EXP_AVG, EXP_AVG_SQ, MOMENTUM, ROW, COLUMN, ROWS, COLUMNS };

typedef struct {
    Scalars s;
    float p, rest_p, q, rest_q; /* of the blend */
    float factor_scale;         /* 1 over the correction of the row and column statistics */
    float least_gradient, least_square; /* what the filter lets through */
    float direction;
} Plan;

#define EACH(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)
#define SUM(total, count) _Pragma("omp simd reduction(+ : total)") for (int64_t i = 0; i < (count); i++)

INLINE float sign(float x) { return (float)(x > 0) - (float)(x < 0); }

/* Advances a row's or a column's statistic, and gives its root; infinite if filtered out, which makes the step 0. */
INLINE float advance(float *statistic, float mean_square, const Plan *plan) {
    *statistic = plan->s.beta1 * *statistic + plan->s.rest1 * sqrtf(mean_square + plan->s.eps);
    return mean_square + plan->s.eps > plan->least_square ? sqrtf(*statistic) : INFINITY;
}

FOR_EACH_CPU static int update_tensor(float *const *at, int64_t size, int64_t rows, const Plan *given) {
    const Plan plan = *given;
    const Scalars s = plan.s;
    const int direction = (int)plan.direction;
    const int64_t width = size / rows;
    float *roots = NULL; /* of each column, then of each row */
    if (at[ROW]) {
        if (!(roots = calloc(width + rows, sizeof *roots))) return 1;
        const float unit = s.grad_factor * s.grad_factor;
        for (int64_t row = 0; row < rows; row++) {
            const float *g = at[GRAD] + row * width;
            float total = 0;
            SUM(total, width) total += g[i] * g[i], roots[i] += g[i] * g[i];
            roots[width + row] = advance(at[ROW] + row, unit * total / width, &plan) * plan.factor_scale;
        }
        for (int64_t i = 0; i < width; i++) roots[i] = advance(at[COLUMN] + i, unit * roots[i] / rows, &plan);
    }
    double whole = 0;
    for (int64_t start = 0; direction >= SOFT && start < size; start += SEGMENT) {
        const float *g = at[GRAD] + start, *n = at[MOMENTUM] + start;
        const int64_t count = size - start < SEGMENT ? size - start : SEGMENT;
        float total = 0;
        if (direction == SOFT) SUM(total, count) total += g[i] * s.grad_factor * (g[i] * s.grad_factor);
        else SUM(total, count) total += fabsf(plan.p * n[i] + plan.rest_p * s.grad_factor * g[i]);
        whole += total;
    }
    const float soft_unit = direction == SOFT ? 1 : (float)(whole / size) + s.eps;
    const float soft_scale = direction == SOFT ? (float)sqrt(whole) + s.eps : 1;

    for (int64_t start = 0; start < size; start += SEGMENT) {
        const int64_t count = size - start < SEGMENT ? size - start : SEGMENT;
        float g[SEGMENT], u[SEGMENT], *w = at[WEIGHT] + start;
        EACH(count) g[i] = at[GRAD][start + i] * s.grad_factor;
        if (at[MOMENTUM]) {
            float *n = at[MOMENTUM] + start;
            EACH(count) u[i] = plan.p * n[i] + plan.rest_p * g[i], n[i] = plan.q * n[i] + plan.rest_q * g[i];
        }
        if (direction == ADAM) {
            float spare[SEGMENT] = {0}, *m = at[EXP_AVG] ? at[EXP_AVG] + start : spare, *v = at[EXP_AVG_SQ] + start;
            EACH(count) {
                m[i] = s.beta1 * m[i] + s.rest1 * g[i];
                v[i] = s.beta2 * v[i] + s.rest2 * g[i] * g[i];
                u[i] = m[i] / (sqrtf(v[i]) + s.eps);
            }
        } else if (direction == FACTOR) {
            for (int64_t done = 0, row = start / width, column = start % width; done < count; row++, column = 0) {
                const int64_t run = width - column < count - done ? width - column : count - done;
                const float root = roots[width + row];
                EACH(run) u[done + i] = g[done + i] / (root * roots[column + i] + s.eps);
                done += run;
            }
        } else if (direction == SIGN) {
            EACH(count) u[i] = sign(u[i]);
        } else if (direction == CAUTIOUS) {
            EACH(count) u[i] = sign(u[i]) == sign(g[i]) ? sign(u[i]) : 0;
        } else {
            EACH(count) u[i] = u[i] / (soft_unit + fabsf(u[i])) * soft_scale;
        }
        EACH(count) w[i] = s.keep * w[i] - s.lr * u[i] * (float)(fabsf(g[i]) >= plan.least_gradient);
        if (at[AVERAGE]) {
            float *mean = at[AVERAGE] + start;
            EACH(count) mean[i] += s.mean_weight * (w[i] - mean[i]);
        }
    }
    free(roots);
    return 0;
}

PyObject *update_member(PyObject *module, PyObject *args) {
    const char *bytes, *plan;
    Py_ssize_t length, plan_length;
    int threads, failed = 0;
    if (!PyArg_ParseTuple(args, "y#iy#", &bytes, &length, &threads, &plan, &plan_length)) return NULL;
    if (plan_length != sizeof(Plan)) return PyErr_Format(PyExc_RuntimeError, OUT_OF_DATE);
    const int64_t *table = (const int64_t *)bytes, tensors = length / (COLUMNS * (int64_t)sizeof *table);
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed) if (tensors > 1)
    for (int64_t k = 0; k < tensors; k++) {
        float *at[COLUMNS];
        for (int column = WEIGHT; column < ROWS; column++) at[column] = (float *)(intptr_t)table[column * tensors + k];
        if (table[k]) failed |= update_tensor(at, table[k], table[ROWS * tensors + k], (const Plan *)plan);
    }
    Py_END_ALLOW_THREADS
    return failed ? PyErr_NoMemory() : Py_BuildValue("");
}
