/* Changing memory. A write is launched at once, after whatever still expects the old contents. */
#include "warm.h"

/* The nearest readers that somebody holds; those in between go when they do. `spare` is left out of them. */
static PyObject *readers_to_save(Node *node, Node *spare, bool *reaches_spare, bool *is_plain) {
    static uint64_t visit = UINT64_MAX / 8 * 7; /* apart from the visits of the other walks */
    int collecting = PyGC_Disable();            /* a finalizer could change the lists */
    OWNED PyObject *found = Py_BuildValue("[O]", node);
    PyObject *held = found ? PyList_New(0) : NULL;
    node->visit = ++visit;
    for (Py_ssize_t i = 0; held && i < PyList_GET_SIZE(found); i++) {
        Node *reader = (Node *)PyList_GET_ITEM(found, i);
        Link *link = i && reader->owner ? NULL : reader->readers;
        Py_ssize_t first = PyList_GET_SIZE(found);
        *reaches_spare |= reader == spare;
        if (i && !link && reader != spare) {
            *is_plain &= !reader->author && !reader->recorded;
            if (PyList_Append(held, (PyObject *)reader) < 0) Py_CLEAR(held);
        }
        for (; held && link; link = link->next) {
            if (link->reader->visit != visit && PyList_Append(found, (PyObject *)link->reader) < 0) Py_CLEAR(held);
            link->reader->visit = visit;
        }
        PyObject **items = PySequence_Fast_ITEMS(found); /* the oldest go first */
        for (Py_ssize_t last = PyList_GET_SIZE(found) - 1; first < last; first++, last--) {
            PyObject *newer = items[first];
            items[first] = items[last], items[last] = newer;
        }
    }
    if (collecting) PyGC_Enable();
    return held;
}

