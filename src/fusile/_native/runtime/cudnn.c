/* A plan of cuDNN, launched as if it were a kernel. Python makes it and runs it first. */
#include "libraries.h"

#define MOST_TENSORS 16

/* Of `cudnn_graph.h`: a kind of descriptor, its attributes, and their types. */
enum { VARIANT_PACK = 16, NUMBERS = 1000, ADDRESSES = 1001, WORKSPACE = 1003, INTEGER = 3, POINTER = 6 };

static struct {
    int (*create)(int kind, void **descriptor);
    int (*set)(void *descriptor, int attribute, int type, int64_t count, const void *values);
    int (*finalize)(void *descriptor);
    int (*destroy)(void *descriptor);
    int (*set_stream)(void *handle, void *stream);
    int (*execute)(void *handle, void *plan, void *pack);
} cudnn;

static const char *const calls[] = {"cudnnBackendCreateDescriptor",  "cudnnBackendSetAttribute", "cudnnBackendFinalize",
                                    "cudnnBackendDestroyDescriptor", "cudnnSetStream", "cudnnBackendExecute", NULL};

/* Threads that are using a handle without the GIL. */
static int users;

typedef struct {
    Library base;
    unsigned long long handle, descriptor, workspace_bytes;
    int buffers, tensors;            /* the tensors after the buffers are constants on the host */
    int64_t numbers[MOST_TENSORS];   /* what the plan calls them */
    int64_t addresses[MOST_TENSORS]; /* of the constants */
} CudnnPlan;

/* The numbers among the arguments say where each tensor starts in its buffer. */
static bool queue_plan(Library *base, void *stream, Workspace workspace, const void *arguments) {
    CudnnPlan *self = (CudnnPlan *)base;
    void *handle = (void *)self->handle, *pack;
    if (users || self->workspace_bytes > workspace.nbytes || cudnn.create(VARIANT_PACK, &pack)) return false;
    const int64_t *given = arguments;
    for (int i = 0; i < self->buffers; i++) self->addresses[i] = given[i] + given[self->buffers + i];
    bool failed = cudnn.set(pack, NUMBERS, INTEGER, self->tensors, self->numbers) ||
                  cudnn.set(pack, ADDRESSES, POINTER, self->tensors, self->addresses) ||
                  cudnn.set(pack, WORKSPACE, POINTER, 1, &workspace.address) || cudnn.finalize(pack) ||
                  cudnn.set_stream(handle, stream) || cudnn.execute(handle, (void *)self->descriptor, pack);
    cudnn.destroy(pack);
    return !failed;
}

static PyObject *plan_hold(CudnnPlan *self, PyObject *args) {
    const char *library;
    PyObject *numbers, *constants;
    if (!PyArg_ParseTuple(args, "sKKKO!O!", &library, &self->handle, &self->descriptor, &self->workspace_bytes,
                          &PyList_Type, &numbers, &PyList_Type, &constants))
        return NULL;
    if (!cudnn.execute && load_symbols(library, calls, (void **)&cudnn) < 0) return NULL;
    self->tensors = (int)PyList_GET_SIZE(numbers);
    self->buffers = self->tensors - (int)PyList_GET_SIZE(constants);
    if (self->tensors > MOST_TENSORS || self->buffers < 0) return PyErr_Format(PyExc_ValueError, "too many tensors");
    EACH(i, numbers) self->numbers[i] = PyLong_AsLongLong(AT(numbers, i));
    EACH(i, constants) self->addresses[self->buffers + i] = PyLong_AsLongLong(AT(constants, i));
    if (PyErr_Occurred()) return NULL;
    self->base.queue = queue_plan;
    self->base.base.entry = (uintptr_t)self | IS_LIBRARY;
    Py_RETURN_NONE;
}

static PyObject *plan_enter(PyObject *self, PyObject *unused) { return users++, Py_NewRef(Py_None); }

static PyObject *plan_exit(PyObject *self, PyObject *unused) { return users--, Py_NewRef(Py_None); }

PyTypeObject CudnnPlanType = {
    TYPE_HEAD(CudnnPlan),
    .tp_base = &CodeType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        {"hold", (PyCFunction)plan_hold, METH_VARARGS, NULL},
        {"__enter__", plan_enter, METH_NOARGS, NULL},
        {"__exit__", plan_exit, METH_VARARGS, NULL},
        {0},
    },
};
