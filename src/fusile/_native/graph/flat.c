/* Flattens a graph into a key and its arguments. `flat.py` has the format. */
#include "warm.h"

/* A view of a pending node has its offset in the key, so a loop over the rows of a copy that stayed pending
 * would make a plan for each. */
#define MOST_SLICINGS 8

static uint64_t visit;

/* The numbers of the key that is being made. As Python tuples they took a third of a small launch's time. */
static struct {
    Py_ssize_t *at, count, room;
} words;

static int put(Py_ssize_t word) {
    if (words.count == words.room) {
        Py_ssize_t room = 2 * words.room + 256, *grown = PyMem_Realloc(words.at, (size_t)room * sizeof word);
        if (!grown) return PyErr_NoMemory(), -1;
        words.at = grown;
        words.room = room;
    }
    words.at[words.count++] = word;
    return 0;
}

static int put_each(PyObject *integers) {
    EACH(i, integers) {
        PyObject *integer = AT(integers, i);
        Py_ssize_t word = PyLong_Check(integer) ? PyLong_AsSsize_t(integer) : PyNumber_AsSsize_t(integer, NULL);
        if ((word == -1 && PyErr_Occurred()) || put(word) < 0) return -1;
    }
    return 0;
}

static Py_ssize_t number_of(Flat *flat, PyObject *item) {
    Operand *operand = (Operand *)item;
    if (operand->visit != visit) {
        operand->visit = visit;
        operand->number = PyList_GET_SIZE(flat->items);
        if (PyList_Append(flat->items, item) < 0) return -1;
    }
    return operand->number;
}

static int put_operands(Flat *flat, PyObject *const *operands, Py_ssize_t count) {
    int status = put(count);
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        Py_ssize_t number = number_of(flat, operands[i]);
        status = number < 0 ? -1 : put(number);
    }
    return status;
}

static int put_window(Flat *flat, View *view) {
    Py_ssize_t offset = PyLong_AsSsize_t(view->offset);
    if (!is_pending(view->base)) {
        OWNED PyObject *high_bits = PyLong_FromSsize_t(offset & ~ALIGNMENT_BITS);
        if (!high_bits || PyList_Append(flat->values, high_bits) < 0) return -1;
        offset &= ALIGNMENT_BITS;
    } else if (offset && view->base->visit != visit && view->base->slicings <= MOST_SLICINGS) {
        view->base->slicings++;
    }
    return put_each(view->strides) < 0 ? -1 : put(offset);
}

/* A procedure runs once, so its other results join the graph, wanted or not. */
static int add_siblings(Flat *flat, Node *procedure) {
    for (Link *link = procedure->readers; link; link = link->next) {
        bool is_sibling = (PyObject *)Py_TYPE(link->reader->op) == settings.Sibling;
        if (is_sibling && number_of(flat, (PyObject *)link->reader) < 0) return -1;
    }
    return 0;
}

static int describe(Flat *flat, PyObject *item) {
    Operand *operand = (Operand *)item;
    if (put((Py_ssize_t)operand->dtype) < 0 || put(PyTuple_GET_SIZE(operand->shape)) < 0 || put_each(operand->shape) < 0)
        return -1;
    if (Py_IS_TYPE(item, &NodeType)) {
        PyObject *args = ((Node *)item)->args;
        if ((PyObject *)Py_TYPE(((Node *)item)->op) == settings.Procedure && add_siblings(flat, (Node *)item) < 0) return -1;
        return put_operands(flat, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args));
    }
    if (Py_IS_TYPE(item, &ConstantType)) {
        Constant *constant = (Constant *)item;
        if (PyList_Append(flat->values, constant->real) < 0) return -1;
        if (constant->imag && PyList_Append(flat->values, constant->imag) < 0) return -1;
        return put_operands(flat, NULL, 0);
    }
    if (Py_IS_TYPE(item, &ViewType) && put_window(flat, (View *)item) < 0) return -1;
    return put_operands(flat, (PyObject *[]){(PyObject *)operand->base}, 1);
}