/* Returns 1 if `spare` is a reader too, and has been left pending. */
int save_readers(Node *node, Node *spare) {
    if (!node->readers) return 0;
    bool reaches_spare = false, is_plain = true;
    OWNED PyObject *held = readers_to_save(node, spare, &reaches_spare, &is_plain);
    if (!held) return -1;
    if (!PyList_GET_SIZE(held) || (is_plain && evaluate(held) == 0)) return reaches_spare;
    if (is_plain && !PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear();
    return status_of(PyObject_CallOneArg(settings.save_carefully, held)) < 0 ? -1 : reaches_spare;
}

FUNCTION(save_readers) {
    return TAKES(&NodeType) && save_readers((Node *)args[0], NULL) >= 0 ? Py_NewRef(Py_None) : NULL;
}

/* Launches a root that changes memory. It is no reader of its operands, or a later write might run it again. */
static int run_root(Node *target, PyObject *op, PyObject *args, PyObject *shape) {
    commit();
    if (is_recording() && status_of(PyObject_CallOneArg(settings.touch, args)) < 0) return -1;
    OWNED PyObject *nothing = PyTuple_New(0);
    OWNED PyObject *root = (PyObject *)new_node(target->engine, op, nothing, target->dtype, shape);
    if (!root || define((Node *)root, op, args, false) < 0) return -1;
    OWNED PyObject *flat = flatten(&root, 1, FOR_EFFECT);
    return flat ? run_graph((Flat *)flat) : -1;
}

static int effect_locked(PyObject *op, Node *target, PyObject *shape, PyObject *operands) {
    bool is_unusual = is_recording() || target->exposed || target->whole;
    EACH(i, operands) is_unusual |= is_member(AT(operands, i));
    OWNED PyObject *args =
        is_unusual ? PyObject_CallFunctionObjArgs(settings.prepare_effect, op, target, shape, operands, NULL)
                   : Py_NewRef(operands);
    if (!args || args == Py_None) return args ? 0 : -1;
    if (!is_unusual && (evaluate_one(target) < 0 || save_readers(target, NULL) < 0 || note_write(target) < 0))
        return -1;
    return run_root(target, op, args, shape);
}

/* The arguments are an operation, its target, a shape, and the operands. */
FUNCTION(run_effect) {
    if (count < 3) return PyErr_Format(PyExc_TypeError, "expected an operation, a node and a shape");
    for (Py_ssize_t i = 3; i < count; i++) {
        if (!is_operand(args[i])) return NULL;
    }
    OWNED PyObject *op = has_type(args[1], &NodeType) && has_type(args[2], &PyTuple_Type) ? interned(args[0]) : NULL;
    OWNED PyObject *operands = op ? PyTuple_New(count - 3) : NULL;
    if (!operands || lock_graph() < 0) return NULL;
    EACH(i, operands) PyTuple_SET_ITEM(operands, i, Py_NewRef(args[3 + i]));
    return unlock_graph(effect_locked(op, (Node *)args[1], args[2], operands)) < 0 ? NULL : Py_NewRef(Py_None);
}

/* A window like `target` on new memory. The pending base's old value is inlined where it is read, and never stored. */
static PyObject *fresh_window(View *target) {
    Node *base = target->base;
    OWNED PyObject *itemsize = PyObject_GetAttr(base->dtype, names.itemsize);
    Lane *lane = itemsize ? current_lane((Core *)base->engine) : NULL;
    if (!lane) return NULL;
    base->seen = 0;
    OWNED PyObject *memory = allocate_on(lane, (size_t)(element_count(base->shape) * index_of(itemsize)), NULL);
    if (!memory) return NULL;
    OWNED PyObject *nothing = PyTuple_New(0);
    OWNED PyObject *fresh = (PyObject *)new_node(base->engine, settings.STORED, nothing, base->dtype, base->shape);
    if (!fresh || settle((Node *)fresh, memory) < 0) return NULL;
    return new_view((Node *)fresh, target->shape, target->strides, target->offset);
}

/* The value need not be saved if only this write wants it, nor if it is about to equal the target: in
 * `x[...] = x * 2` the caller still holds the product, which can then be read from x. */
static bool is_last_use(Node *value, View *target) {
    if (!Py_IS_TYPE(value, &NodeType) || value->readers) return false;
    return !value->owner ||
           (value->dtype == target->dtype && !value->author && is_same_shape(value->shape, target->shape));
}

static int write_locked(View *target, PyObject *given) {
    Node *base = target->base;
    bool is_unusual = is_recording() || base->exposed;
    OWNED PyObject *value =
        is_unusual ? PyObject_CallFunctionObjArgs(settings.prepare_write, base, given, NULL) : Py_NewRef(given);
    if (!value) return -1;
    PyObject *kind = (PyObject *)Py_TYPE(base->op);
    bool needs_memory = (kind == settings.Procedure || kind == settings.Sibling) && base->readers;
    if ((needs_memory || element_count(target->shape) != element_count(base->shape)) && evaluate_one(base) < 0)
        return -1;
    if (source_of(value) == base) { /* if the two overlap, the planner needs a node that it can store first */
        Py_SETREF(value, unbounded_copy_of(value));
        if (!value) return -1;
    }

    int is_stale = save_readers(base, is_last_use((Node *)value, target) ? (Node *)value : NULL);
    if (is_stale < 0 || note_write(base) < 0) return -1;
    OWNED PyObject *destination = is_pending(base) ? fresh_window(target) : Py_NewRef(target);
    OWNED PyObject *args = destination ? PyTuple_Pack(2, destination, value) : NULL;
    Node *written = args ? source_of(destination) : NULL, *stale = (Node *)value;
    if (!args || run_root(written, settings.WRITE, args, target->shape) < 0) return -1;
    if (written != base && settle(base, written->memory) < 0) return -1;
    if (!is_stale || !is_pending(stale) || !stale->owner) return 0;

    OWNED PyObject *copy = copying(stale->dtype), *source = copy ? PyTuple_Pack(1, target) : NULL;
    if (!source || define(stale, copy, source, true) < 0) return -1;
    return base->exposed ? evaluate_one(stale) : 0;
}

static PyObject *write_pair(void *context) {
    PyObject **pair = context;
    return write_locked((View *)pair[0], pair[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

int write_window(View *target, PyObject *value) {
    if (log_of(target->base->engine)) return status_of(PyObject_CallMethodNoArgs(target->base->engine, names.refuse));
    if (is_empty(target->shape)) return 0;
    if (target->base->whole || is_member(value))
        return status_of(PyObject_CallFunctionObjArgs(settings.write_members, target, value, NULL));
    return status_of(with_graph_locked(write_pair, (PyObject *[]){(PyObject *)target, value}));
}

FUNCTION(write) {
    if (!TAKES(&ViewType, ANYTHING) || !is_operand(args[1])) return NULL;
    return write_window((View *)args[0], args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}
