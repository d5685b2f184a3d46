/* Keeps pending graphs small, by running the oldest part of one that has grown too large.
 *
 * Such a graph is mostly a loop's body, many times over, and each part that differs from the others costs a
 * kernel. So a part ends where the least must be stored, which is at the end of a turn, and then so that the next
 * part begins as this one did. That depends on the graph alone, so a program is cut alike in every run. */
#include "warm.h"

/* A graph is too large once it has more items than this, or once the arrays that it alone keeps alive
 * pass MOST_ORPHAN_BYTES and ORPHAN_RATIO times the largest of them. */
#define MOST_ITEMS 224

/* Shared nodes make a weight grow exponentially, so a graph of small arrays is counted only once it is this
 * much deeper. */
#define COUNT_EVERY 8

/* A part has at most this many items, and more than half as many. */
#define PART_ITEMS 176

/* The nodes that are compared to tell whether two parts begin alike. */
#define COMPARED 16

/* Storing a node costs as much as this many elements do, besides its own. */
#define STORE_ELEMENTS 1024

static uint64_t visit = UINT64_MAX / 2; /* apart from the visits of `flatten` */

/* Besides its operands. A short reduction is unrolled, and so counts twice for each element. */
static Py_ssize_t own_items(Node *node) {
    if (!is_reduction(node->op)) return steps_of(node->op);
    Py_ssize_t length = element_count(((Operand *)AT(node->args, 0))->shape) / Py_MAX(element_count(node->shape), 1);
    return length <= FOLD_LIMIT ? Py_MAX(2 * length, 1) : 1;
}

typedef enum { FITS, TOO_MANY_ITEMS, TOO_MANY_BYTES } Verdict;

/* Counts the graph exactly, and corrects the node's weight if the graph may go on growing. */
static Verdict measure(Node *root, bool *exposed) {
    Node *found[MOST_ITEMS + 1];
    Py_ssize_t nodes = 1, items = own_items(root), bytes = 0, orphaned = 0, largest = 0;
    (found[0] = root)->visit = ++visit;
    for (Py_ssize_t next = 0; next < nodes; next++) {
        Node *node = found[next];
        *exposed |= node->exposed;
        bytes += node->nbytes;
        orphaned += node->owner ? 0 : node->nbytes;
        largest = Py_MAX(largest, node->owner ? 0 : node->nbytes);
        EACH(i, node->args) {
            PyObject *arg = AT(node->args, i);
            Node *source = source_of(arg);
            bool fresh = source && source->visit != visit;
            items += ((PyObject *)source != arg) + (fresh ? own_items(source) : 0);
            if (items > MOST_ITEMS) return TOO_MANY_ITEMS;
            if (fresh) (found[nodes++] = source)->visit = visit;
        }
    }
    for (Py_ssize_t i = 0; i < nodes && !*exposed && bytes < WEIGHT_BYTES; i++) found[i]->uncounted = 0;
    root->weight = *exposed ? HEAVY : items + bytes / WEIGHT_BYTES;
    return orphaned > Py_MAX(MOST_ORPHAN_BYTES, ORPHAN_RATIO * largest) ? TOO_MANY_BYTES : FITS;
}

int bound(Node *node) {
    bool exposed = false;
    Verdict verdict = node->weight > HEAVY && node->uncounted > COUNT_EVERY ? measure(node, &exposed) : FITS;
    for (; verdict == TOO_MANY_ITEMS; verdict = measure(node, &exposed)) {
        if (status_of(PyObject_CallOneArg(settings.run_oldest, (PyObject *)node)) < 0) return -1;
        exposed = false;
    }
    bool too_large = verdict == TOO_MANY_BYTES;
    if ((too_large || exposed) && status_of(PyObject_CallFunction(settings.cut, "Oii", node, too_large, exposed)) < 0)
        return -1;
    return is_recording() ? 0 : bound_orphans();
}

/* ---- Choosing the part ---- */

/* A pending node, in an order in which the graph could be computed. */
typedef struct {
    Node *node;
    Py_ssize_t last_reader; /* its place in that order */
    double freed;           /* the cost of storing those whose last reader this is */
} Place;

static Node *pending_operand(Node *node, Py_ssize_t i) {
    Node *source = source_of(AT(node->args, i));
    return source && is_pending(source) ? source : NULL;
}

/* Adds the pending nodes of the graph to the list. */
static int collect(Node *node, PyObject *nodes) {
    node->visit = visit;
    EACH(i, node->args) {
        Node *source = pending_operand(node, i);
        if (source && source->visit != visit && collect(source, nodes) < 0) return -1;
    }
    return PyList_Append(nodes, (PyObject *)node);
}

static int by_birth(const void *a, const void *b) { return (*(Node **)a)->birth < (*(Node **)b)->birth ? -1 : 1; }

