/* The parts of CUDA that are native: borrowing a context, launching, copying, and events. Queues are never freed. */
#include "libraries.h"
#include "runs.h"

#define NOT_READY 600
#define RELAXED_CAPTURE 2
#define DISABLE_TIMING 2
#define SPIN_SECONDS 20e-3 /* a nap oversleeps, so short blocking waits spin */

#define STARTS_EARLY 1 /* a flag in the address of a function: see `toolchain.py` */
#define PROGRAMMATIC_STREAM_SERIALIZATION 6

/* CUlaunchAttribute and CUlaunchConfig */
typedef struct {
    int id;
    _Alignas(8) int value[16];
} Attribute;

typedef struct {
    unsigned shape[6], shared_bytes;
    void *stream;
    const Attribute *attributes;
    unsigned attribute_count;
} Configuration;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
    void *function;
    unsigned shape[6], shared_bytes;
    void **parameters, **extra, *kernel, *context;
} KernelNode;

/* CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END */
#define EXTRA(launch)                                                                                                  \
    ((launch)->size ? (void *[]){(void *)1, (launch)->arguments, (void *)2, &(launch)->size, NULL} : NULL)

static struct {
    int (*get_context)(void **context);
    int (*set_context)(void *context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*exchange_capture_mode)(int *mode);
    int (*launch)(const Configuration *, void *function, void **parameters, void **extra);
    int (*synchronize_stream)(void *stream);
    int (*upload)(void *to, const void *host, size_t nbytes, void *stream);
    int (*download)(void *host, const void *from, size_t nbytes, void *stream);
    int (*new_event)(void **event, unsigned flags);
    int (*record)(void *event, void *stream);
    int (*query)(void *event);
    int (*synchronize)(void *event);
    int (*new_graph)(void **graph, unsigned flags);
    int (*add_kernel)(void **node, void *graph, void *const *after, size_t count, const KernelNode *);
    int (*instantiate)(void **executable, void *graph, unsigned long long flags);
    int (*destroy_graph)(void *graph);
    int (*launch_graph)(void *executable, void *stream);
    int (*destroy_executable)(void *executable);
} driver;

static const char *const calls[] = {
    "cuCtxGetCurrent",     "cuCtxSetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2",
    "cuThreadExchangeStreamCaptureMode",      "cuLaunchKernelEx",    "cuStreamSynchronize",
    "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2",   "cuEventCreate",
    "cuEventRecord",       "cuEventQuery",    "cuEventSynchronize",  "cuGraphCreate",
    "cuGraphAddKernelNode_v2",                "cuGraphInstantiateWithFlags",
    "cuGraphDestroy",      "cuGraphLaunch",   "cuGraphExecDestroy",  NULL};

/* ---- Contexts ----
 *
 * Other libraries take their current device from the thread's current context, so ours is only borrowed. */

typedef struct {
    PyObject_HEAD
    void *handle;
    int is_default; /* it is device 0's, which a thread with no context stands for */
} CudaContext;

/* Makes the context current. Returns whether `give_back` has to undo that. If this fails, so does the next call. */
static bool borrow(const CudaContext *context) {
    void *current = NULL;
    driver.get_context(&current);
    if (!current && context->is_default && driver.set_context(context->handle) == 0) return false;
    return current != context->handle && driver.push_context(context->handle) == 0;
}

static void give_back(bool borrowed) {
    void *popped;
    if (borrowed) driver.pop_context(&popped);
}

/* While any thread captures a graph in CUDA's global mode, a call that waits or allocates fails and ruins that
 * capture, unless the calling thread is in the relaxed mode. Our streams are no part of a foreign capture. */
typedef struct {
    bool borrowed;
    int capture_mode;
} Before;

static Before enter(const CudaContext *context) {
    Before before = {borrow(context), RELAXED_CAPTURE};
    driver.exchange_capture_mode(&before.capture_mode);
    return before;
}

static void leave(Before before) {
    driver.exchange_capture_mode(&before.capture_mode);
    give_back(before.borrowed);
}

/* What each `with` block of this thread has to restore. A finalizer can open one inside another. */
#define DEEPEST 64
static _Thread_local Before blocks[DEEPEST];
static _Thread_local int depth;

static PyObject *context_enter(CudaContext *self, PyObject *Py_UNUSED(args)) {
    if (depth == DEEPEST) return PyErr_Format(PyExc_RecursionError, "a CUDA context is entered too deeply");
    blocks[depth++] = enter(self);
    Py_RETURN_NONE;
}

