/* Lanes, and the warm launch.
 *
 * A launch that needs no decision goes straight to the driver. Any other is handed, untouched, to the
 * engine's `launch_slowly`, which can do everything that this path does. */
#include "core.h"
#include "runs.h"

/* ---- Ordering ---- */

static bool must_wait(const Lane *lane, const Lane *other, uint64_t ticket) {
    return other != lane && ticket > other->finished && (!lane || ticket > lane->followed[other->index]);
}

uint64_t hazards(const Core *core, const Lane *lane, Block *block, bool writes) {
    if (!writes) {
        const Lane *writer = block->writer;
        return writer && must_wait(lane, writer, block->written) ? UINT64_C(1) << writer->index : 0;
    }
    uint64_t found = 0;
    for (uint64_t rest = block->users; rest; rest &= rest - 1) {
        int index = __builtin_ctzll(rest);
        if (must_wait(lane, core->lanes[index], block->used[index])) found |= UINT64_C(1) << index;
    }
    return found;
}

static void note_use(Lane *lane, Block *block, bool writes) {
    if (writes) {
        /* The write follows every earlier use, so it stands for them all. */
        block->users = 0;
        block->writer = lane;
        block->written = lane->issued;
    }
    block->users |= UINT64_C(1) << lane->index;
    block->used[lane->index] = lane->issued;
}

static Memory *memory_at(const Core *core, PyObject *list, Py_ssize_t index) {
    Memory *memory = (Memory *)PyList_GET_ITEM(list, index);
    if (Py_IS_TYPE(memory, &MemoryType) && memory->core == core) return memory;
    PyErr_Format(PyExc_TypeError, "%R is not memory of %R", memory, core);
    return NULL;
}

PyObject *lock_engine(Core *core) {
    OWNED PyObject *lock = PyObject_GetAttr((PyObject *)core, names.lock);
    return lock && has_type(lock, &LockType) && status_of(lock_enter((Lock *)lock, NULL)) == 0 ? Py_NewRef(lock) : NULL;
}

/* ---- Lane ---- */

static int lane_init(Lane *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Core *core;
    Queue *queue;
    PyObject *fence_type;
    if (!PyArg_ParseTuple(args, "O!O!O", &CoreType, &core, &QueueType, &queue, &fence_type)) return -1;
    if (core->lane_count == MAX_LANES) {
        PyErr_SetString(PyExc_OverflowError, "no room for another lane");
        return -1;
    }
    if (!(self->fences = PyList_New(0)) || !(self->kept = PyList_New(0))) return -1;
    self->last_fence = PyObject_CallOneArg(fence_type, (PyObject *)self);
    if (!self->last_fence || !has_type(self->last_fence, &FenceType)) return -1;
    self->core = (Core *)Py_NewRef(core);
    self->queue = (Queue *)Py_NewRef(queue);
    self->index = core->lane_count++;
    core->lanes[self->index] = (Lane *)Py_NewRef(self);
    return 0;
}

/* If no other lane stands in the way, issues a ticket for these accesses and returns None.
 * Otherwise changes nothing, and returns a lane and a ticket to follow first. */
static PyObject *lane_claim(Lane *self, PyObject *args) {
    PyObject *lists[2]; /* read, written */
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &lists[0], &PyList_Type, &lists[1])) return NULL;
    if (flush_queue(self->queue) < 0) return NULL;
    for (int writes = 0; writes < 2; writes++) {
        EACH(i, lists[writes]) {
            Memory *memory = memory_at(self->core, lists[writes], i);
            if (!memory) return NULL;
            Block *block = memory->block;
            uint64_t lanes = hazards(self->core, self, block, writes);
            if (!lanes) continue;
            int index = __builtin_ctzll(lanes);
            unsigned long long ticket = writes ? block->used[index] : block->written;
            return Py_BuildValue("OK", self->core->lanes[index], ticket);
        }
    }
    self->issued++;
    for (int writes = 0; writes < 2; writes++) {
        EACH(i, lists[writes]) note_use(self, ((Memory *)AT(lists[writes], i))->block, writes);
    }
    Py_RETURN_NONE;
}

static PyObject *lane_note_following(Lane *self, PyObject *args) {
    Lane *other;
    unsigned long long ticket;
    if (!PyArg_ParseTuple(args, "O!K", &LaneType, &other, &ticket)) return NULL;
    self->followed[other->index] = ticket;
    Py_RETURN_NONE;
}

