/* The CPU as an asynchronous device: in-order queues of commands, served by one pool of threads.
 *
 * One mutex guards every queue. Workers take turns among the queues and claim a few groups at a time,
 * so a long kernel shares the cores with other streams' work. Queues are never freed. */
#include "native.h"

#include <errno.h>
#include <sched.h>
#include <time.h>

#define STACK_BYTES (64 << 20) /* kernels keep their shared and local arrays on the stack */
#define SPIN_SECONDS 50e-6     /* about what it costs to sleep and be woken */
#define LOCK_TRIES 32
#define COPY_CHUNK (256 << 10)

typedef struct CpuQueue CpuQueue;

typedef struct Command {
    struct Command *next;
    const _Atomic uint64_t *counter; /* if set, the command only waits for this to reach `target` */
    uint64_t target;
    Entry entry;
    uint32_t shape[6];
    uint64_t groups, claimed, completed;
    _Alignas(16) char arguments[];
} Command;

struct CpuQueue {
    Queue base;
    Command *head, *tail;
    CpuQueue *next_busy;
    unsigned long long pushed;
    _Atomic uint64_t finished;
    uint64_t awaited; /* the least count that a thread sleeps for, or 0. Waking it sooner would stall a worker */
    uint64_t holds;
    _Atomic uint64_t releases;
};

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t work, progress;
    CpuQueue *busy; /* the queues that hold commands */
    uint64_t size, started;
    _Atomic uint64_t offers; /* moves whenever there is new work, for the workers that spin */
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER,
          .progress = PTHREAD_COND_INITIALIZER};

/* Workers come for it together and hold it briefly. One that slept for it would lose far longer. */
static void lock_pool(void) {
    for (int i = 0; i < LOCK_TRIES; i++) {
        if (!pthread_mutex_trylock(&pool.mutex)) return;
        sched_yield();
    }
    pthread_mutex_lock(&pool.mutex);
}

static void unlock_pool(void) { pthread_mutex_unlock(&pool.mutex); }

/* ---- Scheduling, with the mutex held ---- */

static void offer(const Command *command) {
    if (command->counter) return;
    pool.offers++;
    if (command->groups >= pool.size) pthread_cond_broadcast(&pool.work);
    else for (uint64_t i = 0; i < command->groups; i++) pthread_cond_signal(&pool.work);
}

static bool is_over(const Command *command) {
    return command->counter ? *command->counter >= command->target : command->completed == command->groups;
}

static void pop(CpuQueue *queue) {
    Command *command = queue->head;
    queue->head = command->next;
    free(command);
    if (++queue->finished == queue->awaited) {
        queue->awaited = 0;
        pthread_cond_broadcast(&pool.progress);
    }
    for (Notice *notice; (notice = take_notice(&queue->base.notices, queue->finished));) post_notice(notice, 0);
    if (queue->head) offer(queue->head);
}

/* Retires commands until none is over: one queue's progress can end another's wait. */
static void advance(void) {
    for (CpuQueue **link = &pool.busy; *link;) {
        CpuQueue *queue = *link;
        if (!is_over(queue->head)) {
            link = &queue->next_busy;
            continue;
        }
        pop(queue);
        if (!queue->head) *link = queue->next_busy;
        link = &pool.busy;
    }
}

/* A command with unclaimed groups. Its queue goes to the back of the line. */
static Command *next_command(void) {
    for (CpuQueue **link = &pool.busy; *link; link = &(*link)->next_busy) {
        CpuQueue *queue = *link;
        if (queue->head->claimed == queue->head->groups) continue;
        *link = queue->next_busy;
        while (*link) link = &(*link)->next_busy;
        *link = queue;
        queue->next_busy = NULL;
        return queue->head;
    }
    return NULL;
}

static void spin_until(const _Atomic uint64_t *counter, uint64_t target, double seconds) {
    double end = monotonic_seconds() + seconds;
    while (*counter < target && monotonic_seconds() < end) sched_yield();
}

