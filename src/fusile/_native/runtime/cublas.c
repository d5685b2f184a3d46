/* Matrix products through cuBLAS, as if they were a kernel. One handle serves every stream of a device. */
#include "libraries.h"

#define DEFAULT_ALGORITHM -1
#define COMPUTE_64F 70

#define SIZES int b_form, int a_form, int64_t n, int64_t m, int64_t k
#define MATRIX(name) void *name, int name##_type, int64_t name##_leading
#define BATCH(name) MATRIX(name), long long name##_stride

static struct {
    int (*set_stream)(void *handle, void *stream);
    int (*set_workspace)(void *handle, void *workspace, size_t nbytes);
    int (*one)(void *handle, SIZES, const void *alpha, MATRIX(b), MATRIX(a), const void *beta, MATRIX(out), int compute,
               int algorithm);
    int (*many)(void *handle, SIZES, const void *alpha, BATCH(b), BATCH(a), const void *beta, BATCH(out), int64_t count,
                int compute, int algorithm);
} cublas;

static const char *const calls[] = {"cublasSetStream_v2", "cublasSetWorkspace_v2", "cublasGemmEx_64",
                                    "cublasGemmStridedBatchedEx_64", NULL};

/* The buffers, and then the numbers of `blas.native_call`. */
typedef struct {
    char *out_data, *a_data, *b_data;
    int64_t type, compute, item_size, batch, m, n, k;
    Matrix a, b, out;
} Product;

int multiply_on(Cublas *self, void *stream, Workspace workspace, const void *arguments) {
    if (self->stream != stream) {
        self->stream = NULL;
        int status = cublas.set_stream(self->handle, stream); /* which forgets the workspace */
        if (!status) status = cublas.set_workspace(self->handle, (void *)workspace.address, workspace.nbytes);
        if (status) return status;
        self->stream = stream;
    }
    /* Alpha and beta, as complex numbers: the real part of each serves for a real product. */
    static const float floats[] = {1, 0, 0, 0};
    static const double doubles[] = {1, 0, 0, 0};
    const Product *p = arguments;
    const void *one = p->compute == COMPUTE_64F ? (void *)doubles : floats;
    const void *zero = p->compute == COMPUTE_64F ? (void *)(doubles + 2) : floats + 2;

    /* cuBLAS is column-major, so it is asked for the transpose: out' = b' a'. */
#define HEAD self->handle, (int)p->b.transposed, (int)p->a.transposed, p->n, p->m, p->k, one
#define ONE(x) p->x##_data + p->item_size * p->x.offset, (int)p->type, p->x.leading
#define MANY(x) ONE(x), p->x.batch_stride
    if (p->batch == 1) return cublas.one(HEAD, ONE(b), ONE(a), zero, ONE(out), (int)p->compute, DEFAULT_ALGORITHM);
    return cublas.many(HEAD, MANY(b), MANY(a), zero, MANY(out), p->batch, (int)p->compute, DEFAULT_ALGORITHM);
}

static bool queue_product(Library *base, void *stream, Workspace workspace, const void *arguments) {
    Cublas *self = (Cublas *)base;
    return !self->is_busy && workspace.address && multiply_on(self, stream, workspace, arguments) == 0;
}

static int cublas_init(Cublas *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *library;
    unsigned long long handle;
    if (!PyArg_ParseTuple(args, "sK", &library, &handle)) return -1;
    self->handle = (void *)(uintptr_t)handle;
    self->base.queue = queue_product;
    self->base.base.entry = (uintptr_t)self | IS_LIBRARY;
    Py_INCREF(self); /* plans hold its address */
    return load_symbols(library, calls, (void **)&cublas);
}

PyTypeObject CublasType = {
    TYPE_HEAD(Cublas),
    .tp_base = &CodeType,
    .tp_init = (initproc)cublas_init,
};
