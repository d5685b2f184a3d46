/* Lanes, and the warm launch.
 *
 * A launch that needs no decision goes straight to the driver. Any other is handed, untouched, to the
 * engine's `launch_slowly`, which can do everything that this path does. */
#include "core.h"

#define MAX_WARM_BUFFERS 64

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

/* ---- Lane ---- */

static int lane_init(Lane *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Core *core;
    Queue *queue;
    if (!PyArg_ParseTuple(args, "O!O!", &CoreType, &core, &QueueType, &queue)) return -1;
    if (core->lane_count == MAX_LANES) {
        PyErr_SetString(PyExc_OverflowError, "no room for another lane");
        return -1;
    }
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

PyTypeObject LaneType = {
    TYPE_HEAD(Lane),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)lane_init,
    .tp_methods = (PyMethodDef[]){
        {"claim", (PyCFunction)lane_claim, METH_VARARGS, NULL},
        {"note_following", (PyCFunction)lane_note_following, METH_VARARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"engine", T_OBJECT_EX, offsetof(Lane, core), READONLY, NULL},
        {"queue", T_OBJECT_EX, offsetof(Lane, queue), READONLY, NULL},
        {"issued", T_ULONGLONG, offsetof(Lane, issued), READONLY, NULL},
        {"finished", T_ULONGLONG, offsetof(Lane, finished), 0, NULL},
        {"limit", T_ULONGLONG, offsetof(Lane, limit), 0, NULL},
        {0},
    },
};

/* ---- Code: what the warm path knows of a program ---- */

typedef struct {
    PyObject_HEAD
    unsigned long long entry;   /* 0 while launches must go through Python */
    unsigned long long written; /* a bit for each buffer */
    Py_ssize_t brief_bytes;     /* a launch on less memory than this is brief */
    uint64_t ignored[MAX_WARM_BUFFERS]; /* for each written buffer, those whose marks it does not take */
} Code;

static PyObject *code_ignore(Code *self, PyObject *args) {
    unsigned int index;
    unsigned long long buffers;
    if (!PyArg_ParseTuple(args, "IK", &index, &buffers)) return NULL;
    if (index < MAX_WARM_BUFFERS) self->ignored[index] = buffers;
    Py_RETURN_NONE;
}

PyTypeObject CodeType = {
    TYPE_HEAD(Code),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){{"ignore", (PyCFunction)code_ignore, METH_VARARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"entry", T_ULONGLONG, offsetof(Code, entry), 0, NULL},
        {"written", T_ULONGLONG, offsetof(Code, written), 0, NULL},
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

/* Returns 1 if it launched, 0 if Python must, and -1 on an error. */
static int launch_warm(Core *core, PyObject *const *args) {
    Code *code = (Code *)args[0];
    PyObject *memories = args[3];
    if (!PyObject_TypeCheck(code, &CodeType) || !code->entry || !PyList_Check(memories)) return 0;
    uint64_t overwritten = PyLong_AsUnsignedLongLongMask(args[5]);
    Lane *lane = PyErr_Occurred() ? NULL : current_lane(core);
    if (!lane) return -1;

    /* No Python runs from here until the uses are noted, so no other thread can come between. */
    Py_ssize_t count = PyList_GET_SIZE(memories);
    if (diversions || core->diverted || lane->issued >= lane->limit || count > MAX_WARM_BUFFERS) return 0;
    Memory *operands[MAX_WARM_BUFFERS];
    void *buffers[MAX_WARM_BUFFERS];
    PyObject *mark = Py_None;
    uint64_t marked = 0;
    Py_ssize_t nbytes = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Memory *memory = operands[i] = memory_at(core, memories, i);
        if (!memory) return -1;
        if (memory->shared || hazards(core, lane, memory->block, code->written >> i & 1)) return 0;
        if (memory->mark != Py_None && memory->mark != mark) {
            /* Clearing a mark or joining two is Python's business. Passing one on is not. */
            if (mark != Py_None || overwritten >> i & 1) return 0;
            mark = memory->mark;
        }
        marked |= (uint64_t)(memory->mark != Py_None) << i;
        buffers[i] = memory->block->address;
        nbytes += memory->nbytes;
    }

    KernelCall launch = {.function = (void *)(uintptr_t)code->entry, .brief = nbytes < code->brief_bytes,
                     .buffers = buffers, .buffer_count = (size_t)count};
    if (describe_launch(&launch, args[1], args[2], args[4]) < 0) return -1;
    if (lane->queue->launch(lane->queue, &launch) < 0) return -1;

    lane->issued++;
    for (Py_ssize_t i = 0; i < count; i++) {
        bool writes = code->written >> i & 1;
        note_use(lane, operands[i]->block, writes);
        if (writes) Py_SETREF(operands[i]->mark, Py_NewRef(marked & ~code->ignored[i] ? mark : Py_None));
    }
    return 1;
}

PyObject *core_launch(Core *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 6) return PyErr_Format(PyExc_TypeError, "launch takes 6 arguments, not %zd", count);
    int launched = launch_warm(self, args);
    if (launched) return launched < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *call[] = {(PyObject *)self, args[0], args[1], args[2], args[3], args[4], args[5]};
    return PyObject_VectorcallMethod(names.launch_slowly, call, 7, NULL);
}

PyTypeObject CoreType = {
    TYPE_HEAD(Core),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){
        {"launch", (PyCFunction)(void (*)(void))core_launch, METH_FASTCALL, NULL},
        {"allocate", (PyCFunction)core_allocate, METH_O, NULL},
        {"reuse", (PyCFunction)core_reuse, METH_VARARGS, NULL},
        {"wrap", (PyCFunction)core_wrap, METH_VARARGS, NULL},
        {"evict", (PyCFunction)core_evict, METH_O, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"diverted", T_BOOL, offsetof(Core, diverted), 0, NULL},
        {"used", T_PYSSIZET, offsetof(Core, used), READONLY, NULL},
        {"cached", T_PYSSIZET, offsetof(Core, cached), READONLY, NULL},
        {"threshold", T_PYSSIZET, offsetof(Core, threshold), 0, NULL},
        {"peak", T_PYSSIZET, offsetof(Core, peak), 0, NULL},
        {0},
    },
};