static PyObject *context_exit(CudaContext *Py_UNUSED(self), PyObject *const *Py_UNUSED(args),
                              Py_ssize_t Py_UNUSED(count)) {
    if (depth > 0) leave(blocks[--depth]);
    Py_RETURN_NONE;
}

static int context_init(CudaContext *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long handle;
    if (!PyArg_ParseTuple(args, "Kp", &handle, &self->is_default)) return -1;
    self->handle = (void *)(uintptr_t)handle;
    return driver.synchronize ? 0 : load_symbols("libcuda.so.1", calls, (void **)&driver);
}

PyTypeObject CudaContextType = {
    TYPE_HEAD(CudaContext),
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)context_init,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", (PyCFunction)context_enter, METH_NOARGS, NULL},
        {"__exit__", (PyCFunction)(void (*)(void))context_exit, METH_FASTCALL, NULL},
        {0},
    },
};

/* ---- Events ---- */

/* A driver's event goes back among the spares once neither Python nor the watcher has it. */
typedef struct Event {
    struct Event *next;
    _Atomic(struct Event *) *spares; /* any thread adds to them, and only one with the GIL takes */
    atomic_int owners;
    void *handle;
} Event;

typedef struct {
    PyObject_HEAD
    Event *event;
} CudaEvent;

static void release_event(void *given) {
    Event *event = given;
    if (atomic_fetch_sub(&event->owners, 1) > 1) return;
    event->next = atomic_load(event->spares);
    while (!atomic_compare_exchange_weak(event->spares, &event->next, event)) continue;
}

static void event_dealloc(CudaEvent *self) {
    release_event(self->event);
    PyObject_Free(self);
}

static PyObject *event_handle(CudaEvent *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->event->handle);
}

PyTypeObject CudaEventType = {
    TYPE_HEAD(CudaEvent),
    .tp_dealloc = (destructor)event_dealloc,
    .tp_getset = (PyGetSetDef[]){{"handle", (getter)event_handle}, {0}},
};

/* ---- Streams ---- */

typedef struct {
    Queue base;
    CudaContext *context;
    void *stream;
    Workspace workspace; /* cuBLAS's, once there is one */
    Runs *runs;
    _Atomic(Event *) spares[2]; /* untimed, timed */
} CudaQueue;

/* It lets go of the GIL, since cuBLAS may have code to load. The runtime makes one such call at a time. */
static PyObject *queue_multiply(CudaQueue *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(&CublasType, &PyBytes_Type)) return NULL;
    Cublas *cublas = (Cublas *)args[0];
    int status;
    cublas->is_busy = true;
    Py_BEGIN_ALLOW_THREADS
    Before before = enter(self->context);
    status = multiply_on(cublas, self->stream, self->workspace, PyBytes_AS_STRING(args[1]));
    leave(before);
    Py_END_ALLOW_THREADS
    cublas->is_busy = false;
    return none_or_error(&self->base, "cublasGemmEx", status);
}

static int launch_library(CudaQueue *queue, Library *library, const void *arguments) {
    Before before = enter(queue->context);
    bool is_queued = library->queue(library, queue->stream, queue->workspace, arguments);
    leave(before);
    return !is_queued;
}

static int send_launch(Queue *base, Launch *launch) {
    CudaQueue *queue = (CudaQueue *)base;
    /* An early start saves a microsecond between two kernels. Only the small kernels of a chain ask for their
     * successors, since groups that wait take multiprocessors from other streams. CUDA gives an early kernel no view
     * of its predecessor's writes until `griddepcontrol.wait`, so only kernels that have that are tagged. */
    static const Attribute early = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    uintptr_t tagged = (uintptr_t)launch->function;
    Configuration configuration = {
        .stream = queue->stream, .attributes = &early, .attribute_count = tagged & STARTS_EARLY};
    memcpy(configuration.shape, launch->shape, sizeof configuration.shape);
    bool borrowed = borrow(queue->context);
    int status = driver.launch(&configuration, (void *)(tagged & ~STARTS_EARLY), NULL, EXTRA(launch));
    give_back(borrowed);
    return status;
}

/* Node by node, since capturing a stream would make another thread's wait for the whole device fail. */
static int make_graph(Queue *base, Launch **launches, int count, void **executable) {
    Before before = enter(((CudaQueue *)base)->context);
    void *graph = NULL, *last = NULL;
    int status = driver.new_graph(&graph, 0);
    for (int i = 0; !status && i < count; i++) {
        KernelNode node = {(void *)((uintptr_t)launches[i]->function & ~STARTS_EARLY), .extra = EXTRA(launches[i])};
        memcpy(node.shape, launches[i]->shape, sizeof node.shape);
        status = driver.add_kernel(&last, graph, (void *[]){last}, i > 0, &node);
    }
    if (!status) status = driver.instantiate(executable, graph, 0);
    if (graph) driver.destroy_graph(graph);
    leave(before);
    return status;
}

