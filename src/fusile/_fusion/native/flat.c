/* Flattens a graph into a key and its arguments, and replays a plan on them. `flat.py` has the format. */
#include "warm.h"

typedef struct {
    PyObject_HEAD
    PyObject *engine, *key, *items, *values;
    char launched; /* every step of a plan has been */
} Flat;

/* A view of a pending node has its offset in the key, so a loop over the rows of a copy that stayed pending
 * would make a plan for each. */
#define MOST_SLICINGS 8

static uint64_t visit;

/* Appends a new reference, which may be NULL after an error. */
static int push(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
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

static int push_number(Flat *flat, PyObject *list, PyObject *item) {
    Py_ssize_t number = number_of(flat, item);
    return number < 0 ? -1 : push(list, PyLong_FromSsize_t(number));
}

static int describe_view(Flat *flat, PyObject *key, View *view) {
    Py_ssize_t offset = PyLong_AsSsize_t(view->offset);
    if (!is_pending(view->base)) {
        if (push(flat->values, PyLong_FromSsize_t(offset & ~ALIGNMENT_BITS)) < 0) return -1;
        offset &= ALIGNMENT_BITS;
    } else if (offset && view->base->visit != visit && view->base->slicings <= MOST_SLICINGS) {
        view->base->slicings++;
    }
    return push(key, Py_BuildValue("OOOOn", settings.VIEW, view->dtype, view->shape, view->strides, offset));
}

static int describe(Flat *flat, PyObject *key, PyObject *item) {
    Operand *operand = (Operand *)item;
    if (Py_IS_TYPE(item, &NodeType)) {
        Node *node = (Node *)item;
        int status = push(key, PyTuple_Pack(3, node->op, node->dtype, node->shape));
        for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(node->args); i++)
            status = push_number(flat, key, PyTuple_GET_ITEM(node->args, i));
        return status;
    }
    if (Py_IS_TYPE(item, &ConstantType)) {
        Constant *constant = (Constant *)item;
        if (PyList_Append(flat->values, constant->real) < 0) return -1;
        if (constant->imag && PyList_Append(flat->values, constant->imag) < 0) return -1;
        return push(key, PyTuple_Pack(3, settings.CONSTANT, operand->dtype, operand->shape));
    }
    int status = Py_IS_TYPE(item, &ViewType) ? describe_view(flat, key, (View *)item)
                                             : push(key, PyTuple_Pack(3, settings.TABLE, operand->dtype, operand->shape));
    return status < 0 ? -1 : push_number(flat, key, (PyObject *)operand->base);
}

/* Whether a node that was computed before, or is a reduction, may be wanted again outside this graph. */
static bool is_worth_storing(Node *node) {
    if (!is_pending(node) || (is_copy(node) && node->slicings <= MOST_SLICINGS)) return false;
    if (!node->seen && (PyObject *)Py_TYPE(node->op) != settings.Reduction) return false;
    bool wanted = node->owner != NULL;
    for (Link *link = node->readers; link && !wanted; link = link->next) wanted = link->reader->visit != visit;
    return wanted;
}

static int walk(Flat *flat, PyObject *nodes, PyObject *key, PyObject *wanted) {
    visit++;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(nodes); i++) {
        Node *node = (Node *)PySequence_Fast_GET_ITEM(nodes, i);
        if (!has_type((PyObject *)node, &NodeType)) return -1;
        if (is_pending(node) && node->engine == flat->engine && number_of(flat, (PyObject *)node) < 0) return -1;
    }
    Py_ssize_t roots = PyList_GET_SIZE(flat->items);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(flat->items); i++) { /* it grows meanwhile */
        if (describe(flat, key, PyList_GET_ITEM(flat->items, i)) < 0) return -1;
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(flat->items); i++) {
        PyObject *item = PyList_GET_ITEM(flat->items, i);
        bool keep = i < roots || (Py_IS_TYPE(item, &NodeType) && is_worth_storing((Node *)item));
        if (keep && push(wanted, PyLong_FromSsize_t(i)) < 0) return -1;
    }
    if (push(key, PyList_AsTuple(wanted)) < 0 || PyList_Append(key, flat->engine) < 0) return -1;
    return (flat->key = PyList_AsTuple(key)) ? 0 : -1;
}

FUNCTION(flatten) {
    if (!has_arity("flatten", count, 1, 1) || !has_type(args[0], &PyList_Type)) return NULL;
    Node *first = NULL;
    for (Py_ssize_t i = 0; !first && i < PyList_GET_SIZE(args[0]); i++) {
        PyObject *node = PyList_GET_ITEM(args[0], i);
        if (!has_type(node, &NodeType)) return NULL;
        if (is_pending((Node *)node)) first = (Node *)node;
    }
    if (!first) Py_RETURN_NONE;

    int collecting = PyGC_Disable(); /* a finalizer could let another thread start a walk */
    Flat *flat = (Flat *)PyType_GenericAlloc(&FlatType, 0);
    PyObject *key = PyList_New(0), *wanted = PyList_New(0);
    if (flat) {
        flat->engine = Py_NewRef(first->engine);
        flat->items = PyList_New(0);
        flat->values = PyList_New(0);
        if (!key || !wanted || !flat->items || !flat->values || walk(flat, args[0], key, wanted) < 0) Py_CLEAR(flat);
    }
    Py_XDECREF(key);
    Py_XDECREF(wanted);
    if (collecting) PyGC_Enable();
    return (PyObject *)flat;
}

