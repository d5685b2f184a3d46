/* A re-entrant lock whose holder can put off a wait until it lets go. Signal handlers wait for that too.
 *
 * The GIL guards the fields. */
#include "native.h"

struct Lock {
    PyObject_HEAD
    PyThread_type_lock mutex;
    unsigned long holder;
    Py_ssize_t depth;
    PyObject *postponed; /* a list, or NULL */
    bool may_restart;    /* its holder is in the first call that `call_restartably` makes */
};

static PyObject *Restart;

bool is_held(const Lock *self) { return self->depth; }

static bool is_mine(const Lock *self) { return self->depth && self->holder == PyThread_get_thread_ident(); }

PyObject *lock_enter(Lock *self, PyObject *Py_UNUSED(args)) {
    if (!is_mine(self)) {
        PyLockStatus status = PyThread_acquire_lock_timed(self->mutex, 0, 0);
        while (status != PY_LOCK_ACQUIRED) {
            Py_BEGIN_ALLOW_THREADS
            status = PyThread_acquire_lock_timed(self->mutex, -1, 1);
            Py_END_ALLOW_THREADS
            if (status == PY_LOCK_INTR && PyErr_CheckSignals() < 0) return NULL;
        }
        self->holder = PyThread_get_thread_ident();
        hold_signals();
    }
    self->depth++;
    Py_RETURN_NONE;
}

static PyObject *lock_exit(Lock *self, PyObject *const *args, Py_ssize_t count) {
    if (!is_mine(self)) return PyErr_Format(PyExc_RuntimeError, "this thread does not hold the lock");
    if (--self->depth) Py_RETURN_NONE;
    OWNED PyObject *postponed = self->postponed;
    self->postponed = NULL;
    PyThread_release_lock(self->mutex);
    release_signals();

    /* Ctrl-C has asked for no more waiting. */
    bool interrupted = count && PyErr_GivenExceptionMatches(args[0], PyExc_KeyboardInterrupt);
    if (!postponed || interrupted) Py_RETURN_NONE;
    EACH(i, postponed) if (status_of(PyObject_CallNoArgs(AT(postponed, i))) < 0) return NULL;
    Py_RETURN_NONE;
}

int lock_leave(Lock *self, int status) {
    if (status >= 0) return status_of(lock_exit(self, NULL, 0));
    OWNED PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    /* If Ctrl-C ends a wait that was put off, it takes precedence. */
    if (status_of(lock_exit(self, &type, 1)) == 0)
        PyErr_Restore(Py_NewRef(type), Py_XNewRef(error), Py_XNewRef(traceback));
    return -1;
}

static PyObject *lock_outside(Lock *self, PyObject *function) {
    if (!is_mine(self)) return PyObject_CallNoArgs(function);
    OWNED PyObject *spare = PyList_New(0); /* first, since a collection may let a finalizer come here too */
    if (!spare) return NULL;
    if (!self->postponed) self->postponed = Py_NewRef(spare);
    return PyList_Append(self->postponed, function) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *call_restartably(Lock *self, PyObject *(*work)(PyObject *, PyObject *), PyObject *a, PyObject *b) {
    for (bool is_first = !is_mine(self);; is_first = false) {
        if (status_of(lock_enter(self, NULL)) < 0) return NULL;
        self->may_restart |= is_first;
        OWNED PyObject *result = work(a, b);
        self->may_restart &= !is_first;
        bool restarts = !result && is_first && PyErr_Occurred() == Restart;
        if (restarts) PyErr_Clear();
        if (lock_leave(self, result || restarts ? 0 : -1) < 0) return NULL;
        if (result) return Py_NewRef(result);
    }
}

static PyObject *lock_restartably(Lock *self, PyObject *const *args, Py_ssize_t count) {
    return TAKES(ANYTHING, ANYTHING) ? call_restartably(self, PyObject_CallOneArg, args[0], args[1]) : NULL;
}

static PyObject *lock_wait_first(Lock *self, PyObject *function) {
    if (!is_mine(self) || !self->may_restart) return PyObject_CallNoArgs(function);
    if (!Restart && !(Restart = PyErr_NewException("fusile.Restart", PyExc_BaseException, NULL))) return NULL;
    if (status_of(lock_outside(self, function)) == 0) PyErr_SetNone(Restart);
    return NULL;
}

static PyObject *lock_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    Lock *self = (Lock *)type->tp_alloc(type, 0);
    if (self && !(self->mutex = PyThread_allocate_lock())) return Py_DECREF(self), PyErr_NoMemory();
    return (PyObject *)self;
}

/* The old mutex is abandoned: threads that the child does not have may be halfway into it. */
static PyObject *lock_reset(Lock *self, PyObject *Py_UNUSED(args)) {
    PyThread_type_lock mutex = PyThread_allocate_lock();
    if (!mutex) return PyErr_NoMemory();
    self->mutex = mutex;
    self->depth = self->may_restart = 0;
    Py_CLEAR(self->postponed);
    Py_RETURN_NONE;
}

static void lock_dealloc(Lock *self) {
    if (self->mutex) PyThread_free_lock(self->mutex);
    Py_XDECREF(self->postponed);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject LockType = {
    TYPE_HEAD(Lock),
    .tp_new = lock_new,
    .tp_dealloc = (destructor)lock_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", (PyCFunction)lock_enter, METH_NOARGS, NULL},
        {"__exit__", (PyCFunction)(void (*)(void))lock_exit, METH_FASTCALL, NULL},
        {"outside", (PyCFunction)lock_outside, METH_O, NULL},
        {"restartably", (PyCFunction)(void (*)(void))lock_restartably, METH_FASTCALL, NULL},
        {"wait_first", (PyCFunction)lock_wait_first, METH_O, NULL},
        {"reset", (PyCFunction)lock_reset, METH_NOARGS, NULL},
        {0},
    },
};
