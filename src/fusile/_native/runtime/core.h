/* The bookkeeping behind an engine. The GIL guards all of it.
 *
 * A lane is an in-order queue whose operations are numbered by tickets. A block of device memory
 * remembers the tickets that used it, also while it lies in the pool, so its next owner is ordered
 * after its last one by the same rule that orders a write after earlier reads. */
#pragma once

#include "native.h"

#define MAX_LANES 64 /* a set of lanes is one word */
#define MAX_WARM_BUFFERS 64 /* so is a set of buffers */
#define MAX_ARGUMENT_BYTES 32764
#define SIZE_CLASSES 448
#define FENCE_INTERVAL 64
#define INLINE_BYTES (512 << 10) /* an event loop copies this much in the time that handing it to a thread takes */
#define SMALLEST_STAGED (4 << 10) /* pinned memory comes in powers of two, from this size */

typedef struct Core Core;

typedef struct {
    PyObject_HEAD
    Core *core;
    Queue *queue;
    int index;
    unsigned long long issued;   /* the last ticket handed out */
    unsigned long long finished; /* the last ticket known to have run */
    unsigned long long limit;    /* a fence is due at this ticket; 0 keeps the warm path off the lane */
    uint64_t followed[MAX_LANES]; /* for each other lane, the last ticket that this one waits for */
    PyObject *fences;       /* a list of those not known to have passed */
    PyObject *last_fence;
    PyObject *kept;         /* a list of what must live until the operations since the last fence have run */
    PyObject *fault_buffer; /* of those operations, if any can fault */
} Lane;

typedef struct Block {
    struct Block *older, *newer; /* neighbours in the pool */
    PyObject *handle;
    PyObject *owner; /* of foreign memory, else NULL */
    void *address;
    size_t size;
    Lane *writer;
    uint64_t written;
    uint64_t users; /* the lanes whose entry in `used` counts */
    uint64_t used[MAX_LANES];
} Block;

typedef struct {
    PyObject_HEAD
    Core *core;
    Block *block;
    Py_ssize_t nbytes;
    PyObject *mark; /* None, or what may have gone wrong in computing the contents */
    char shared;    /* another library can use it too */
} Memory;

typedef struct {
    PyObject_HEAD
    PyObject *fault, *dependents;
    Py_ssize_t open; /* how many calls of `settle` are still to come */
} Mark;

/* Whether a mark, which may be None, has a fault or may yet get one. */
static inline bool is_live(PyObject *mark) {
    return mark != Py_None && (((Mark *)mark)->open || ((Mark *)mark)->fault != Py_None);
}

typedef struct {
    PyObject_HEAD
    PyObject *spares;
    Py_buffer piece;
    Py_ssize_t nbytes;
} PinnedLoan;

/* The first bytes of the last of a list of pinned arrays, or None if the list is empty. */
PyObject *take_loan(PyObject *spares, Py_ssize_t nbytes);

/* What the warm path knows of a program. */
typedef struct {
    PyObject_HEAD
    unsigned long long entry;   /* 0 while launches must go through Python */
    unsigned long long written; /* a bit for each buffer */
    Py_ssize_t brief_bytes;     /* a launch on less memory than this is brief; 0 if it may loop for any time */
    char can_fault;             /* it then takes one more buffer and one more scalar, which say where to report */
    /* What keeps it loaded. The collector does not see this, so it outlasts any finalizer that could launch it. */
    PyObject *lease;
    uint64_t ignored[MAX_WARM_BUFFERS]; /* for each written buffer, those whose marks it does not take */
} Code;

struct Core {
    PyObject_HEAD
    PyObject *log; /* NULL, unless it only stands in for a device while a recipe is learned */
    Lane *lanes[MAX_LANES];
    int lane_count;
    char diverted; /* launches must go through Python */
    Py_ssize_t used, cached, peak;
    Py_ssize_t rounding;  /* what the blocks in use have beyond `used` */
    Py_ssize_t threshold; /* a wait leaves at most this much cached */
    Block *newest[SIZE_CLASSES], *oldest[SIZE_CLASSES]; /* class 0 is never reused */
};

/* How many observers want to see every launch and allocation of every engine. */
extern long diversions;

PyObject *current_stream(void);

/* The current stream's lane, borrowed: a core keeps its lanes for ever. */
Lane *current_lane(Core *core);

/* Takes the engine's lock, and returns it for `lock_leave`. */
PyObject *lock_engine(Core *core);

/* Whether a wait has more to do than wait: release memory, or perhaps raise that the device is lost. */
static inline bool has_chores(const Core *core) {
    return core->diverted || core->cached > core->threshold || core->oldest[0];
}

/* Lets the warm path run up to where the next fence is due. */
void reopen(Lane *lane);

/* Sends what the current stream holds back. */
int flush_stream(Core *core);

/* The lanes with a use of `block` that a new access must wait for. With no lane: any unfinished use. */
uint64_t hazards(const Core *core, const Lane *lane, Block *block, bool writes);

/* Returns 1 if a launch needs no decision of Python's, 0 if it does, and -1 on an error. It may place a fence. */
int make_way(Lane *lane, const Code *code);

/* Completes the call from the code and the memories. Returns 1 if it launched, 0 if Python must, and -1 on an error. */
int launch_warm(Lane *lane, Code *code, KernelCall *call, PyObject *const *memories, uint64_t overwritten);

/* Copies from the memory at that offset, or with none to it. Gives a fence behind the copy, or None if Python must. */
PyObject *copy_warm(Lane *lane, PyObject *memory, PyObject *offset, PyObject *loan);

/* The mark of a result whose inputs have these marks, any of which may be None. It runs no Python. */
PyObject *joined_mark(PyObject *const *marks, Py_ssize_t count);

/* Whether the host can read the memory now, and a wait would have nothing to raise or release. */
int is_readable(PyObject *memory);

/* Whether the host could read, or else write, the memory now. Unlike `is_readable`, it does not stand for a wait. */
bool is_at_rest(PyObject *memory, bool writes);

int has_nothing_to_raise(Core *core); /* if the current stream were waited for */

PyObject *allocate_on(Lane *lane, size_t nbytes, PyObject *asked); /* which may be NULL, unless `nbytes` is clipped */
PyObject *allocate_idle(Core *core, size_t nbytes);                /* which the host can write at once */
PyObject *lane_fence(Lane *self, PyObject *const *args, Py_ssize_t count);
PyObject *core_allocate(Core *self, PyObject *nbytes);
PyObject *core_reuse(Core *self, PyObject *args);
PyObject *core_reuse_busy(Core *self, PyObject *nbytes);
PyObject *core_largest_cached(Core *self, void *closure);
PyObject *core_wrap(Core *self, PyObject *args);
PyObject *core_evict(Core *self, PyObject *args);
PyObject *export_tensor(PyObject *module, PyObject *args);
