/* The part of a CUDA stream that is native: launching, and waiting without the interpreter.
 *
 * Completion is reported by a thread that sleeps on the stream's events, one after another. A host
 * function would be simpler, but it never runs once the context has faulted. Queues are never freed. */
#include "native.h"

#include <errno.h>

#define NOT_READY 600
#define STACK_BYTES (1 << 20)
#define SPIN_SECONDS 20e-3 /* being woken by the driver takes 0.3 ms, so short blocking waits spin */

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

static struct {
    int (*get_context)(void **context);
    int (*set_context)(void *context);
    int (*launch)(const Configuration *, void *function, void **parameters, void **extra);
    int (*synchronize_stream)(void *stream);
    int (*record)(void *event, void *stream);
    int (*query)(void *event);
    int (*synchronize)(void *event);
} driver;

static const char *const names[] = {"cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernelEx",
                                    "cuStreamSynchronize", "cuEventRecord", "cuEventQuery",
                                    "cuEventSynchronize", NULL};

typedef struct {
    Queue base;
    void *context, *stream;
    pthread_mutex_t mutex;
    pthread_cond_t wanted;
    Notice *head, *tail;
    bool watching;
    atomic_long watched; /* how many of the latest notices still use their event */
} CudaQueue;

static int enter(const CudaQueue *queue) {
    void *current = NULL;
    driver.get_context(&current);
    return current == queue->context ? 0 : driver.set_context(queue->context);
}

static int cuda_launch(Queue *base, const Launch *launch) {
    CudaQueue *queue = (CudaQueue *)base;
    size_t size = argument_bytes(launch);
    _Alignas(16) char arguments[size + 1];
    pack_arguments(launch, arguments);
    /* CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END */
    void *extra[] = {(void *)1, arguments, (void *)2, &size, NULL};
    /* An early start saves a microsecond between two kernels. No kernel asks for its successor before it ends,
     * since groups that only wait would take multiprocessors from other streams. CUDA gives an early kernel no view
     * of its predecessor's writes until `griddepcontrol.wait`, so only kernels that begin with that are tagged. */
    static const Attribute early = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    uintptr_t tagged = (uintptr_t)launch->function;
    Configuration configuration = {
        .stream = queue->stream, .attributes = &early, .attribute_count = tagged & STARTS_EARLY};
    memcpy(configuration.shape, launch->shape, sizeof configuration.shape);
    int status = enter(queue);
    if (!status) status = driver.launch(&configuration, (void *)(tagged & ~STARTS_EARLY), NULL, size ? extra : NULL);
    return status ? raise_status(base, "cuLaunchKernelEx", status) : 0;
}

static int cuda_synchronize_idle(Queue *base) {
    CudaQueue *queue = (CudaQueue *)base;
    int status = enter(queue);
    return status ? status : driver.synchronize_stream(queue->stream);
}

static PyObject *queue_enter(CudaQueue *self, PyObject *Py_UNUSED(args)) {
    return none_or_error(&self->base, "cuCtxSetCurrent", enter(self));
}

static PyObject *queue_record_event(CudaQueue *self, PyObject *number) {
    void *event = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred()) return NULL;
    int status = enter(self);
    if (!status) status = driver.record(event, self->stream);
    return none_or_error(&self->base, "cuEventRecord", status);
}

static PyObject *queue_poll_event(CudaQueue *self, PyObject *args) {
    unsigned long long address;
    double seconds;
    if (!PyArg_ParseTuple(args, "Kd", &address, &seconds)) return NULL;
    void *event = (void *)(uintptr_t)address;
    int status = enter(self);
    if (!status) status = poll_status(driver.query, event, NOT_READY, seconds, SPIN_SECONDS);
    if (status == NOT_READY) Py_RETURN_FALSE;
    /* It returns at once, but only a real synchronization delivers what kernels printed. */
    if (!status) status = driver.synchronize(event);
    fflush(stdout);
    return status ? none_or_error(&self->base, "cuEventSynchronize", status) : Py_NewRef(Py_True);
}

static void *watch(void *argument) {
    CudaQueue *queue = argument;
    enter(queue);
    for (;;) {
        pthread_mutex_lock(&queue->mutex);
        while (!queue->head) pthread_cond_wait(&queue->wanted, &queue->mutex);
        Notice *notice = queue->head;
        queue->head = notice->next;
        pthread_mutex_unlock(&queue->mutex);

        int status = driver.synchronize((void *)(uintptr_t)notice->subject);
        queue->watched--;
        post_notice(notice, status);
    }
    return NULL;
}

static PyObject *queue_watch_event(CudaQueue *self, PyObject *args) {
    unsigned long long event, token;
    PyObject *mailbox;
    if (!PyArg_ParseTuple(args, "KO!K", &event, &MailboxType, &mailbox, &token)) return NULL;
    if (!self->watching && (errno = start_thread(watch, self, STACK_BYTES)))
        return PyErr_SetFromErrno(PyExc_OSError);
    self->watching = true;

    Notice *notice = new_notice(mailbox, token, event);
    if (!notice) return NULL;
    pthread_mutex_lock(&self->mutex);
    *(self->head ? &self->tail->next : &self->head) = notice;
    self->tail = notice;
    long watched = ++self->watched;
    pthread_mutex_unlock(&self->mutex);
    pthread_cond_signal(&self->wanted);
    return PyLong_FromLong(watched);
}

static int queue_init(CudaQueue *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long context, stream;
    if (!PyArg_ParseTuple(args, "KK", &context, &stream)) return -1;
    if (!driver.synchronize && load_symbols("libcuda.so.1", names, (void **)&driver) < 0) return -1;
    self->base.launch = cuda_launch;
    self->base.synchronize_idle = cuda_synchronize_idle;
    self->context = (void *)(uintptr_t)context;
    self->stream = (void *)(uintptr_t)stream;
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->wanted, NULL);
    Py_INCREF(self);
    return 0;
}

PyTypeObject CudaQueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fusile._runtime._native.CudaQueue",
    .tp_base = &QueueType,
    .tp_basicsize = sizeof(CudaQueue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)queue_init,
    .tp_methods = (PyMethodDef[]){
        {"enter", (PyCFunction)queue_enter, METH_NOARGS, NULL},
        {"record_event", (PyCFunction)queue_record_event, METH_O, NULL},
        {"poll_event", (PyCFunction)queue_poll_event, METH_VARARGS, NULL},
        {"watch_event", (PyCFunction)queue_watch_event, METH_VARARGS, NULL},
        {0},
    },
};
