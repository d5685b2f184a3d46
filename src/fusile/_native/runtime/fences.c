/* Fences, and the warm wait: placing one, polling it, and retiring what it covers.
 *
 * `_runtime/lanes.py` extends the type. It sends the fences that meet a backlog or carry fault records, and settles
 * those records. Anything here that calls a queue may let other threads run. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    PyObject *lane;
    PyObject *event;        /* NULL until the driver has it */
    PyObject *sent;         /* a signal for that, if it went into the backlog */
    PyObject *fault_buffer; /* of the launches since the last fence */
    PyObject *kept;         /* a list of what must live until it has passed */
    unsigned long long ticket;
} Fence;

static bool is_set(PyObject *field) { return field && field != Py_None; }

/* Takes the driver's error that is set for the end of the device. */
static int lose_device(Core *core) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    OWNED PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    return status_of(PyObject_CallMethod((PyObject *)core, "lose", "O", error));
}

static int is_lost(Core *core) {
    if (!core->diverted) return 0;
    OWNED PyObject *failure = PyObject_GetAttr((PyObject *)core, names.failure);
    return failure ? failure != Py_None : -1;
}

/* ---- Placing, with the engine's lock held ---- */

static int send_fence(Lane *lane, Fence *fence) {
    if (lane->core->diverted || is_set(fence->fault_buffer))
        return status_of(PyObject_CallMethodNoArgs((PyObject *)fence, names.send));
    fence->event = PyObject_CallMethodNoArgs((PyObject *)lane->queue, names.record);
    return fence->event ? 0 : lose_device(lane->core);
}

static int place_fence(Lane *lane) {
    lane->limit = 0; /* the warm path must stay out while the event is made */
    /* A program that never waits must still have its finished work retired. */
    bool is_behind = PyList_GET_SIZE(lane->fences) > 1;
    if (is_behind && status_of(PyObject_CallMethodNoArgs((PyObject *)lane, names.catch_up)) < 0) return -1;

    PyTypeObject *type = Py_TYPE(lane->last_fence);
    OWNED PyObject *empty = PyList_New(0), *made = empty ? type->tp_alloc(type, 0) : NULL;
    if (!made) return -1;
    Fence *fence = (Fence *)made;
    fence->lane = Py_NewRef(lane);
    fence->ticket = lane->issued;
    fence->fault_buffer = Py_XNewRef(lane->fault_buffer);
    if (send_fence(lane, fence) < 0 || PyList_Append(lane->fences, made) < 0) return -1;
    Py_CLEAR(lane->fault_buffer);
    fence->kept = lane->kept;
    lane->kept = Py_NewRef(empty);
    Py_SETREF(lane->last_fence, Py_NewRef(made));
    reopen(lane);
    return 0;
}

static PyObject *covering(Lane *lane, uint64_t ticket) {
    if (ticket < lane->issued) {
        EACH(i, lane->fences) if (((Fence *)AT(lane->fences, i))->ticket >= ticket) return AT(lane->fences, i);
    }
    return ((Fence *)lane->last_fence)->ticket < lane->issued && place_fence(lane) < 0 ? NULL : lane->last_fence;
}

static PyObject *fence_for(Lane *lane, uint64_t ticket) {
    OWNED PyObject *lock = lock_engine(lane->core);
    if (!lock) return NULL;
    OWNED PyObject *fence = Py_XNewRef(covering(lane, ticket));
    return lock_leave((Lock *)lock, fence ? 0 : -1) < 0 ? NULL : Py_NewRef(fence);
}

void reopen(Lane *lane) { lane->limit = ((Fence *)lane->last_fence)->ticket + FENCE_INTERVAL - 1; }

PyObject *lane_fence(Lane *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES_OPTIONAL(1, &PyLong_Type)) return NULL;
    return fence_for(self, count ? PyLong_AsUnsignedLongLongMask(args[0]) : UINT64_MAX);
}

/* ---- Retiring ---- */

static bool has_fault_records(const Fence *fence) {
    for (Py_ssize_t i = 0; fence->kept && i < PyList_GET_SIZE(fence->kept); i++) {
        if ((PyObject *)Py_TYPE(AT(fence->kept, i)) == settings.GraphFaults) return true;
    }
    return is_set(fence->fault_buffer);
}

