/* Holding back Python's signal handlers, so that Ctrl-C cannot leave bookkeeping half done.
 *
 * CPython has no call for this. Blocking signals does not do it, since another thread would receive them, and
 * swapping the handlers takes system calls that cost more than a launch. But CPython runs handlers only on
 * the thread whose number it has stored as the main one, and leaves signals pending otherwise. So that number
 * is taken away for the length of a section. Sections nest, and on other threads they do nothing. */
#define Py_BUILD_CORE_MODULE
#include "native.h"

#include <internal/pycore_runtime.h>

#define NO_THREAD 0

static unsigned long hidden_thread;
static long depth;

/* What a handler raised at the end of a section, until the interpreter takes it. */
static struct {
    PyObject *type, *value, *traceback;
} caught;

/* The state is private, and may lie otherwise in this Python than in the one whose header was compiled. The
 * list of interpreters comes shortly before the main thread's number, and can be checked from any thread. */
int check_runtime_layout(void) {
    if (_PyRuntime.interpreters.main == PyInterpreterState_Main()) return 0;
    PyErr_SetString(PyExc_ImportError, "Fusile was built for Python " PY_VERSION ", which differs from this one. "
                                       "Build it here with pip install --force-reinstall --no-binary fusile fusile.");
    return -1;
}

static bool is_holding(void) {
    return _PyRuntime.main_thread == NO_THREAD && hidden_thread == PyThread_get_thread_ident();
}

static int raise_caught(void *Py_UNUSED(argument)) {
    if (!caught.type) return 0;
    PyErr_Restore(caught.type, caught.value, caught.traceback);
    caught.type = NULL;
    return -1;
}

/* A signal that came just before a section has asked the interpreter to stop for it. Under a profiler or a
 * debugger, Python 3.11 would stop at one instruction for ever. Taking the GIL makes it look again. */
static void withdraw_request(void) {
#if PY_VERSION_HEX < 0x030C0000
    if (_Py_atomic_load_relaxed(&PyInterpreterState_Get()->ceval.eval_breaker))
        PyEval_RestoreThread(PyEval_SaveThread());
#endif
}

void hold_signals(void) {
    if (_PyRuntime.main_thread == PyThread_get_thread_ident()) {
        hidden_thread = _PyRuntime.main_thread;
        _PyRuntime.main_thread = NO_THREAD;
        depth = 1;
        withdraw_request();
    } else if (is_holding()) {
        depth++;
    }
}

/* A handler's exception is left for the next bytecode that could have met the signal itself. Raised from
 * here, it would be lost in a finalizer, and would skip the `__exit__` that belongs to an `__enter__`. */
void release_signals(void) {
    if (!is_holding() || --depth) return;
    _PyRuntime.main_thread = hidden_thread;
    if (!caught.type) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (PyErr_CheckSignals() < 0) PyErr_Fetch(&caught.type, &caught.value, &caught.traceback);
        PyErr_Restore(type, value, traceback);
    }
    if (caught.type) Py_AddPendingCall(raise_caught, NULL);
}

PyObject *interruptibly(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 1) return PyErr_Format(PyExc_TypeError, "interruptibly takes a function");
    if (!is_holding()) return PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    long outer = depth; /* the function, or a handler, may enter sections of its own */
    _PyRuntime.main_thread = hidden_thread;
    bool raised = raise_caught(NULL) < 0 || PyErr_CheckSignals() < 0;
    PyObject *result = raised ? NULL : PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    hold_signals();
    depth = outer;
    return result;
}

/* ---- A function that runs as one section. In Python it could be interrupted before its first line. ---- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function;
} Uninterrupted;

static PyObject *uninterrupted_call(Uninterrupted *self, PyObject *const *args, size_t flags, PyObject *names) {
    hold_signals();
    PyObject *result = PyObject_Vectorcall(self->function, args, flags, names);
    release_signals();
    return result;
}

static PyObject *uninterrupted_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static void uninterrupted_dealloc(Uninterrupted *self) {
    Py_DECREF(self->function);
    PyObject_Free(self);
}

PyTypeObject UninterruptedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fusile._native.Uninterrupted",
    .tp_basicsize = sizeof(Uninterrupted),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_dealloc = (destructor)uninterrupted_dealloc,
    .tp_vectorcall_offset = offsetof(Uninterrupted, call),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = uninterrupted_bind,
    .tp_members = (PyMemberDef[]){
        {"__wrapped__", T_OBJECT_EX, offsetof(Uninterrupted, function), READONLY, NULL},
        {0},
    },
};

PyObject *uninterrupted(PyObject *Py_UNUSED(module), PyObject *function) {
    Uninterrupted *self = PyObject_New(Uninterrupted, &UninterruptedType);
    if (!self) return NULL;
    self->call = (vectorcallfunc)uninterrupted_call;
    self->function = Py_NewRef(function);
    return (PyObject *)self;
}
