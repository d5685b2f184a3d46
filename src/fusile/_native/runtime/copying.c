/* A large copy within the host's memory, shared out among threads: one core has a fraction of the bandwidth.
 *
 * The CPU device's pool will not do, since its kernels may keep every thread for any time. The caller takes pieces
 * too, and so never waits for a helper to wake. */
#include "native.h"

#include <sched.h>

#define PIECE_BYTES (256 << 10)
#define STACK_BYTES (256 << 10)

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t wanted;
    char *to, *from;
    size_t left;
    _Atomic size_t unfinished;
    long helpers;
} copy;

/* With the mutex held. */
static void take_pieces(void) {
    while (copy.left) {
        size_t nbytes = Py_MIN(copy.left, PIECE_BYTES);
        char *to = copy.to, *from = copy.from;
        copy.to += nbytes, copy.from += nbytes, copy.left -= nbytes;
        pthread_mutex_unlock(&copy.mutex);
        memcpy(to, from, nbytes);
        copy.unfinished -= nbytes;
        pthread_mutex_lock(&copy.mutex);
    }
}

static void *help(void *Py_UNUSED(argument)) {
    pthread_mutex_lock(&copy.mutex);
    for (;; pthread_cond_wait(&copy.wanted, &copy.mutex)) take_pieces();
    return NULL;
}

static void share_out(char *to, char *from, size_t nbytes) {
    pthread_mutex_lock(&copy.mutex);
    copy.to = to, copy.from = from, copy.unfinished = copy.left = nbytes;
    pthread_cond_broadcast(&copy.wanted);
    take_pieces();
    pthread_mutex_unlock(&copy.mutex);
    while (copy.unfinished) sched_yield();
}

static bool is_taken; /* by a caller. The GIL guards it */

static void start_afresh(void) {
    pthread_mutex_init(&copy.mutex, NULL);
    pthread_cond_init(&copy.wanted, NULL);
    copy.left = copy.helpers = is_taken = 0;
}

static void start_helpers(long count) {
    static bool is_ready;
    if (!is_ready) start_afresh(), pthread_atfork(NULL, NULL, start_afresh);
    is_ready = true;
    while (copy.helpers < count && !start_thread(help, NULL, STACK_BYTES)) copy.helpers++;
}

PyObject *copy_in_parallel(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer to, from;
    long threads;
    if (!PyArg_ParseTuple(args, "w*y*l", &to, &from, &threads)) return NULL;
    size_t nbytes = (size_t)Py_MIN(to.len, from.len);
    start_helpers(threads - 1);
    bool has_helpers = !is_taken;
    is_taken = true;
    Py_BEGIN_ALLOW_THREADS
    if (has_helpers) share_out(to.buf, from.buf, nbytes);
    else memcpy(to.buf, from.buf, nbytes);
    Py_END_ALLOW_THREADS
    if (has_helpers) is_taken = false;
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    Py_RETURN_NONE;
}
