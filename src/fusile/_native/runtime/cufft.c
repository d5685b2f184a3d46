/* A plan of cuFFT, launched as if it were a kernel. Python makes it, runs it first, and reports its failures. */
#include "libraries.h"

static struct {
    int (*set_stream)(int plan, void *stream);
    int (*set_workspace)(int plan, void *workspace);
    int (*execute)(int plan, void *source, void *target, int direction);
} cufft;

static const char *const calls[] = {"cufftSetStream", "cufftSetWorkArea", "cufftXtExec", NULL};

typedef struct {
    Library base;
    int handle;
    unsigned long long workspace_bytes;
    char is_free; /* the handle exists, and no thread is using it without the GIL */
} CufftPlan;

/* The buffers, and then the number of `Fourier.native`. */
typedef struct {
    void *target, *source;
    int64_t direction;
} Transform;

static bool queue_transform(Library *base, void *stream, Workspace workspace, const void *arguments) {
    CufftPlan *self = (CufftPlan *)base;
    const Transform *call = arguments;
    if (!self->is_free || self->workspace_bytes > workspace.nbytes || cufft.set_stream(self->handle, stream))
        return false;
    if (self->workspace_bytes && cufft.set_workspace(self->handle, (void *)workspace.address)) return false;
    return cufft.execute(self->handle, call->source, call->target, (int)call->direction) == 0;
}

static PyObject *plan_hold(CufftPlan *self, PyObject *args) {
    const char *library;
    if (!PyArg_ParseTuple(args, "siK", &library, &self->handle, &self->workspace_bytes)) return NULL;
    if (!cufft.execute && load_symbols(library, calls, (void **)&cufft) < 0) return NULL;
    self->base.queue = queue_transform;
    self->base.base.written = 1;
    self->base.base.entry = (uintptr_t)self | IS_LIBRARY;
    Py_RETURN_NONE;
}

PyTypeObject CufftPlanType = {
    TYPE_HEAD(CufftPlan),
    .tp_base = &CodeType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){{"hold", (PyCFunction)plan_hold, METH_VARARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"handle", T_INT, offsetof(CufftPlan, handle), READONLY, NULL},
        {"workspace_bytes", T_ULONGLONG, offsetof(CufftPlan, workspace_bytes), READONLY, NULL},
        {"is_free", T_BOOL, offsetof(CufftPlan, is_free), 0, NULL},
        {0},
    },
};