static int retire(Lane *lane, uint64_t ticket) {
    OWNED PyObject *lock = lock_engine(lane->core);
    if (!lock) return -1;
    int status = 0;
    while (!status && PyList_GET_SIZE(lane->fences) && ((Fence *)AT(lane->fences, 0))->ticket <= ticket) {
        OWNED PyObject *first = Py_NewRef(AT(lane->fences, 0));
        Fence *fence = (Fence *)first;
        if (has_fault_records(fence)) {
            status = status_of(PyObject_CallMethodNoArgs(first, names.settle));
            /* A finalizer may have retired it meanwhile. */
            if (status || !PyList_GET_SIZE(lane->fences) || AT(lane->fences, 0) != first) continue;
        }
        lane->finished = fence->ticket;
        status = PyList_SetSlice(lane->fences, 0, 1, NULL);
        Py_CLEAR(fence->kept);
    }
    return lock_leave((Lock *)lock, status);
}

static int truth_of(PyObject *result) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

static int has_ended(Fence *fence, PyObject *seconds) {
    Lane *lane = (Lane *)fence->lane;
    int status = is_lost(lane->core);
    if (status) return status;
    if (!is_set(fence->event) && is_set(fence->sent)) {
        if ((status = truth_of(PyObject_CallMethodOneArg(fence->sent, names.poll, seconds))) <= 0) return status;
    }
    if (!is_set(fence->event)) return 1; /* it covers nothing, or the device was lost in sending it */

    PyObject *call[] = {(PyObject *)lane->queue, fence->event, seconds};
    status = truth_of(PyObject_VectorcallMethod(names.poll, call, 3, NULL));
    if (status < 0) return lose_device(lane->core) < 0 ? -1 : 1;
    return status && lane->finished < fence->ticket && retire(lane, fence->ticket) < 0 ? -1 : status;
}

static PyObject *fence_poll(Fence *self, PyObject *seconds) {
    hold_signals();
    int status = has_ended(self, seconds);
    release_signals();
    return status < 0 ? NULL : PyBool_FromLong(status);
}

/* ---- The plain wait ---- */

FUNCTION(sole_fence) {
    OWNED PyObject *memories = TAKES(ANYTHING) ? PySequence_Fast(args[0], "expected a sequence") : NULL;
    OWNED PyObject *stream = memories ? current_stream() : NULL;
    OWNED PyObject *checks = stream ? PyObject_GetAttr(stream, names._checks) : NULL;
    OWNED PyObject *lanes = checks ? PyObject_GetAttr(stream, names._lanes) : NULL;
    if (!lanes) return NULL;
    PyObject *only;
    if (PyDict_Size(checks) || PyDict_Size(lanes) != 1 || !PyDict_Next(lanes, &(Py_ssize_t){0}, NULL, &only))
        Py_RETURN_NONE;
    Lane *lane = (Lane *)only;
    if (lane->core->diverted) Py_RETURN_NONE;
    EACH(i, memories) {
        Memory *memory = (Memory *)AT(memories, i);
        if (!Py_IS_TYPE(memory, &MemoryType)) Py_RETURN_NONE; /* a recording's placeholder */
        if (memory->core != lane->core || is_live(memory->mark)) Py_RETURN_NONE;
        if (hazards(lane->core, lane, memory->block, false)) Py_RETURN_NONE;
    }
    return fence_for(lane, UINT64_MAX);
}

static PyObject *fence_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *lane;
    Fence *self = PyArg_ParseTuple(args, "O!", &LaneType, &lane) ? (Fence *)type->tp_alloc(type, 0) : NULL;
    if (self) self->lane = Py_NewRef(lane);
    return (PyObject *)self;
}

static void fence_dealloc(Fence *self) {
    Py_XDECREF(self->lane);
    Py_XDECREF(self->event);
    Py_XDECREF(self->sent);
    Py_XDECREF(self->fault_buffer);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject FenceType = {
    TYPE_HEAD(Fence),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = fence_new,
    .tp_dealloc = (destructor)fence_dealloc,
    .tp_methods = (PyMethodDef[]){{"poll", (PyCFunction)fence_poll, METH_O, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        READABLE(Fence, lane),
        READABLE(Fence, kept),
        {"event", T_OBJECT, offsetof(Fence, event), 0, NULL},
        {"sent", T_OBJECT, offsetof(Fence, sent), 0, NULL},
        {"fault_buffer", T_OBJECT, offsetof(Fence, fault_buffer), 0, NULL},
        {"ticket", T_ULONGLONG, offsetof(Fence, ticket), READONLY, NULL},
        {0},
    },
};
