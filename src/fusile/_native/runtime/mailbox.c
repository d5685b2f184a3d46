/* How native code tells Python that something has finished: it stores a status and writes one byte
 * to a pipe that an event loop watches.
 *
 * The pipe belongs jointly to the Mailbox and to the notices that are still out, so a completion that
 * arrives after its loop has closed writes to an open descriptor, and the last owner closes it. */
#include "native.h"

#include <fcntl.h>
#include <unistd.h>

struct Inbox {
    atomic_long owners;
    _Atomic(Notice *) posted; /* newest first */
    int pipe[2];
};

typedef struct {
    PyObject_HEAD
    Inbox *inbox;
} Mailbox;

static void release(Inbox *inbox) {
    if (atomic_fetch_sub(&inbox->owners, 1) > 1) return;
    for (Notice *notice = inbox->posted, *next; notice; notice = next) {
        next = notice->next;
        free(notice);
    }
    close(inbox->pipe[0]);
    close(inbox->pipe[1]);
    free(inbox);
}

Notice *new_notice(PyObject *mailbox, uint64_t token, uint64_t place) {
    Notice *notice = malloc(sizeof(Notice));
    if (!notice) return (Notice *)PyErr_NoMemory();
    *notice = (Notice){.inbox = ((Mailbox *)mailbox)->inbox, .token = token, .place = place};
    atomic_fetch_add(&notice->inbox->owners, 1);
    return notice;
}

void post_notice(Notice *notice, int status) {
    Inbox *inbox = notice->inbox;
    Notice *before = atomic_load(&inbox->posted);
    notice->status = status;
    do notice->next = before;
    while (!atomic_compare_exchange_weak(&inbox->posted, &before, notice));
    /* One byte announces the whole list. If the pipe is full, the reader is about to wake anyway. */
    if (!before) (void)!write(inbox->pipe[1], "", 1);
    release(inbox);
}

void add_notice(Notices *notices, Notice *notice) {
    bool in_order = notices->first && notices->last->place <= notice->place;
    Notice **link = in_order ? &notices->last->next : &notices->first;
    while (*link && (*link)->place <= notice->place) link = &(*link)->next;
    notice->next = *link;
    *link = notice;
    if (!notice->next) notices->last = notice;
}

Notice *take_notice(Notices *notices, uint64_t reached) {
    Notice *first = notices->first;
    if (!first || first->place > reached) return NULL;
    notices->first = first->next;
    return first;
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    Inbox *inbox = calloc(1, sizeof(Inbox));
    if (!inbox) return PyErr_NoMemory();
    if (pipe(inbox->pipe) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        free(inbox);
        return NULL;
    }
    for (int end = 0; end < 2; end++) {
        fcntl(inbox->pipe[end], F_SETFL, O_NONBLOCK);
        fcntl(inbox->pipe[end], F_SETFD, FD_CLOEXEC);
    }
    inbox->owners = 1;
    Mailbox *self = PyObject_New(Mailbox, type);
    if (self) self->inbox = inbox;
    else release(inbox);
    return (PyObject *)self;
}

static void mailbox_dealloc(Mailbox *self) {
    release(self->inbox);
    PyObject_Free(self);
}

static PyObject *mailbox_fileno(Mailbox *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->inbox->pipe[0]);
}

static PyObject *mailbox_post(PyObject *self, PyObject *args) {
    unsigned long long token;
    Notice *notice = PyArg_ParseTuple(args, "K", &token) ? new_notice(self, token, 0) : NULL;
    if (!notice) return NULL;
    post_notice(notice, 0);
    Py_RETURN_NONE;
}

static PyObject *mailbox_take(Mailbox *self, PyObject *Py_UNUSED(args)) {
    /* The pipe is emptied before the list: the other order could swallow a later notice's byte. */
    char bytes[64];
    (void)!read(self->inbox->pipe[0], bytes, sizeof bytes);

    PyObject *taken = PyList_New(0);
    for (Notice *notice = atomic_exchange(&self->inbox->posted, NULL), *next; notice; notice = next) {
        next = notice->next;
        unsigned long long token = notice->token;
        OWNED PyObject *pair = taken ? Py_BuildValue("Ki", token, notice->status) : NULL;
        if (!pair || PyList_Append(taken, pair) < 0) Py_CLEAR(taken);
        free(notice);
    }
    if (taken) PyList_Reverse(taken);
    return taken;
}

PyTypeObject MailboxType = {
    TYPE_HEAD(Mailbox),
    .tp_new = mailbox_new,
    .tp_dealloc = (destructor)mailbox_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"fileno", (PyCFunction)mailbox_fileno, METH_NOARGS, NULL},
        {"post", mailbox_post, METH_VARARGS, NULL},
        {"take", (PyCFunction)mailbox_take, METH_NOARGS, NULL},
        {0},
    },
};