/* Numbers the node with its place, after those of its operands that have none yet. */
static void put_in_order(Node *node, Place *order, Py_ssize_t *placed) {
    if (node->visit == visit) return;
    EACH(i, node->args) if (pending_operand(node, i)) put_in_order(pending_operand(node, i), order, placed);
    EACH(i, node->args) if (pending_operand(node, i)) order[pending_operand(node, i)->number].last_reader = *placed;
    node->visit = visit;
    node->number = *placed;
    order[(*placed)++] = (Place){node, PY_SSIZE_T_MAX, 0};
}

/* How many nodes the oldest part has. */
static Py_ssize_t part_length(Place *order, Py_ssize_t count) {
    Py_ssize_t best = 1, best_likeness = 0, items = 0;
    double least = INFINITY, stored = 0;
    for (Py_ssize_t length = 1; length < count; length++) {
        Place *last = &order[length - 1];
        items += own_items(last->node);
        EACH(i, last->node->args) {
            PyObject *arg = AT(last->node->args, i);
            Node *source = source_of(arg);
            items += (PyObject *)source != arg;
            if (source && source->visit != visit) items++, source->visit = visit; /* it is in memory */
        }
        if (items > PART_ITEMS) break;
        double cost = (double)element_count(last->node->shape) + STORE_ELEMENTS;
        order[last->last_reader].freed += cost;
        stored += cost - last->freed;
        if (2 * items <= PART_ITEMS) best = length;
        if (2 * items <= PART_ITEMS || stored > least) continue;

        Py_ssize_t likeness = 0, most = Py_MIN(COMPARED, count - length);
        while (likeness < most && order[likeness].node->op == order[length + likeness].node->op) likeness++;
        if (stored < least || likeness >= best_likeness) best = length, best_likeness = likeness, least = stored;
    }
    return best;
}

/* Whether it has been computed before, and is needed by something that has not. */
static bool is_left_over(Node *node) {
    bool is_needed = false;
    for (Link *link = node->seen == epoch ? node->readers : NULL; link && !is_needed; link = link->next)
        is_needed = link->reader->seen != epoch;
    return is_needed && !is_copy(node);
}

/* What is left over from earlier kernels goes first and alone. In a backward pass that is a part of the forward
 * one, whose ends would otherwise fall on ever different places of the backward parts. */
static int choose(Place *order, Py_ssize_t count, PyObject *nodes) {
    for (Py_ssize_t i = 0; i < count - 1; i++) {
        if (is_left_over(order[i].node) && PyList_Append(nodes, (PyObject *)order[i].node) < 0) return -1;
    }
    Py_ssize_t length = PyList_GET_SIZE(nodes) ? 0 : part_length(order, count);
    for (Py_ssize_t i = length; i--;) {
        Node *node = order[i].node;
        /* What the user holds at such a point is most likely the state of a loop. */
        bool is_state = node->owner && !is_copy(node) && is_same_shape(node->shape, order[length - 1].node->shape);
        if ((order[i].last_reader >= length || is_state) && PyList_Append(nodes, (PyObject *)node) < 0) return -1;
    }
    return 0;
}

static PyObject *oldest_part(Node *root) {
    OWNED PyObject *graph = PyList_New(0), *part = graph ? PyList_New(0) : NULL;
    if (!part || !is_pending(root)) return Py_XNewRef(part);
    visit++;
    if (collect(root, graph) < 0) return NULL;
    Place *order = PyMem_New(Place, (size_t)PyList_GET_SIZE(graph));
    if (!order) return PyErr_NoMemory();

    /* The program's own order, but that a copy waits for its reader: a gradient's were all made long before. */
    qsort(PySequence_Fast_ITEMS(graph), (size_t)PyList_GET_SIZE(graph), sizeof(Node *), by_birth);
    Py_ssize_t placed = 0;
    visit++;
    EACH(i, graph) if (!is_copy((Node *)AT(graph, i))) put_in_order((Node *)AT(graph, i), order, &placed);
    put_in_order(root, order, &placed);
    int status = choose(order, placed, part);
    PyMem_Free(order);
    if (status < 0) return NULL;

    /* What is left over may have a long graph behind it, once `fs.checkpoint` has taken an operand's memory. */
    bool exposed = false;
    for (Py_ssize_t i = 0; placed > MOST_ITEMS && i < PyList_GET_SIZE(part); i++) {
        Node *node = (Node *)AT(part, i);
        if (measure(node, &exposed) == TOO_MANY_ITEMS) return oldest_part(node);
    }
    return Py_NewRef(part);
}

FUNCTION(oldest_part) { return TAKES(&NodeType) ? oldest_part((Node *)args[0]) : NULL; }
