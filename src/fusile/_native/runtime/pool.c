/* Memory, and the cache of freed blocks that stands in front of every driver's allocator.
 *
 * Dropping a Memory only moves its block to a list, so it is safe on any thread and inside any lock. */
#include "core.h"

#define SMALLEST_BLOCK 512
#define SEARCH_LENGTH 128
#define SORTED_LENGTH 64

/* Eight classes to each power of two, so at most an eighth of a block is wasted. */
static int size_class(size_t nbytes, size_t *size) {
    size_t last = Py_MAX(nbytes, SMALLEST_BLOCK) - 1;
    int shift = 60 - __builtin_clzll(last);
    size_t eighths = (last >> shift) + 1;
    *size = eighths << shift;
    return 8 * (shift - 6) + (int)eighths - 7;
}

static int read_size(PyObject *number, size_t *nbytes) {
    Py_ssize_t value = PyNumber_AsSsize_t(number, NULL); /* clipped, so a huge size fails as too large */
    if (value < 0 && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "a size of %zd bytes", value);
    *nbytes = (size_t)value;
    return value < 0 ? -1 : 0;
}

FUNCTION(size_class) {
    size_t nbytes, size;
    if (!TAKES(ANYTHING) || read_size(args[0], &nbytes) < 0) return NULL;
    size_class(nbytes, &size);
    return PyLong_FromSize_t(size);
}

static void shelve(Core *core, Block *block) {
    size_t size;
    int class = size_class(block->size, &size);
    if (size != block->size) class = 0;
    /* The lowest address is reused first. A loop then gets the same blocks each time round, and its launches recur. */
    block->newer = NULL;
    block->older = core->newest[class];
    for (int left = class ? SORTED_LENGTH : 0; left && block->older && block->older->address < block->address; left--) {
        block->newer = block->older;
        block->older = block->older->older;
    }
    *(block->older ? &block->older->newer : &core->oldest[class]) = block;
    *(block->newer ? &block->newer->older : &core->newest[class]) = block;
    core->cached += (Py_ssize_t)block->size;
}

static void unshelve(Core *core, int class, Block *block) {
    *(block->older ? &block->older->newer : &core->oldest[class]) = block->newer;
    *(block->newer ? &block->newer->older : &core->newest[class]) = block->older;
    core->cached -= (Py_ssize_t)block->size;
}

static void count_use(const Memory *memory, Py_ssize_t sign) {
    if (memory->block->owner) return;
    memory->core->used += sign * memory->nbytes;
    memory->core->rounding += sign * ((Py_ssize_t)memory->block->size - memory->nbytes);
}

static PyObject *new_memory(Core *core, Block *block, size_t nbytes) {
    Memory *memory = PyObject_New(Memory, &MemoryType);
    if (!memory) {
        shelve(core, block);
        return NULL;
    }
    memory->core = (Core *)Py_NewRef(core);
    memory->block = block;
    memory->nbytes = (Py_ssize_t)nbytes;
    memory->mark = Py_NewRef(Py_None);
    memory->shared = false;
    block->writer = NULL; /* the old contents are of no interest */
    count_use(memory, 1);
    core->peak = Py_MAX(core->peak, core->used);
    return (PyObject *)memory;
}

static void memory_dealloc(Memory *self) {
    count_use(self, -1);
    shelve(self->core, self->block);
    Py_XDECREF(self->mark);
    Py_DECREF(self->core);
    PyObject_Free(self);
}

/* A cached block that `lane` can write without waiting for another lane, or None. */
static PyObject *reuse(Core *core, const Lane *lane, size_t nbytes) {
    size_t size;
    int class = size_class(nbytes, &size);
    Block *block = core->newest[class];
    for (int seen = 1; block && hazards(core, lane, block, true); seen++) {
        /* The newest blocks are warm in the caches; the oldest is the likeliest to be idle. */
        block = seen == SEARCH_LENGTH ? core->oldest[class] : block->older;
    }
    if (!block) Py_RETURN_NONE;
    unshelve(core, class, block);
    return new_memory(core, block, nbytes);
}

PyObject *allocate_on(Lane *lane, size_t nbytes, PyObject *asked) {
    PyObject *memory = diversions ? Py_NewRef(Py_None) : reuse(lane->core, lane, nbytes);
    if (memory != Py_None) return memory;
    Py_DECREF(memory);
    return PyObject_CallMethod((PyObject *)lane->core, "allocate_slowly", "NO",
                               asked ? Py_NewRef(asked) : PyLong_FromSize_t(nbytes), lane);
}

PyObject *allocate_idle(Core *core, size_t nbytes) {
    OWNED PyObject *memory = reuse(core, NULL, nbytes);
    if (memory != Py_None) return Py_XNewRef(memory);
    return PyObject_CallMethod((PyObject *)core, "allocate_slowly", "nO", (Py_ssize_t)nbytes, Py_None);
}

PyObject *core_allocate(Core *self, PyObject *number) {
    size_t nbytes;
    Lane *lane = read_size(number, &nbytes) < 0 ? NULL : current_lane(self);
    return lane ? allocate_on(lane, nbytes, number) : NULL;
}

PyObject *core_reuse(Core *self, PyObject *args) {
    PyObject *number, *lane;
    size_t nbytes;
    if (!PyArg_ParseTuple(args, "OO", &number, &lane) || read_size(number, &nbytes) < 0) return NULL;
    return reuse(self, PyObject_TypeCheck(lane, &LaneType) ? (Lane *)lane : NULL, nbytes);
}