static int launch_graph(Queue *base, void *executable) {
    Before before = enter(((CudaQueue *)base)->context);
    int status = driver.launch_graph(executable, ((CudaQueue *)base)->stream);
    leave(before);
    return status;
}

/* One that is still running is freed when it ends. */
static void free_graph(Queue *base, void *executable) {
    Before before = enter(((CudaQueue *)base)->context);
    driver.destroy_executable(executable);
    leave(before);
}

static const Sender sender = {send_launch, make_graph, launch_graph, free_graph};

static int cuda_flush(Queue *base) {
    int status = end_run(((CudaQueue *)base)->runs);
    return status ? raise_status(base, "cuLaunchKernelEx", status) : 0;
}

static bool cuda_is_within_run(Queue *base) { return is_within_run(((CudaQueue *)base)->runs); }

static int cuda_launch(Queue *base, const KernelCall *call) {
    CudaQueue *queue = (CudaQueue *)base;
    _Alignas(16) char room[sizeof(Launch) + argument_bytes(call)];
    Launch *launch = (Launch *)room;
    *launch = (Launch){.function = call->function, .size = argument_bytes(call)};
    memcpy(launch->shape, call->shape, sizeof launch->shape);
    pack_arguments(call, launch->arguments);

    uintptr_t tagged = (uintptr_t)call->function;
    bool may_wait = call->may_wait && call->brief && !(tagged & IS_LIBRARY);
    if (!may_wait && cuda_flush(base) < 0) return -1;
    if (tagged & IS_LIBRARY) return launch_library(queue, (Library *)(tagged & ~IS_LIBRARY), launch->arguments);
    int status = may_wait ? send_in_run(queue->runs, launch) : send_launch(base, launch);
    return status ? raise_status(base, "cuLaunchKernelEx", status) : 0;
}

/* Whoever asks is about to put something on it. */
static PyObject *queue_stream(CudaQueue *self, void *Py_UNUSED(closure)) {
    return cuda_flush(&self->base) < 0 ? NULL : PyLong_FromVoidPtr(self->stream);
}

static PyObject *queue_graphs_sent(CudaQueue *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(graphs_sent(self->runs));
}

static PyObject *queue_forget_runs(CudaQueue *self, PyObject *number) {
    void *function = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred() || cuda_flush(&self->base) < 0) return NULL;
    forget_runs(self->runs, function);
    Py_RETURN_NONE;
}

static int cuda_synchronize_idle(Queue *base) {
    CudaQueue *queue = (CudaQueue *)base;
    Before before = enter(queue->context);
    int status = driver.synchronize_stream(queue->stream);
    leave(before);
    return status;
}

/* It lets go of the GIL, since a copy of memory that is not pinned blocks. */
static PyObject *transfer(CudaQueue *self, unsigned long long address, Py_buffer *host, bool to_host) {
    void *device = (void *)(uintptr_t)address;
    int status = 0, flushed = cuda_flush(&self->base);
    if (flushed == 0) {
        Py_BEGIN_ALLOW_THREADS
        Before before = enter(self->context);
        status = to_host ? driver.download(host->buf, device, (size_t)host->len, self->stream)
                         : driver.upload(device, host->buf, (size_t)host->len, self->stream);
        leave(before);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(host);
    return flushed ? NULL : none_or_error(&self->base, to_host ? "cuMemcpyDtoHAsync" : "cuMemcpyHtoDAsync", status);
}

static PyObject *queue_upload(CudaQueue *self, PyObject *args) {
    unsigned long long address;
    Py_buffer host;
    return PyArg_ParseTuple(args, "Ky*", &address, &host) ? transfer(self, address, &host, false) : NULL;
}

static PyObject *queue_download(CudaQueue *self, PyObject *args) {
    unsigned long long address, offset;
    Py_buffer host;
    if (!PyArg_ParseTuple(args, "KKw*", &address, &offset, &host)) return NULL;
    return transfer(self, address + offset, &host, true);
}

static Event *spare_event(CudaQueue *queue, bool is_timed) {
    _Atomic(Event *) *spares = &queue->spares[is_timed];
    Event *event = atomic_load(spares);
    while (event && !atomic_compare_exchange_weak(spares, &event, event->next)) continue;
    if (!event) {
        if (!(event = calloc(1, sizeof *event))) return (Event *)PyErr_NoMemory();
        Before before = enter(queue->context);
        int status = driver.new_event(&event->handle, is_timed ? 0 : DISABLE_TIMING);
        leave(before);
        if (status) return free(event), raise_status(&queue->base, "cuEventCreate", status), NULL;
        event->spares = spares;
    }
    event->owners = 1;
    return event;
}

static PyObject *record_on(CudaQueue *queue, void *stream, bool is_timed) {
    Event *event = cuda_flush(&queue->base) < 0 ? NULL : spare_event(queue, is_timed);
    if (!event) return NULL;
    bool borrowed = borrow(queue->context);
    int status = driver.record(event->handle, stream);
    give_back(borrowed);
    CudaEvent *result = status ? NULL : PyObject_New(CudaEvent, &CudaEventType);
    if (result) result->event = event;
    else release_event(event);
    if (status) raise_status(&queue->base, "cuEventRecord", status);
    return (PyObject *)result;
}

static PyObject *queue_record(CudaQueue *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES_OPTIONAL(1, &PyLong_Type)) return NULL;
    return record_on(self, count ? PyLong_AsVoidPtr(args[0]) : self->stream, false);
}