static PyObject *lane_reopen(Lane *self, PyObject *Py_UNUSED(args)) {
    reopen(self);
    Py_RETURN_NONE;
}

PyTypeObject LaneType = {
    TYPE_HEAD(Lane),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)lane_init,
    .tp_methods = (PyMethodDef[]){
        {"claim", (PyCFunction)lane_claim, METH_VARARGS, NULL},
        {"note_following", (PyCFunction)lane_note_following, METH_VARARGS, NULL},
        {"fence", (PyCFunction)(void (*)(void))lane_fence, METH_FASTCALL, NULL},
        {"reopen", (PyCFunction)lane_reopen, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"engine", T_OBJECT_EX, offsetof(Lane, core), READONLY, NULL},
        {"queue", T_OBJECT_EX, offsetof(Lane, queue), READONLY, NULL},
        {"issued", T_ULONGLONG, offsetof(Lane, issued), READONLY, NULL},
        {"finished", T_ULONGLONG, offsetof(Lane, finished), READONLY, NULL},
        {"fences", T_OBJECT_EX, offsetof(Lane, fences), READONLY, NULL},
        {"kept", T_OBJECT_EX, offsetof(Lane, kept), READONLY, NULL},
        {"fault_buffer", T_OBJECT, offsetof(Lane, fault_buffer), 0, NULL},
        {"limit", T_ULONGLONG, offsetof(Lane, limit), 0, NULL},
        {0},
    },
};

/* ---- Code ---- */

static PyObject *code_ignore(Code *self, PyObject *args) {
    unsigned int index;
    unsigned long long buffers;
    if (!PyArg_ParseTuple(args, "IK", &index, &buffers)) return NULL;
    if (index < MAX_WARM_BUFFERS) self->ignored[index] = buffers;
    Py_RETURN_NONE;
}

static void code_dealloc(Code *self) {
    Py_XDECREF(self->lease);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CodeType = {
    TYPE_HEAD(Code),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)code_dealloc,
    .tp_methods = (PyMethodDef[]){{"ignore", (PyCFunction)code_ignore, METH_VARARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"entry", T_ULONGLONG, offsetof(Code, entry), 0, NULL},
        {"lease", T_OBJECT, offsetof(Code, lease), 0, NULL},
        {"written", T_ULONGLONG, offsetof(Code, written), 0, NULL},
        {"can_fault", T_BOOL, offsetof(Code, can_fault), 0, NULL},
        {"brief_bytes", T_PYSSIZET, offsetof(Code, brief_bytes), 0, NULL},
        {0},
    },
};

/* ---- Core ---- */

long diversions;

FUNCTION(divert) {
    long change = TAKES(&PyLong_Type) ? PyLong_AsLong(args[0]) : -1;
    if (change == -1 && PyErr_Occurred()) return NULL;
    diversions += change;
    Py_RETURN_NONE;
}

/* Where a launch reports a fault, and the check that will hear of it. */
typedef struct {
    PyObject *check;
    unsigned long long address;
    unsigned record;
} Report;

/* Gives each written buffer the joined marks of the `marked` ones that it is computed from. The launch's own
 * check counts as that of one more buffer. */
static int pass_marks(Code *code, Memory *const *operands, size_t count, uint64_t marked, PyObject *check) {
    PyObject *marks[MAX_WARM_BUFFERS], *joined = Py_None;
    uint64_t joined_from = 0;
    marks[count] = check;
    marked |= (uint64_t)(check != NULL) << count;
    for (size_t i = 0; i < count; i++) {
        marks[i] = Py_NewRef(operands[i]->mark);
        if (!is_live(marks[i])) Py_SETREF(operands[i]->mark, Py_NewRef(Py_None));
    }
    for (size_t i = 0; joined && i < count; i++) {
        if (!(code->written >> i & 1)) continue;
        uint64_t sources = marked & ~code->ignored[i];
        if (sources == joined_from) {
            Py_INCREF(joined);
        } else {
            PyObject *chosen[MAX_WARM_BUFFERS];
            Py_ssize_t found = 0;
            for (uint64_t rest = joined_from = sources; rest; rest &= rest - 1)
                chosen[found++] = marks[__builtin_ctzll(rest)];
            joined = joined_mark(chosen, found);
        }
        if (joined) Py_SETREF(operands[i]->mark, joined);
    }
    for (size_t i = 0; i < count; i++) Py_DECREF(marks[i]); /* last, since dropping a fault reports it */
    return joined ? 0 : -1;
}

