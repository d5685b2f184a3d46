/* The base type of queues, and the helpers that the back ends share. */
#include "core.h"

#include <dlfcn.h>
#include <signal.h>
#include <time.h>

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

struct timespec time_after(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long long nanoseconds = now.tv_nsec + (long long)(1e9 * seconds);
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

int start_thread(void *(*main)(void *), void *argument, size_t stack_bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_bytes);

    /* Ctrl-C must land on a thread that Python can interrupt. Crashes stay with their thread. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, main, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

int poll_status(int (*query)(void *), void *subject, int pending, double seconds, double spin) {
    int status = query(subject);
    if (status != pending || seconds <= 0) return status;

    Py_BEGIN_ALLOW_THREADS
    double start = monotonic_seconds(), waited = 0;
    while (waited < seconds && (status = query(subject)) == pending) {
        waited = monotonic_seconds() - start;
        if (waited > spin) {
            /* Naps grow with the wait, so that oversleeping costs a fixed share of it. */
            struct timespec nap = {0, (long)(1e9 * Py_MIN(waited / 64, 1e-3))};
            nanosleep(&nap, NULL);
        }
    }
    Py_END_ALLOW_THREADS
    return status;
}

int load_symbols(const char *library, const char *const *names, void **functions) {
    void *handle = dlopen(library, RTLD_LAZY);
    for (; handle && *names; names++) {
        if (!(*functions++ = dlsym(handle, *names))) handle = NULL;
    }
    if (handle) return 0;
    PyErr_SetString(PyExc_OSError, dlerror());
    return -1;
}

int raise_status(Queue *queue, const char *call, int status) {
    OWNED PyObject *error = PyObject_CallMethod((PyObject *)queue, "error", "si", call, status);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    return -1;
}

static int read_extents(PyObject *tuple, uint32_t *extents) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != 3) {
        PyErr_Format(PyExc_TypeError, "launch: expected a tuple of three extents, got %R", tuple);
        return -1;
    }
    for (int axis = 0; axis < 3; axis++) {
        long long extent = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, axis));
        if (extent == -1 && PyErr_Occurred()) return -1;
        if (extent < 1 || extent > UINT32_MAX) {
            PyErr_Format(PyExc_ValueError, "launch: extents run from 1 to 2**32 - 1, got %R", tuple);
            return -1;
        }
        extents[axis] = (uint32_t)extent;
    }
    return 0;
}

int describe_launch(KernelCall *launch, PyObject *grid, PyObject *group, PyObject *scalars) {
    char *bytes;
    Py_ssize_t size;
    if (read_extents(grid, launch->shape) < 0 || read_extents(group, launch->shape + 3) < 0 ||
        PyBytes_AsStringAndSize(scalars, &bytes, &size) < 0)
        return -1;
    if ((size_t)size + launch->buffer_count * sizeof(void *) > MAX_ARGUMENT_BYTES) {
        PyErr_Format(PyExc_ValueError, "launch: over %d bytes of arguments", MAX_ARGUMENT_BYTES);
        return -1;
    }
    launch->scalars = bytes;
    launch->scalar_bytes = (size_t)size;
    return 0;
}

void pack_arguments(const KernelCall *launch, char *block) {
    size_t pointer_bytes = launch->buffer_count * sizeof(void *);
    memcpy(block, launch->buffers, pointer_bytes);
    memcpy(block + pointer_bytes, launch->scalars, launch->scalar_bytes);
}

static PyObject *queue_launch(Queue *self, PyObject *args) {
    unsigned long long function;
    int brief;
    PyObject *grid, *group, *addresses, *scalars;
    if (!PyArg_ParseTuple(args, "KOOO!Op", &function, &grid, &group, &PyList_Type, &addresses, &scalars,
                          &brief))
        return NULL;
    size_t count = (size_t)PyList_GET_SIZE(addresses);
    KernelCall launch = {.function = (void *)(uintptr_t)function, .brief = brief, .buffer_count = count};
    if (describe_launch(&launch, grid, group, scalars) < 0) return NULL;

    void *buffers[count + 1];
    for (size_t i = 0; i < count; i++) buffers[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(addresses, i));
    launch.buffers = buffers;
    if (PyErr_Occurred() || self->launch(self, &launch) < 0) return NULL;
    Py_RETURN_NONE;
}

PyTypeObject QueueType = {
    TYPE_HEAD(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){{"launch", (PyCFunction)queue_launch, METH_VARARGS, NULL}, {0}},
};
