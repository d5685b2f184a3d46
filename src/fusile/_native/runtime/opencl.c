/* The part of an OpenCL queue that is native: launching, copying, and asking about events.
 *
 * The functions come from the ICD loader that pyopencl is linked to, so both see the same objects. Queues are
 * never freed. */
#include "native.h"

#define EXECUTION_STATUS 0x11D3

typedef int32_t (*Transfer)(void *queue, void *buffer, uint32_t blocking, size_t offset, size_t size,
                            void *host, uint32_t wait_count, const void *wait_list, void **event);

static struct {
    int32_t (*set_argument)(void *kernel, uint32_t index, size_t size, const void *value);
    int32_t (*launch)(void *queue, void *kernel, uint32_t axes, const size_t *offset, const size_t *size,
                      const size_t *group, uint32_t wait_count, const void *wait_list, void **event);
    Transfer read, write;
    int32_t (*flush)(void *queue);
    int32_t (*finish)(void *queue);
    int32_t (*event_info)(void *event, uint32_t name, size_t size, void *value, size_t *size_given);
    int32_t (*wait)(uint32_t count, void *const *events);
    int32_t (*retain)(void *event);
    int32_t (*release)(void *event);
} driver;

static const char *const calls[] = {"clSetKernelArg", "clEnqueueNDRangeKernel", "clEnqueueReadBuffer",
                                    "clEnqueueWriteBuffer", "clFlush", "clFinish", "clGetEventInfo",
                                    "clWaitForEvents", "clRetainEvent", "clReleaseEvent", NULL};

typedef struct {
    Queue base;
    void *queue;
    double spin_seconds;
} OpenClQueue;

/* Setting a kernel's arguments is not thread-safe: the GIL is held from the first one to the launch. */
static int opencl_launch(Queue *base, const KernelCall *launch) {
    void *queue = ((OpenClQueue *)base)->queue;
    int status = 0;
    uint32_t index = 0;
    for (; !status && index < launch->buffer_count; index++)
        status = driver.set_argument(launch->function, index, sizeof(void *), &launch->buffers[index]);
    if (!status && launch->scalar_bytes) {
        uint64_t scalars[(launch->scalar_bytes + 7) / 8];
        memset(scalars, 0, sizeof scalars);
        memcpy(scalars, launch->scalars, launch->scalar_bytes);
        status = driver.set_argument(launch->function, index, sizeof scalars, scalars);
    }
    if (status) return raise_status(base, "clSetKernelArg", status);

    size_t size[3], group[3];
    for (int axis = 0; axis < 3; axis++) {
        group[axis] = launch->shape[3 + axis];
        size[axis] = group[axis] * launch->shape[axis];
    }
    status = driver.launch(queue, launch->function, 3, NULL, size, group, 0, NULL, NULL);
    if (!status) status = driver.flush(queue);
    return status ? raise_status(base, "clEnqueueNDRangeKernel", status) : 0;
}

static int opencl_synchronize_idle(Queue *base) { return driver.finish(((OpenClQueue *)base)->queue); }

/* pyopencl's own copies return an event whose finalizer blocks. The caller keeps `host` alive. */
static PyObject *queue_transfer(OpenClQueue *self, PyObject *args) {
    unsigned long long buffer;
    Py_ssize_t offset;
    Py_buffer host;
    int to_host, status;
    if (!PyArg_ParseTuple(args, "Knw*p", &buffer, &offset, &host, &to_host)) return NULL;
    Transfer transfer = to_host ? driver.read : driver.write;
    Py_BEGIN_ALLOW_THREADS
    status = transfer(self->queue, (void *)(uintptr_t)buffer, false, (size_t)offset, (size_t)host.len,
                      host.buf, 0, NULL, NULL);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&host);
    return none_or_error(&self->base, to_host ? "clEnqueueReadBuffer" : "clEnqueueWriteBuffer", status);
}

static int query(void *event) {
    int32_t state = 0;
    int32_t status = driver.event_info(event, EXECUTION_STATUS, sizeof state, &state, NULL);
    return status ? status : state > 0 ? STILL_RUNNING : state;
}

static PyObject *queue_poll_event(OpenClQueue *self, PyObject *args) {
    unsigned long long address;
    double seconds;
    if (!PyArg_ParseTuple(args, "Kd", &address, &seconds)) return NULL;
    void *event = (void *)(uintptr_t)address;
    int status = poll_status(query, event, STILL_RUNNING, seconds, self->spin_seconds);
    if (status == STILL_RUNNING) Py_RETURN_FALSE;
    /* Some runtimes call a failed event complete, and own up only when it is waited for. */
    if (!status) status = driver.wait(1, &event);
    fflush(stdout); /* what kernels printed */
    return status ? none_or_error(&self->base, "clWaitForEvents", status) : Py_NewRef(Py_True);
}

static int opencl_query(Queue *Py_UNUSED(queue), void *event) { return query(event); }

static void opencl_release(void *event) { driver.release(event); }

static PyObject *queue_watch_event(Queue *self, PyObject *args) {
    unsigned long long address, ticket, token;
    PyObject *mailbox;
    if (!PyArg_ParseTuple(args, "KKO!K", &address, &ticket, &MailboxType, &mailbox, &token)) return NULL;
    void *event = (void *)(uintptr_t)address;
    driver.retain(event);
    return watch_event(self, event, ticket, mailbox, token);
}

static int queue_init(OpenClQueue *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *library;
    unsigned long long queue;
    if (!PyArg_ParseTuple(args, "sKd", &library, &queue, &self->spin_seconds)) return -1;
    if (!driver.release && load_symbols(library, calls, (void **)&driver) < 0) return -1;
    self->base.launch = opencl_launch;
    self->base.synchronize_idle = opencl_synchronize_idle;
    self->base.query = opencl_query;
    self->base.release = opencl_release;
    self->queue = (void *)(uintptr_t)queue;
    Py_INCREF(self);
    return 0;
}

PyTypeObject OpenClQueueType = {
    TYPE_HEAD(OpenClQueue),
    .tp_base = &QueueType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)queue_init,
    .tp_methods = (PyMethodDef[]){
        {"transfer", (PyCFunction)queue_transfer, METH_VARARGS, NULL},
        {"poll_event", (PyCFunction)queue_poll_event, METH_VARARGS, NULL},
        {"watch_event", (PyCFunction)queue_watch_event, METH_VARARGS, NULL},
        {0},
    },
};