static void *serve(void *Py_UNUSED(argument)) {
    lock_pool();
    for (;;) {
        Command *command = next_command();
        if (!command) {
            uint64_t seen = pool.offers;
            unlock_pool();
            spin_until(&pool.offers, seen + 1, SPIN_SECONDS);
            lock_pool();
            if (pool.offers == seen) pthread_cond_wait(&pool.work, &pool.mutex);
            continue;
        }
        /* Shares shrink towards the end, so that the workers finish together. */
        uint64_t first = command->claimed, left = command->groups - first;
        uint64_t share = 1 + Py_MIN(left / 2, command->groups / 16) / pool.size;
        command->claimed += share;
        unlock_pool();
        command->entry(command->arguments, command->shape, first, first + share);
        lock_pool();
        command->completed += share;
        if (is_over(command)) advance();
    }
    return NULL;
}

/* ---- Fork: the child inherits consistent queues, and starts its own workers ---- */

static void reset_pool(void) {
    pool.started = 0;
    pthread_cond_init(&pool.work, NULL);
    pthread_cond_init(&pool.progress, NULL);
    unlock_pool();
}

/* ---- Submitting, with the GIL held ---- */

static Command *new_command(size_t argument_size) {
    Command *command = calloc(1, sizeof(Command) + argument_size);
    return command ? command : (Command *)PyErr_NoMemory();
}

