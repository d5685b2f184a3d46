/* The thread that reports when a driver's events have passed. It asks for their status, and naps in between.
 *
 * The drivers' own ways are worse. A CUDA host function never runs once the context has faulted, and sleeping on an
 * event takes a thread for each stream. NVIDIA's OpenCL calls back up to 20 ms late, from a thread that spins, and
 * PoCL never does for an event that fails. */
#include "native.h"

#include <errno.h>

#define STACK_BYTES (1 << 20)

/* A nap is a share of the time waited so far, within these bounds. */
#define NAP_SHARE 0.25
#define SHORTEST_NAP 40e-6
#define LONGEST_NAP 400e-6

static struct {
    pthread_mutex_t mutex;  /* guards the list and its queues' notices */
    pthread_mutex_t asking; /* held during a call of the driver */
    pthread_cond_t wanted;
    Queue *watched; /* those that have notices */
    bool is_started;
} watcher;

static int ask(Queue *queue, void *event) {
    pthread_mutex_unlock(&watcher.mutex);
    pthread_mutex_lock(&watcher.asking);
    int status = queue->query(queue, event);
    pthread_mutex_unlock(&watcher.asking);
    pthread_mutex_lock(&watcher.mutex);
    return status;
}

/* A queue runs in order, so only its earliest event need be asked about. */
static void look_at(Queue *queue) {
    for (Notice *first; (first = queue->notices.first);) {
        int status = ask(queue, first->event);
        if (status == STILL_RUNNING) {
            double now = monotonic_seconds(), nap = NAP_SHARE * (now - first->since);
            queue->next_look = now + Py_MAX(SHORTEST_NAP, Py_MIN(nap, LONGEST_NAP));
            return;
        }
        uint64_t passed = first->place;
        for (Notice *notice; (notice = take_notice(&queue->notices, passed));) {
            queue->release(notice->event);
            post_notice(notice, status);
        }
    }
}

static void *serve(void *Py_UNUSED(argument)) {
    pthread_mutex_lock(&watcher.mutex);
    for (;;) {
        /* Others only add to the front of the list, so the walk survives letting go of the mutex. */
        for (Queue *queue = watcher.watched; queue; queue = queue->next_watched) {
            if (queue->next_look <= monotonic_seconds()) look_at(queue);
        }
        double soonest = INFINITY;
        for (Queue **link = &watcher.watched, *queue; (queue = *link);) {
            if ((queue->is_watched = queue->notices.first)) {
                soonest = Py_MIN(soonest, queue->next_look);
                link = &queue->next_watched;
            } else {
                *link = queue->next_watched;
            }
        }
        if (watcher.watched) {
            struct timespec end = time_after(Py_MAX(soonest - monotonic_seconds(), 0));
            pthread_cond_timedwait(&watcher.wanted, &watcher.mutex, &end);
        } else {
            pthread_cond_wait(&watcher.wanted, &watcher.mutex);
        }
    }
    return NULL;
}

static void start_afresh(void) {
    pthread_mutex_init(&watcher.mutex, NULL);
    pthread_mutex_init(&watcher.asking, NULL);
    pthread_cond_init(&watcher.wanted, NULL);
    watcher.watched = NULL;
    watcher.is_started = false;
}

/* A driver must not be asked anything while it is torn down. Its own handlers are older, and so run later. */
static void stop_asking(void) { pthread_mutex_lock(&watcher.asking); }

static int start_watcher(void) {
    static bool has_handlers;
    if (!has_handlers) {
        start_afresh();
        pthread_atfork(NULL, NULL, start_afresh);
        atexit(stop_asking);
        has_handlers = true;
    }
    watcher.is_started = !(errno = start_thread(serve, NULL, STACK_BYTES));
    return watcher.is_started ? 0 : (PyErr_SetFromErrno(PyExc_OSError), -1);
}

PyObject *watch_event(Queue *queue, void *event, uint64_t ticket, PyObject *mailbox, uint64_t token) {
    Notice *notice = watcher.is_started || start_watcher() == 0 ? new_notice(mailbox, token, ticket) : NULL;
    if (!notice) return queue->release(event), NULL;
    notice->event = event;
    notice->since = monotonic_seconds();

    pthread_mutex_lock(&watcher.mutex);
    add_notice(&queue->notices, notice);
    if (queue->notices.first == notice) queue->next_look = notice->since + SHORTEST_NAP;
    if (!queue->is_watched) {
        queue->is_watched = true;
        queue->next_watched = watcher.watched;
        watcher.watched = queue;
    }
    pthread_mutex_unlock(&watcher.mutex);
    pthread_cond_signal(&watcher.wanted);
    Py_RETURN_NONE;
}
