/* Orphans are stored nodes that only pending expressions keep alive, such as the batch behind an unread loss.
 *
 * `cuts.c` bounds them for each graph. This bounds them for all graphs together: whenever they have grown,
 * the arrays run that are much smaller than the orphans behind them. Any other would free little by running,
 * and lose its chance to fuse. A value that is saved for a gradient is of that kind. */
#include "warm.h"

/* The newest belong to the expression that is being written. */
#define SPARED 2

static Link *orphans; /* newest first */
static Py_ssize_t bytes;
static Py_ssize_t least_bytes; /* since the last look */

void note_orphan(Node *node) {
    if (node->as_orphan.previous || node->owner || is_pending(node) || node->recorded || !node->readers) return;
    attach(&node->as_orphan, &orphans, node);
    bytes += node->nbytes;
}

void forget_orphan(Node *node) {
    if (!node->as_orphan.previous) return;
    detach(&node->as_orphan);
    bytes -= node->nbytes;
    least_bytes = Py_MIN(least_bytes, bytes);
}

static double bytes_once_stored(Node *node) {
    OWNED PyObject *itemsize = PyObject_GetAttr(node->dtype, names.itemsize);
    double size = itemsize ? PyLong_AsDouble(itemsize) : 0;
    EACH(axis, node->shape) size *= PyFloat_AsDouble(AT(node->shape, axis));
    return size;
}

/* The nearest held readers must all run to free the orphan. Each is credited with the ratio of its bytes to
 * theirs, and joins `worthy` once its credit is enough. `credited` lists those that have any. */
static int credit_readers(Node *orphan, PyObject *credited, PyObject *worthy) {
    static uint64_t visit = UINT64_MAX / 4 * 3; /* apart from the visits of the other walks */
    visit++;
    OWNED PyObject *found = Py_BuildValue("[O]", orphan);
    if (!found) return -1;
    double cost = 0, most = (double)orphan->nbytes * ORPHAN_RATIO;
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && cost <= most && i < PyList_GET_SIZE(found); i++) {
        Node *node = (Node *)PyList_GET_ITEM(found, i);
        Link *link = node->owner ? NULL : node->readers;
        if (!link) cost += node->owner && !node->recorded ? bytes_once_stored(node) : INFINITY;
        for (; link && status == 0; link = link->next) {
            if (link->reader->visit != visit) status = PyList_Append(found, (PyObject *)link->reader);
            link->reader->visit = visit;
        }
    }
    for (Py_ssize_t i = 1; status == 0 && 0 < cost && cost <= most && i < PyList_GET_SIZE(found); i++) {
        Node *node = (Node *)PyList_GET_ITEM(found, i);
        if (!node->owner || node->credit >= ORPHAN_RATIO) continue;
        if (node->credit == 0) status = PyList_Append(credited, (PyObject *)node);
        node->credit += (double)orphan->nbytes / cost;
        if (status == 0 && node->credit >= ORPHAN_RATIO) status = PyList_Append(worthy, (PyObject *)node);
    }
    return PyErr_Occurred() ? -1 : 0;
}

int bound_orphans(void) {
    if (bytes - least_bytes <= Py_MAX(MOST_ORPHAN_BYTES, least_bytes / 4)) return 0;
    Py_ssize_t before = least_bytes;
    least_bytes = bytes;

    int collecting = PyGC_Disable(); /* a finalizer could change the lists */
    OWNED PyObject *credited = PyList_New(0), *worthy = PyList_New(0);
    int status = credited && worthy ? 0 : -1;
    Py_ssize_t age = 0;
    for (Link *link = orphans; link && status == 0; link = link->next) {
        if (++age > SPARED) status = credit_readers(link->reader, credited, worthy);
    }
    if (credited) EACH(i, credited) ((Node *)AT(credited, i))->credit = 0;
    if (collecting) PyGC_Enable();

    if (status == 0 && PyList_GET_SIZE(worthy)) status = status_of(PyObject_CallOneArg(settings.run_early, worthy));
    if (status < 0) least_bytes = Py_MIN(least_bytes, before); /* a caller that begins again must look again */
    return status;
}