static PyObject *op_of(PyObject *item) {
    if (Py_IS_TYPE(item, &NodeType)) return ((Node *)item)->op;
    return Py_IS_TYPE(item, &ViewType) ? settings.VIEW : Py_IS_TYPE(item, &TableType) ? settings.TABLE : settings.CONSTANT;
}

static PyObject *new_key(Flat *flat) {
    PyObject *numbers = PyBytes_FromStringAndSize((char *)words.at, words.count * (Py_ssize_t)sizeof *words.at);
    PyObject *key = numbers ? PyTuple_New(2 + PyList_GET_SIZE(flat->items)) : NULL;
    if (!key) return Py_XDECREF(numbers), NULL;
    PyTuple_SET_ITEM(key, 0, Py_NewRef(flat->engine));
    PyTuple_SET_ITEM(key, 1, numbers);
    EACH(i, flat->items) PyTuple_SET_ITEM(key, 2 + i, Py_NewRef(op_of(AT(flat->items, i))));
    return key;
}

/* Whether a node that was computed before, or is a reduction, may be wanted again outside this graph. */
static bool is_worth_storing(Node *node) {
    if (!is_pending(node) || (is_copy(node) && node->slicings <= MOST_SLICINGS)) return false;
    if (node->seen != epoch && (PyObject *)Py_TYPE(node->op) != settings.Reduction) return false;
    bool wanted = node->owner != NULL;
    for (Link *link = node->readers; link && !wanted; link = link->next) wanted = link->reader->visit != visit;
    return wanted;
}

static int walk(Flat *flat, PyObject *nodes) {
    visit++;
    words.count = 0;
    Py_ssize_t most = PyLong_AsSsize_t(settings.most_roots);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(nodes) && PyList_GET_SIZE(flat->items) < most; i++) {
        Node *node = (Node *)PyList_GET_ITEM(nodes, i);
        if (!has_type((PyObject *)node, &NodeType)) return -1;
        if (is_pending(node) && node->engine == flat->engine && number_of(flat, (PyObject *)node) < 0) return -1;
    }
    Py_ssize_t roots = PyList_GET_SIZE(flat->items);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(flat->items); i++) { /* it grows meanwhile */
        if (describe(flat, PyList_GET_ITEM(flat->items, i)) < 0) return -1;
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(flat->items); i++) {
        PyObject *item = PyList_GET_ITEM(flat->items, i);
        bool keep = i < roots || (Py_IS_TYPE(item, &NodeType) && is_worth_storing((Node *)item));
        if (keep && put(i) < 0) return -1;
    }
    return (flat->key = new_key(flat)) ? 0 : -1;
}

/* The graph of the first pending nodes that share a device, or None if no node is pending. */
PyObject *flatten(PyObject *nodes) {
    if (!has_type(nodes, &PyList_Type)) return NULL;
    Node *first = NULL;
    for (Py_ssize_t i = 0; !first && i < PyList_GET_SIZE(nodes); i++) {
        PyObject *node = PyList_GET_ITEM(nodes, i);
        if (!has_type(node, &NodeType)) return NULL;
        if (is_pending((Node *)node)) first = (Node *)node;
    }
    if (!first) Py_RETURN_NONE;

    int collecting = PyGC_Disable(); /* a finalizer could let another thread start a walk */
    Flat *flat = (Flat *)PyType_GenericAlloc(&FlatType, 0);
    if (flat) {
        flat->engine = Py_NewRef(first->engine);
        flat->items = PyList_New(0);
        flat->values = PyList_New(0);
        if (!flat->items || !flat->values || walk(flat, nodes) < 0) Py_CLEAR(flat);
    }
    if (collecting) PyGC_Enable();
    return (PyObject *)flat;
}

FUNCTION(flatten) { return TAKES(ANYTHING) ? flatten(args[0]) : NULL; }

PyTypeObject FlatType = {
    TYPE_HEAD(Flat),
    .tp_dealloc = free_with_members,
    .tp_members = (PyMemberDef[]){
        READABLE(Flat, engine), READABLE(Flat, key), READABLE(Flat, items), READABLE(Flat, values),
        {"launched", T_BOOL, offsetof(Flat, launched), READONLY}, {0},
    },
    .tp_methods = (PyMethodDef[]){{"replay", (PyCFunction)replay, METH_O}, {0}},
};
