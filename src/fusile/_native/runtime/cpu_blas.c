/* A batch of matrix products as a CPU kernel: each group hands one tile to Fusile's own copy of OpenBLAS.
 *
 * OpenBLAS's own threads spin for milliseconds after each call, which starves the kernels that follow.
 * So it is held to one thread, and the pool supplies the parallelism. */
#include "native.h"

enum { ROW_MAJOR = 101, PLAIN = 111 };

#define GEMM(Scalar)                                                                                        \
    (int order, int a_form, int b_form, int64_t m, int64_t n, int64_t k, Scalar alpha, const void *a,       \
     int64_t a_leading, const void *b, int64_t b_leading, Scalar beta, void *out, int64_t out_leading)

static struct {
    void (*float32) GEMM(float);
    void (*float64) GEMM(double);
    void (*complex64) GEMM(const float *);
    void (*complex128) GEMM(const double *);
    void (*set_threads)(int);
} blas;

static const char *const calls[] = {"scipy_cblas_sgemm64_", "scipy_cblas_dgemm64_", "scipy_cblas_cgemm64_",
                                    "scipy_cblas_zgemm64_", "scipy_openblas_set_num_threads64_", NULL};

typedef struct {
    char *out_data, *a_data, *b_data;
    int64_t kind; /* NumPy's letter for the dtype */
    int64_t item_size, m, n, k, tile_rows, tile_columns;
    Matrix a, b, out;
    int64_t in_blocks; /* each tile goes to the start of `out` */
} Product;

/* The wheels' OpenBLAS has buffers for its own 64 threads and for 64 callers, and can crash past that. */
#define MOST_USERS 64

static void count_users(int change) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t has_room = PTHREAD_COND_INITIALIZER;
    static int users;
    pthread_mutex_lock(&mutex);
    while (users + change > MOST_USERS) pthread_cond_wait(&has_room, &mutex);
    if (change < 0) pthread_cond_signal(&has_room);
    users += change;
    pthread_mutex_unlock(&mutex);
}

static int64_t position(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
    int64_t within = matrix->transposed ? column * matrix->leading + row : row * matrix->leading + column;
    return matrix->offset + batch * matrix->batch_stride + within;
}

static void multiply_tile(const Product *p, int64_t batch, int64_t row, int64_t column) {
    int64_t m = Py_MIN(p->tile_rows, p->m - row), n = Py_MIN(p->tile_columns, p->n - column);
    char *a = p->a_data + p->item_size * position(&p->a, batch, row, 0);
    char *b = p->b_data + p->item_size * position(&p->b, batch, 0, column);
    char *out = p->out_data + (p->in_blocks ? 0 : p->item_size * position(&p->out, batch, row, column));
    int64_t out_leading = p->in_blocks ? p->tile_columns : p->out.leading;
    static const float floats[] = {1, 0, 0};
    static const double doubles[] = {1, 0, 0};

#define CALL(function, one, zero)                                                                           \
    blas.function(ROW_MAJOR, PLAIN + (int)p->a.transposed, PLAIN + (int)p->b.transposed, m, n, p->k, one, a, \
                  p->a.leading, b, p->b.leading, zero, out, out_leading)
    switch (p->kind) {
    case 'f': CALL(float32, 1, 0); break;
    case 'd': CALL(float64, 1, 0); break;
    case 'F': CALL(complex64, floats, floats + 1); break;
    case 'D': CALL(complex128, doubles, doubles + 1); break;
    }
}

/* The grid is tiles across, tiles down, and batches. */
static void multiply_tiles(const Product *p, const uint32_t shape[6], uint64_t first, uint64_t last) {
    count_users(+1);
    for (uint64_t group = first; group < last; group++) {
        int64_t across = group % shape[0], down = group / shape[0] % shape[1];
        multiply_tile(p, group / shape[0] / shape[1], down * p->tile_rows, across * p->tile_columns);
    }
    count_users(-1);
}

FUNCTION(product_entry) {
    const char *library = TAKES(&PyUnicode_Type) ? PyUnicode_AsUTF8(args[0]) : NULL;
    if (!library || load_symbols(library, calls, (void **)&blas) < 0) return NULL;
    blas.set_threads(1);
    return PyLong_FromVoidPtr((void *)multiply_tiles);
}