/* A cached block of this size, whatever still uses it, or None. */
PyObject *core_reuse_busy(Core *self, PyObject *number) {
    size_t nbytes, size;
    if (read_size(number, &nbytes) < 0) return NULL;
    int class = size_class(nbytes, &size);
    Block *block = self->oldest[class];
    if (!block) Py_RETURN_NONE;
    unshelve(self, class, block);
    return new_memory(self, block, nbytes);
}

PyObject *core_largest_cached(Core *self, void *Py_UNUSED(closure)) {
    size_t largest = 0;
    for (Block *block = self->oldest[0]; block; block = block->newer) largest = Py_MAX(largest, block->size);
    for (int class = 1; class < SIZE_CLASSES; class++) {
        if (self->oldest[class]) largest = Py_MAX(largest, self->oldest[class]->size);
    }
    return PyLong_FromSize_t(largest);
}

PyObject *core_wrap(Core *self, PyObject *args) {
    PyObject *handle, *owner = NULL;
    unsigned long long address;
    Py_ssize_t nbytes, size;
    if (!PyArg_ParseTuple(args, "OKnn|O", &handle, &address, &nbytes, &size, &owner)) return NULL;
    Block *block = PyMem_Calloc(1, sizeof(Block));
    if (!block) return PyErr_NoMemory();
    block->handle = Py_NewRef(handle);
    block->owner = Py_XNewRef(owner);
    block->address = (void *)(uintptr_t)address;
    block->size = (size_t)size;
    return new_memory(self, block, (size_t)nbytes);
}

static void inherit_uses(Block *heir, const Block *block) {
    for (uint64_t rest = block->users; rest; rest &= rest - 1) {
        int index = __builtin_ctzll(rest);
        heir->used[index] = Py_MAX(block->used[index], heir->users >> index & 1 ? heir->used[index] : 0);
    }
    heir->users |= block->users;
}

/* Gives up idle blocks, the largest first, until at most `keep_bytes` are cached, and every idle block
 * that cannot be reused. Returns the handles that the driver should free.
 * With a memory as their heir, it gives up the pool's own busy blocks too, and their uses become the heir's. */
PyObject *core_evict(Core *self, PyObject *args) {
    PyObject *number;
    Memory *heir = NULL;
    size_t keep_bytes;
    if (!PyArg_ParseTuple(args, "O|O!", &number, &MemoryType, &heir) || read_size(number, &keep_bytes) < 0) return NULL;

    Block *evicted = NULL;
    for (int step = 0; step < SIZE_CLASSES && (step == 0 || (size_t)self->cached > keep_bytes); step++) {
        int class = step ? SIZE_CLASSES - step : 0;
        for (Block *block = self->oldest[class], *next; block; block = next) {
            next = block->newer;
            if (class && (size_t)self->cached <= keep_bytes) break;
            if (heir && !block->owner) inherit_uses(heir->block, block);
            else if (hazards(self, NULL, block, true)) continue;
            unshelve(self, class, block);
            block->older = evicted;
            evicted = block;
        }
    }

    /* Only now, with the lists consistent, may an owner's finalizer run. */
    PyObject *handles = PyList_New(0);
    for (Block *block = evicted, *next; block; block = next) {
        next = block->older;
        if (handles && !block->owner && PyList_Append(handles, block->handle) < 0) Py_CLEAR(handles);
        Py_DECREF(block->handle);
        Py_XDECREF(block->owner);
        PyMem_Free(block);
    }
    return handles;
}

static const Memory *if_shared(PyObject *object) {
    return Py_IS_TYPE(object, &MemoryType) && ((Memory *)object)->shared ? (Memory *)object : NULL;
}

FUNCTION(any_overlap) {
    if (!TAKES(&PyList_Type, &PyList_Type)) return NULL;
    EACH(i, args[0]) {
        const Memory *a = if_shared(PyList_GET_ITEM(args[0], i));
        for (Py_ssize_t k = 0; a && k < PyList_GET_SIZE(args[1]); k++) {
            const Memory *b = if_shared(PyList_GET_ITEM(args[1], k));
            if (!b || b == a || b->core != a->core) continue;
            uintptr_t first = (uintptr_t)a->block->address, second = (uintptr_t)b->block->address;
            if (first < second + (size_t)b->nbytes && second < first + (size_t)a->nbytes) Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

static PyObject *memory_handle(Memory *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->block->handle);
}

static PyObject *memory_address(Memory *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->block->address);
}

static PyObject *memory_pending_write(Memory *self, void *Py_UNUSED(closure)) {
    Block *block = self->block;
    if (!block->writer || block->written <= block->writer->finished) Py_RETURN_NONE;
    return Py_BuildValue("OK", block->writer, (unsigned long long)block->written);
}

PyTypeObject MemoryType = {
    TYPE_HEAD(Memory),
    .tp_dealloc = (destructor)memory_dealloc,
    .tp_members = (PyMemberDef[]){
        {"engine", T_OBJECT_EX, offsetof(Memory, core), READONLY, NULL},
        {"nbytes", T_PYSSIZET, offsetof(Memory, nbytes), READONLY, NULL},
        {"mark", T_OBJECT_EX, offsetof(Memory, mark), 0, NULL},
        {"shared", T_BOOL, offsetof(Memory, shared), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"handle", (getter)memory_handle, NULL, NULL, NULL},
        {"address", (getter)memory_address, NULL, NULL, NULL},
        {"pending_write", (getter)memory_pending_write, NULL, NULL, NULL},
        {0},
    },
};