static PyObject *queue_stamp(CudaQueue *self, PyObject *Py_UNUSED(args)) { return record_on(self, self->stream, true); }

static PyObject *queue_poll(CudaQueue *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(&CudaEventType, ANYTHING)) return NULL;
    double seconds = PyFloat_AsDouble(args[1]);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    void *event = ((CudaEvent *)args[0])->event->handle;
    Before before = enter(self->context);
    int status = poll_status(driver.query, event, NOT_READY, seconds, SPIN_SECONDS);
    /* It returns at once, but only a real synchronization delivers what kernels printed. */
    if (!status) status = driver.synchronize(event);
    leave(before);
    if (status == NOT_READY) Py_RETURN_FALSE;
    fflush(stdout);
    return status ? none_or_error(&self->base, "cuEventSynchronize", status) : Py_NewRef(Py_True);
}

static int cuda_query(Queue *base, void *event) {
    Before before = enter(((CudaQueue *)base)->context);
    int status = driver.query(((Event *)event)->handle);
    leave(before);
    return status == NOT_READY ? STILL_RUNNING : status;
}

static PyObject *queue_notify(Queue *self, PyObject *args) {
    CudaEvent *given;
    unsigned long long ticket, token;
    PyObject *mailbox;
    if (!PyArg_ParseTuple(args, "O!KO!K", &CudaEventType, &given, &ticket, &MailboxType, &mailbox, &token)) return NULL;
    given->event->owners++;
    return watch_event(self, given->event, ticket, mailbox, token);
}

static int queue_init(CudaQueue *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *context;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O!K", &CudaContextType, &context, &stream)) return -1;
    if (!(self->runs = new_runs(&self->base, &sender))) return PyErr_NoMemory(), -1;
    self->base.launch = cuda_launch;
    self->base.flush = cuda_flush;
    self->base.is_within_run = cuda_is_within_run;
    self->base.synchronize_idle = cuda_synchronize_idle;
    self->base.query = cuda_query;
    self->base.release = release_event;
    self->context = (CudaContext *)Py_NewRef(context);
    self->stream = (void *)(uintptr_t)stream;
    Py_INCREF(self);
    return 0;
}

PyTypeObject CudaQueueType = {
    TYPE_HEAD(CudaQueue),
    .tp_base = &QueueType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)queue_init,
    .tp_methods = (PyMethodDef[]){
        {"multiply", (PyCFunction)(void (*)(void))queue_multiply, METH_FASTCALL, NULL},
        {"upload", (PyCFunction)queue_upload, METH_VARARGS, NULL},
        {"download", (PyCFunction)queue_download, METH_VARARGS, NULL},
        {"record", (PyCFunction)(void (*)(void))queue_record, METH_FASTCALL, NULL},
        {"stamp", (PyCFunction)queue_stamp, METH_NOARGS, NULL},
        {"poll", (PyCFunction)(void (*)(void))queue_poll, METH_FASTCALL, NULL},
        {"notify", (PyCFunction)queue_notify, METH_VARARGS, NULL},
        {"forget_runs", (PyCFunction)queue_forget_runs, METH_O, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"stream", (getter)queue_stream}, {"graphs_sent", (getter)queue_graphs_sent}, {0}},
    .tp_members = (PyMemberDef[]){
        {"workspace", T_ULONGLONG, offsetof(CudaQueue, workspace.address), 0, NULL},
        {"workspace_bytes", T_ULONGLONG, offsetof(CudaQueue, workspace.nbytes), 0, NULL},
        {0},
    },
};
