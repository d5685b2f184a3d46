/* The bookkeeping behind an engine. The GIL guards all of it.
 *
 * A lane is an in-order queue whose operations are numbered by tickets. A block of device memory
 * remembers the tickets that used it, also while it lies in the pool, so its next owner is ordered
 * after its last one by the same rule that orders a write after earlier reads. */
#pragma once

#include "native.h"

#define MAX_LANES 64 /* a set of lanes is one word */
#define MAX_ARGUMENT_BYTES 32764
#define SIZE_CLASSES 448

typedef struct Core Core;

typedef struct {
    PyObject_HEAD
    Core *core;
    Queue *queue;
    int index;
    unsigned long long issued;   /* the last ticket handed out */
    unsigned long long finished; /* the last ticket known to have run */
    unsigned long long limit;    /* the warm path may hand out tickets up to this one */
    uint64_t followed[MAX_LANES]; /* for each other lane, the last ticket that this one waits for */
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

struct Core {
    PyObject_HEAD
    Lane *lanes[MAX_LANES];
    int lane_count;
    char diverted; /* launches must go through Python */
    Py_ssize_t used, cached, peak;
    Py_ssize_t threshold; /* a wait leaves at most this much cached */
    Block *newest[SIZE_CLASSES], *oldest[SIZE_CLASSES]; /* class 0 is never reused */
};

/* How many observers want to see every launch and allocation of every engine. */
extern long diversions;

/* The current stream's lane, borrowed: a core keeps its lanes for ever. */
Lane *current_lane(Core *core);

/* The lanes with a use of `block` that a new access must wait for. With no lane: any unfinished use. */
uint64_t hazards(const Core *core, const Lane *lane, Block *block, bool writes);

PyObject *core_launch(Core *self, PyObject *const *args, Py_ssize_t count);
PyObject *core_allocate(Core *self, PyObject *nbytes);
PyObject *core_reuse(Core *self, PyObject *args);
PyObject *core_wrap(Core *self, PyObject *args);
PyObject *core_evict(Core *self, PyObject *keep_bytes);
PyObject *export_tensor(PyObject *module, PyObject *args);