static int push(CpuQueue *queue, Command *command) {
    int error = 0;
    while (pool.started < pool.size && !(error = start_thread(serve, NULL, STACK_BYTES))) pool.started++;
    if (!pool.started) {
        free(command);
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    lock_pool();
    queue->pushed++;
    if (queue->head) {
        queue->tail = queue->tail->next = command;
    } else {
        queue->head = queue->tail = command;
        queue->next_busy = pool.busy;
        pool.busy = queue;
        offer(command);
        if (is_over(command)) advance();
    }
    unlock_pool();
    return 0;
}

static bool has_run_all(Queue *base) { return ((CpuQueue *)base)->finished == ((CpuQueue *)base)->pushed; }

static int cpu_launch(Queue *base, const KernelCall *launch) {
    CpuQueue *queue = (CpuQueue *)base;
    Entry entry = (Entry)launch->function;
    uint64_t groups = (uint64_t)launch->shape[0] * launch->shape[1] * launch->shape[2];
    if (launch->brief && groups == 1 && has_run_all(base)) {
        /* Waking a worker would take longer than the kernel. */
        _Alignas(16) char arguments[argument_bytes(launch) + 1];
        pack_arguments(launch, arguments);
        entry(arguments, launch->shape, 0, 1);
        return 0;
    }
    Command *command = new_command(argument_bytes(launch));
    if (!command) return -1;
    command->entry = entry;
    command->groups = groups;
    memcpy(command->shape, launch->shape, sizeof command->shape);
    pack_arguments(launch, command->arguments);
    return push(queue, command);
}

static PyObject *push_wait(CpuQueue *queue, const _Atomic uint64_t *counter, uint64_t target) {
    Command *command = new_command(0);
    if (!command) return NULL;
    command->counter = counter;
    command->target = target;
    return push(queue, command) < 0 ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    char *to, *from;
    size_t nbytes;
} Copy;

static void copy_chunks(const void *arguments, const uint32_t *Py_UNUSED(shape), uint64_t first,
                        uint64_t last) {
    const Copy *copy = arguments;
    size_t start = first * COPY_CHUNK, stop = Py_MIN(last * COPY_CHUNK, copy->nbytes);
    memcpy(copy->to + start, copy->from + start, stop - start);
}

static void read_clock(const void *arguments, const uint32_t *Py_UNUSED(shape), uint64_t Py_UNUSED(first),
                       uint64_t Py_UNUSED(last)) {
    **(double *const *)arguments = monotonic_seconds();
}

static PyObject *push_builtin(Queue *queue, Entry entry, size_t groups, const void *arguments, size_t size) {
    void *no_buffers[1];
    KernelCall launch = {.function = (void *)entry, .brief = true, .shape = {(uint32_t)groups, 1, 1, 1, 1, 1},
                     .buffers = no_buffers, .scalars = arguments, .scalar_bytes = size};
    return cpu_launch(queue, &launch) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The caller keeps both buffers alive until the copy has run. */
static PyObject *queue_copy(Queue *self, PyObject *args) {
    Py_buffer to, from;
    if (!PyArg_ParseTuple(args, "w*y*", &to, &from)) return NULL;
    Copy copy = {to.buf, from.buf, (size_t)Py_MIN(to.len, from.len)};
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return push_builtin(self, copy_chunks, copy.nbytes / COPY_CHUNK + 1, &copy, sizeof copy);
}

static PyObject *queue_write_time(Queue *self, PyObject *number) {
    void *address = PyLong_AsVoidPtr(number);
    return PyErr_Occurred() ? NULL : push_builtin(self, read_clock, 1, &address, sizeof address);
}

static PyObject *queue_follow(CpuQueue *self, PyObject *args) {
    CpuQueue *other;
    unsigned long long count;
    if (!PyArg_ParseTuple(args, "O!K", &CpuQueueType, &other, &count)) return NULL;
    return push_wait(self, &other->finished, count);
}

static PyObject *queue_hold(CpuQueue *self, PyObject *Py_UNUSED(args)) {
    return push_wait(self, &self->releases, ++self->holds);
}

static PyObject *queue_release(CpuQueue *self, PyObject *Py_UNUSED(args)) {
    lock_pool();
    self->releases++;
    advance();
    unlock_pool();
    Py_RETURN_NONE;
}

/* ---- Waiting ---- */

static void sleep_until(CpuQueue *queue, uint64_t count, double seconds) {
    struct timespec end = time_after(seconds);
    lock_pool();
    while (queue->finished < count) {
        if (!queue->awaited || count < queue->awaited) queue->awaited = count;
        if (pthread_cond_timedwait(&pool.progress, &pool.mutex, &end)) break;
    }
    unlock_pool();
}

static PyObject *queue_poll(CpuQueue *self, PyObject *args) {
    unsigned long long count;
    double seconds;
    if (!PyArg_ParseTuple(args, "Kd", &count, &seconds)) return NULL;
    if (self->finished < count && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        spin_until(&self->finished, count, Py_MIN(seconds, SPIN_SECONDS));
        if (self->finished < count && seconds > SPIN_SECONDS) sleep_until(self, count, seconds);
        Py_END_ALLOW_THREADS
    }
    if (self->finished < count) Py_RETURN_FALSE;
    fflush(stdout); /* what kernels printed */
    Py_RETURN_TRUE;
}

static PyObject *queue_notify(CpuQueue *self, PyObject *args) {
    unsigned long long count, ticket, token;
    PyObject *mailbox;
    if (!PyArg_ParseTuple(args, "KKO!K", &count, &ticket, &MailboxType, &mailbox, &token)) return NULL;
    Notice *notice = new_notice(mailbox, token, count);
    if (!notice) return NULL;
    lock_pool();
    if (self->finished >= count) post_notice(notice, 0);
    else add_notice(&self->base.notices, notice);
    unlock_pool();
    Py_RETURN_NONE;
}

static int queue_init(CpuQueue *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned int threads;
    if (!PyArg_ParseTuple(args, "I", &threads)) return -1;
    if (!pool.size) {
        pool.size = Py_MAX(threads, 1);
        pthread_atfork(lock_pool, unlock_pool, reset_pool);
    }
    self->base.launch = cpu_launch;
    self->base.has_run_all = has_run_all;
    Py_INCREF(self);
    return 0;
}

PyTypeObject CpuQueueType = {
    TYPE_HEAD(CpuQueue),
    .tp_base = &QueueType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)queue_init,
    .tp_methods = (PyMethodDef[]){
        {"copy", (PyCFunction)queue_copy, METH_VARARGS, NULL},
        {"write_time", (PyCFunction)queue_write_time, METH_O, NULL},
        {"follow", (PyCFunction)queue_follow, METH_VARARGS, NULL},
        {"hold", (PyCFunction)queue_hold, METH_NOARGS, NULL},
        {"release", (PyCFunction)queue_release, METH_NOARGS, NULL},
        {"poll", (PyCFunction)queue_poll, METH_VARARGS, NULL},
        {"notify", (PyCFunction)queue_notify, METH_VARARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){{"pushed", T_ULONGLONG, offsetof(CpuQueue, pushed), READONLY, NULL}, {0}},
};
