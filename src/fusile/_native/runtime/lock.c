/* A re-entrant lock whose holder can put off a wait until it lets go. Signal handlers wait for that too.
 *
 * Where a wait cannot be put off, an exception cuts the holder short if it can start again afterwards, or give up.
 * The GIL guards the fields. */
#include "native.h"

/* After that the holder keeps the lock while it waits. Others may take what it waited for each time, and starting
 * again repeats the steps whose results no node keeps, which may be the very work that it waits for. */
#define MOST_RESTARTS 3

/* An attempt that finds the lock taken looks this often whether the holder has stalled. */
#define LOOK_MICROSECONDS 200

/* What `wait_first` does for the holder. */
typedef enum { STALL, RESTART, GIVE_UP } Way;

struct Lock {
    PyObject_HEAD
    PyThread_type_lock mutex;
    unsigned long holder;
    Py_ssize_t depth;
    PyObject *postponed; /* a list, or NULL */
    Way way;
    bool is_stalled; /* its holder waits for a device */
};

static PyObject *Restart;

bool is_held(const Lock *self) { return self->depth; }

static bool is_mine(const Lock *self) { return self->depth && self->holder == PyThread_get_thread_ident(); }

/* Returns 1 once it has the lock, and 0 if it `gives_up` because the holder has stalled. */
static int acquire(Lock *self, bool gives_up) {
    if (!is_mine(self)) {
        PyLockStatus status = PyThread_acquire_lock_timed(self->mutex, 0, 0);
        while (status != PY_LOCK_ACQUIRED) {
            if (gives_up && self->is_stalled) return 0;
            Py_BEGIN_ALLOW_THREADS
            status = PyThread_acquire_lock_timed(self->mutex, gives_up ? LOOK_MICROSECONDS : -1, 1);
            Py_END_ALLOW_THREADS
            if (status == PY_LOCK_INTR && PyErr_CheckSignals() < 0) return -1;
        }
        self->holder = PyThread_get_thread_ident();
        hold_signals();
    }
    self->depth++;
    return 1;
}

PyObject *lock_enter(Lock *self, PyObject *Py_UNUSED(args)) {
    return acquire(self, false) < 0 ? NULL : Py_NewRef(Py_None);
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

/* Calls it with the lock held. Only the outermost call is cut short, and then gives NULL with no error set. */
static PyObject *call_held(Lock *self, Way way, Work *work, void *context, bool *is_cut) {
    if (acquire(self, way == GIVE_UP) <= 0) return NULL;
    bool is_outermost = self->depth == 1;
    if (is_outermost) self->way = way;
    OWNED PyObject *result = work(context);
    if (is_outermost) self->way = STALL;
    PyObject *error = result ? NULL : PyErr_Occurred();
    if ((*is_cut = error && error == Restart && is_outermost)) PyErr_Clear();
    return lock_leave(self, error && !*is_cut ? -1 : 0) < 0 ? NULL : Py_XNewRef(result);
}

PyObject *call_restartably(Lock *self, Work *work, void *context) {
    for (int left = MOST_RESTARTS;; left--) {
        bool is_cut = false;
        PyObject *result = call_held(self, left ? RESTART : STALL, work, context, &is_cut);
        if (!is_cut || PyErr_Occurred()) return result;
    }
}

void forbid_restart(Lock *self) {
    if (self->way == RESTART) self->way = STALL;
}

static PyObject *call_with_argument(void *context) {
    PyObject **pair = context;
    return PyObject_CallOneArg(pair[0], pair[1]);
}

static PyObject *lock_restartably(Lock *self, PyObject *const *args, Py_ssize_t count) {
    return TAKES(ANYTHING, ANYTHING) ? call_restartably(self, call_with_argument, (void *)args) : NULL;
}

static PyObject *lock_attempt(Lock *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(ANYTHING, ANYTHING)) return NULL;
    PyObject *result = call_held(self, GIVE_UP, call_with_argument, (void *)args, &(bool){false});
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyObject *cut_short(void) {
    if (Restart || (Restart = PyErr_NewException("fusile.Restart", PyExc_BaseException, NULL))) PyErr_SetNone(Restart);
    return NULL;
}

static PyObject *lock_end_attempt(Lock *self, PyObject *Py_UNUSED(args)) {
    return is_mine(self) && self->way == GIVE_UP ? cut_short() : Py_NewRef(Py_None);
}

static PyObject *lock_wait_first(Lock *self, PyObject *function) {
    if (!is_mine(self)) return PyObject_CallNoArgs(function);
    if (self->way == GIVE_UP) return cut_short();
    if (self->way == RESTART) return status_of(lock_outside(self, function)) < 0 ? NULL : cut_short();
    self->is_stalled = true;
    PyObject *result = PyObject_CallNoArgs(function);
    self->is_stalled = false;
    return result;
}

static PyObject *lock_has_way(Lock *self, void *way) {
    return PyBool_FromLong(is_mine(self) && self->way == (Way)(uintptr_t)way);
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
    self->depth = self->is_stalled = 0;
    self->way = STALL;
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
    .tp_getset = (PyGetSetDef[]){
        {"can_start_again", (getter)lock_has_way, NULL, NULL, (void *)RESTART},
        {"can_give_up", (getter)lock_has_way, NULL, NULL, (void *)GIVE_UP},
        {0},
    },
    .tp_methods = (PyMethodDef[]){
        {"__enter__", (PyCFunction)lock_enter, METH_NOARGS, NULL},
        {"__exit__", (PyCFunction)(void (*)(void))lock_exit, METH_FASTCALL, NULL},
        {"outside", (PyCFunction)lock_outside, METH_O, NULL},
        {"restartably", (PyCFunction)(void (*)(void))lock_restartably, METH_FASTCALL, NULL},
        {"attempt", (PyCFunction)(void (*)(void))lock_attempt, METH_FASTCALL, NULL},
        {"end_attempt", (PyCFunction)lock_end_attempt, METH_NOARGS, NULL},
        {"wait_first", (PyCFunction)lock_wait_first, METH_O, NULL},
        {"reset", (PyCFunction)lock_reset, METH_NOARGS, NULL},
        {0},
    },
};