/* A fence would break a run of launches, so it waits for the end of that, but not for one run after another. */
static bool is_open(Lane *lane) {
    if (lane->issued < lane->limit) return true;
    Queue *queue = lane->queue;
    bool may_put_off = lane->limit && lane->issued < lane->limit + LONGEST_RUN;
    return may_put_off && queue->is_within_run && queue->is_within_run(queue);
}

int make_way(Lane *lane, const Code *code) {
    if (!code->entry || diversions || lane->core->diverted) return 0;
    if (is_open(lane)) return 1;
    if (status_of(PyObject_CallMethodNoArgs((PyObject *)lane, names.pace)) < 0) return -1;
    return !diversions && !lane->core->diverted && is_open(lane);
}

/* No Python runs from the first test until the uses are noted, so no other thread can come between. */
static int launch_now(Lane *lane, Code *code, KernelCall *call, PyObject *const *memories, uint64_t overwritten,
                      const Report *report) {
    size_t count = call->buffer_count;
    if (diversions || lane->core->diverted || (report && !is_open(lane))) return 0;
    Memory *const *operands = (Memory *const *)memories;
    void *buffers[MAX_WARM_BUFFERS];
    uint64_t marked = 0;
    for (size_t i = 0; i < count; i++) {
        Memory *memory = operands[i];
        if (!Py_IS_TYPE(memory, &MemoryType) || memory->core != lane->core || memory->shared) return 0;
        if (hazards(lane->core, lane, memory->block, code->written >> i & 1)) return 0;
        marked |= (uint64_t)(memory->mark != Py_None) << i;
        buffers[i] = memory->block->address;
    }
    KernelCall whole = *call;
    whole.function = (void *)(uintptr_t)code->entry;
    whole.brief &= code->brief_bytes > 0;
    whole.may_wait = true;
    whole.buffers = buffers;
    char scalars[report ? call->scalar_bytes + sizeof report->record : 1];
    if (report) {
        buffers[whole.buffer_count++] = (void *)(uintptr_t)report->address;
        whole.scalars = memcpy(scalars, call->scalars, call->scalar_bytes);
        memcpy(scalars + call->scalar_bytes, &report->record, sizeof report->record);
        whole.scalar_bytes = sizeof scalars;
    }
    int status = lane->queue->launch(lane->queue, &whole);
    if (status) return status < 0 ? -1 : 0;

    lane->issued++;
    for (size_t i = 0; i < count; i++) note_use(lane, operands[i]->block, code->written >> i & 1);
    if (!marked && !report) return 1;
    return pass_marks(code, operands, count, marked & ~overwritten, report ? report->check : NULL) < 0 ? -1 : 1;
}

/* The engine's lock is held, so that no fence comes between taking a record and the launch that may fill it. */
static int launch_checked(Lane *lane, Code *code, KernelCall *call, PyObject *const *memories, uint64_t overwritten) {
    Report report;
    OWNED PyObject *taken = PyObject_CallMethodOneArg((PyObject *)lane, names.take_record, (PyObject *)code);
    if (!taken || !PyArg_ParseTuple(taken, "O!KI", &MarkType, &report.check, &report.address, &report.record))
        return -1;
    int status = launch_now(lane, code, call, memories, overwritten, &report);
    return status ? status : status_of(PyObject_CallMethodNoArgs((PyObject *)lane, names.return_record));
}

int launch_warm(Lane *lane, Code *code, KernelCall *call, PyObject *const *memories, uint64_t overwritten) {
    int status = call->buffer_count >= MAX_WARM_BUFFERS ? 0 : make_way(lane, code);
    if (status <= 0) return status;
    if (!code->can_fault) return launch_now(lane, code, call, memories, overwritten, NULL);
    OWNED PyObject *lock = lock_engine(lane->core);
    if (!lock) return -1;
    bool has_room = is_open(lane) && !lane->core->diverted;
    status = has_room ? launch_checked(lane, code, call, memories, overwritten) : 0;
    return lock_leave((Lock *)lock, status) < 0 ? -1 : status;
}