/* ---- Replay. The fields are those of `plan.Step`. ---- */

enum { PROGRAM, GRID, GROUP, SLOTS, PACK, SCALARS, PATCHES, OVERWRITTEN, ALLOCATE, RELEASE };

#define INDEX_AT(sequence, i) PyLong_AsSsize_t(AT(sequence, i))

static PyObject *packed_scalars(Flat *flat, PyObject *step) {
    PyObject *scalars = PyList_AsTuple(AT(step, SCALARS)), *patches = AT(step, PATCHES);
    if (!scalars) return NULL;
    EACH(i, patches) {
        PyObject **scalar = &PyTuple_GET_ITEM(scalars, INDEX_AT(AT(patches, i), 0));
        Py_SETREF(*scalar, PyNumber_Add(*scalar, AT(flat->values, INDEX_AT(AT(patches, i), 1))));
        if (!*scalar) return Py_DECREF(scalars), NULL;
    }
    Py_SETREF(scalars, PyObject_Call(AT(step, PACK), scalars, NULL));
    return scalars;
}

static int run_step(Flat *flat, PyObject *step, PyObject *memories) {
    PyObject *allocate = AT(step, ALLOCATE), *slots = AT(step, SLOTS), *release = AT(step, RELEASE);
    EACH(i, allocate) {
        PyObject *memory = PyObject_CallMethodOneArg(flat->engine, names.allocate, AT(AT(allocate, i), 1));
        if (!memory || PyList_SetItem(memories, INDEX_AT(AT(allocate, i), 0), memory) < 0) return -1;
    }
    PyObject *used = PyList_New(PyList_GET_SIZE(slots));
    if (!used) return -1;
    EACH(i, slots) PyList_SET_ITEM(used, i, Py_NewRef(AT(memories, INDEX_AT(slots, i))));
    PyObject *scalars = packed_scalars(flat, step);
    PyObject *args[] = {flat->engine, AT(step, PROGRAM), AT(step, GRID), AT(step, GROUP), used, scalars, AT(step, OVERWRITTEN)};
    PyObject *launched = scalars ? PyObject_VectorcallMethod(names.launch, args, Py_ARRAY_LENGTH(args), NULL) : NULL;
    Py_DECREF(used);
    Py_XDECREF(scalars);
    if (!launched) return -1;
    Py_DECREF(launched);
    EACH(i, release) PyList_SetItem(memories, INDEX_AT(release, i), Py_NewRef(Py_None));
    return 0;
}

static PyObject *flat_replay(Flat *self, PyObject *plan) {
    PyObject *steps, *results;
    Py_ssize_t slots;
    if (!PyArg_ParseTuple(plan, "O!nO!", &PyList_Type, &steps, &slots, &PyList_Type, &results)) return NULL;
    PyObject *memories = PyList_New(slots);
    if (!memories) return NULL;
    for (Py_ssize_t i = 0; i < slots; i++) {
        PyObject *item = i < PyList_GET_SIZE(self->items) ? AT(self->items, i) : Py_None;
        PyList_SET_ITEM(memories, i, Py_NewRef(Py_IS_TYPE(item, &NodeType) ? ((Node *)item)->memory : Py_None));
    }
    int status = 0;
    EACH(i, steps) if (status == 0) status = run_step(self, AT(steps, i), memories);
    self->launched = status == 0;
    EACH(i, results) {
        Py_ssize_t number = INDEX_AT(results, i);
        if (status == 0) status = settle((Node *)AT(self->items, number), AT(memories, number));
    }
    Py_DECREF(memories);
    if (status < 0) return NULL;
    EACH(i, self->items) {
        if (Py_IS_TYPE(AT(self->items, i), &NodeType)) ((Node *)AT(self->items, i))->seen = true;
    }
    Py_RETURN_NONE;
}

static void flat_dealloc(Flat *self) {
    Py_XDECREF(self->engine);
    Py_XDECREF(self->key);
    Py_XDECREF(self->items);
    Py_XDECREF(self->values);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject FlatType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "fusile._fusion._warm.Flat",
    .tp_basicsize = sizeof(Flat),
    .tp_dealloc = (destructor)flat_dealloc,
    .tp_members = (PyMemberDef[]){
        READABLE(Flat, key), READABLE(Flat, items), {"launched", T_BOOL, offsetof(Flat, launched), READONLY}, {0},
    },
    .tp_methods = (PyMethodDef[]){{"replay", (PyCFunction)flat_replay, METH_O}, {0}},
};
