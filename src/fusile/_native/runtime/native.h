/* What the files of the runtime share.
 *
 * They hold the warm launch path, which runs under the GIL from start to end, and the threads and
 * callbacks that report completion, which never touch the interpreter. */
#pragma once

#include "../common.h"

#include <pthread.h>
#include <stdatomic.h>

/* ---- Completion ---- */

typedef struct Inbox Inbox;

/* One request to be told of completion. Whoever holds it must post it, exactly once. */
typedef struct Notice {
    struct Notice *next;
    Inbox *inbox;
    uint64_t token;
    uint64_t place; /* in its queue's order, of what is awaited */
    void *event;    /* the driver's, if there is one */
    double since;
    int status;
} Notice;

Notice *new_notice(PyObject *mailbox, uint64_t token, uint64_t place);
void post_notice(Notice *notice, int status); /* from any thread */

/* Those that wait for one queue, sorted by their places. */
typedef struct {
    Notice *first, *last;
} Notices;

void add_notice(Notices *notices, Notice *notice);
Notice *take_notice(Notices *notices, uint64_t reached); /* the first, or NULL if its place is beyond that */

/* ---- Launching ---- */

typedef struct {
    void *function;
    bool brief;        /* it ends within microseconds; on the CPU, only if it is a single group */
    bool may_wait;     /* it may be held back until the queue is flushed */
    uint32_t shape[6]; /* the grid in groups, then the group */
    void **buffers;
    size_t buffer_count;
    const char *scalars;
    size_t scalar_bytes;
} KernelCall;

/* A kernel that the host runs, for the groups from `first` up to `last`. */
typedef void (*Entry)(const void *arguments, const uint32_t shape[6], uint64_t first, uint64_t last);

/* The base of each back end's queue. The functions keep the GIL. */
typedef struct Queue {
    PyObject_HEAD
    int (*launch)(struct Queue *, const KernelCall *); /* 0; 1 if a library is not ready; or -1 on an error */
    int (*synchronize_idle)(struct Queue *);           /* the driver's status; NULL if there is no driver */
    int (*flush)(struct Queue *);                      /* sends what it holds back; NULL if it never does */
    bool (*is_within_run)(struct Queue *);             /* it holds launches back, or is about to learn to */
    bool (*has_run_all)(struct Queue *);               /* NULL unless its memory is the host's */
    Notices notices;

    /* For the watcher, which calls the functions without the GIL. */
    int (*query)(struct Queue *, void *event); /* STILL_RUNNING, or the driver's status */
    void (*release)(void *event);
    struct Queue *next_watched;
    double next_look;
    bool is_watched;
} Queue;

#define STILL_RUNNING INT_MAX

/* Has the token posted once the event has passed or failed. It takes over a reference to the event. */
PyObject *watch_event(Queue *queue, void *event, uint64_t ticket, PyObject *mailbox, uint64_t token);

static inline int flush_queue(Queue *queue) { return queue->flush ? queue->flush(queue) : 0; }

/* Fills in the shape and the scalars. */
int describe_launch(KernelCall *launch, PyObject *grid, PyObject *group, PyObject *scalars);

/* Writes the buffers' addresses and then the scalars, `argument_bytes` in all. */
void pack_arguments(const KernelCall *launch, char *block);

static inline size_t argument_bytes(const KernelCall *launch) {
    return launch->buffer_count * sizeof(void *) + launch->scalar_bytes;
}

/* `protocol.Matrix`, among the arguments of a product. */
typedef struct {
    int64_t offset, leading, batch_stride, transposed;
} Matrix;

/* Raises what the queue's `error` method makes of a driver's status. Returns -1. */
int raise_status(Queue *queue, const char *call, int status);

static inline PyObject *none_or_error(Queue *queue, const char *call, int status) {
    return status && raise_status(queue, call, status) ? NULL : Py_NewRef(Py_None);
}

/* ---- Signals: between the two, Python runs no signal handler. Neither sets or clears an exception. ---- */

int check_runtime_layout(void);
void hold_signals(void);
void release_signals(void);

PyObject *interruptibly(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *uninterrupted(PyObject *module, PyObject *function);

typedef struct Lock Lock;
PyObject *lock_enter(Lock *self, PyObject *unused);
bool is_held(const Lock *self); /* by any thread */
int lock_leave(Lock *self, int status); /* which is negative if an exception is set, and so is the result */
typedef PyObject *Work(void *context);
PyObject *call_restartably(Lock *self, Work *work, void *context);
void forbid_restart(Lock *self); /* the holder is about to do what must not be done twice */

/* ---- Threads and libraries ---- */

double monotonic_seconds(void);
struct timespec time_after(double seconds); /* for a timed wait on a condition */
int start_thread(void *(*main)(void *), void *argument, size_t stack_bytes); /* 0, or an errno */

PyObject *copy_in_parallel(PyObject *module, PyObject *args);

/* Calls `query` until it gives something other than `pending`, or `seconds` have passed. It spins
 * for the first `spin` seconds and naps from then on. */
int poll_status(int (*query)(void *), void *subject, int pending, double seconds, double spin);

/* Looks up a NULL-terminated list of names in a shared library and what that depends on. */
int load_symbols(const char *library, const char *const *names, void **functions);

extern PyTypeObject QueueType, CpuQueueType, CudaContextType, CudaEventType, CudaQueueType, OpenClQueueType;
extern PyTypeObject CodeType, CoreType, CublasType, CudnnPlanType, CufftPlanType, LaneType, LockType, MarkType,
    FenceType, PinnedLoanType, MailboxType, MemoryType, UninterruptedType;