static PyObject *copy_now(Lane *lane, Memory *memory, PyObject *offset, PyObject *loan) {
    /* Every queue takes two intervals. Beyond that Python must see whether it is full, or is fed too fast. */
    bool writes = !offset, has_room = lane->issued < Py_MIN(lane->limit, lane->finished + 2 * FENCE_INTERVAL);
    if (!has_room || diversions || lane->core->diverted || !Py_IS_TYPE(memory, &MemoryType)) Py_RETURN_NONE;
    if (memory->shared || is_live(memory->mark) || hazards(lane->core, lane, memory->block, writes)) Py_RETURN_NONE;
    if (PyList_Append(lane->kept, loan) < 0) return NULL;

    lane->limit = 0; /* the queue may let other threads run */
    lane->issued++;
    note_use(lane, memory->block, writes);
    PyObject *call[] = {(PyObject *)lane->queue, memory->block->handle, writes ? loan : offset, loan};
    int status = status_of(PyObject_VectorcallMethod(writes ? names.upload : names.download, call, 4 - writes, NULL));
    reopen(lane);
    return status < 0 ? NULL : lane_fence(lane, NULL, 0);
}

PyObject *copy_warm(Lane *lane, PyObject *memory, PyObject *offset, PyObject *loan) {
    OWNED PyObject *lock = lock_engine(lane->core);
    if (!lock) return NULL;
    OWNED PyObject *fence = copy_now(lane, (Memory *)memory, offset, loan);
    return lock_leave((Lock *)lock, fence ? 0 : -1) < 0 ? NULL : Py_NewRef(fence);
}

static PyObject *core_launch(Core *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(&CodeType, ANYTHING, ANYTHING, &PyList_Type, ANYTHING, &PyLong_Type)) return NULL;
    Code *code = (Code *)args[0];
    PyObject **memories = PySequence_Fast_ITEMS(args[3]);
    KernelCall call = {.buffer_count = (size_t)PyList_GET_SIZE(args[3])};
    Py_ssize_t nbytes = 0;
    EACH(i, args[3]) nbytes += Py_IS_TYPE(memories[i], &MemoryType) ? ((Memory *)memories[i])->nbytes : 0;
    call.brief = nbytes < code->brief_bytes;
    Lane *lane = describe_launch(&call, args[1], args[2], args[4]) < 0 ? NULL : current_lane(self);
    int launched = lane ? launch_warm(lane, code, &call, memories, PyLong_AsUnsignedLongLongMask(args[5])) : -1;
    if (launched) return launched < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *forwarded[] = {(PyObject *)self, args[0], args[1], args[2], args[3], args[4], args[5]};
    return PyObject_VectorcallMethod(names.launch_slowly, forwarded, 7, NULL);
}

static PyObject *core_has_chores(Core *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(has_chores(self)); }

static void core_dealloc(Core *self) {
    Py_XDECREF(self->log);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CoreType = {
    TYPE_HEAD(Core),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)core_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"launch", (PyCFunction)(void (*)(void))core_launch, METH_FASTCALL, NULL},
        {"allocate", (PyCFunction)core_allocate, METH_O, NULL},
        {"reuse", (PyCFunction)core_reuse, METH_VARARGS, NULL},
        {"reuse_busy", (PyCFunction)core_reuse_busy, METH_O, NULL},
        {"wrap", (PyCFunction)core_wrap, METH_VARARGS, NULL},
        {"evict", (PyCFunction)core_evict, METH_VARARGS, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"has_chores", (getter)core_has_chores},
        {"largest_cached", (getter)core_largest_cached},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"log", T_OBJECT_EX, offsetof(Core, log), 0, NULL},
        {"diverted", T_BOOL, offsetof(Core, diverted), 0, NULL},
        {"used", T_PYSSIZET, offsetof(Core, used), READONLY, NULL},
        {"rounding", T_PYSSIZET, offsetof(Core, rounding), READONLY, NULL},
        {"cached", T_PYSSIZET, offsetof(Core, cached), READONLY, NULL},
        {"threshold", T_PYSSIZET, offsetof(Core, threshold), 0, NULL},
        {"peak", T_PYSSIZET, offsetof(Core, peak), 0, NULL},
        {0},
    },
};
