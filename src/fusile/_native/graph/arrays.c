/* The base of `Array`, and elementwise ops on operands that need no preparing. */
#include "warm.h"

#define MOST_OPERANDS 3

/* Steals `value`, which may be NULL after an error. */
static PyObject *new_array(PyObject *value, Handle *base, PyObject *mode) {
    Handle *self = value ? (Handle *)PyType_GenericAlloc(ARRAY_TYPE, 0) : NULL;
    if (!self) return Py_XDECREF(value), NULL;
    PyObject_GC_UnTrack(self);
    self->value = value;
    self->base = (Handle *)Py_XNewRef(base);
    self->mode = Py_NewRef(mode);
    if (!base) {
        ((Node *)value)->owner = (PyObject *)self;
        forget_orphan((Node *)value);
    }
    return (PyObject *)self;
}

/* Steals `node` likewise. */
PyObject *own(PyObject *node, bool scalar) {
    scalar = scalar && node && PyTuple_GET_SIZE(((Node *)node)->shape) == 0;
    return new_array(node, NULL, scalar ? settings.SCALAR : settings.WRITABLE);
}

FUNCTION(own) {
    if (!TAKES_OPTIONAL(1, &NodeType, ANYTHING)) return NULL;
    return own(Py_NewRef(args[0]), count == 2 && args[1] == Py_True);
}

PyObject *detached(Handle *x) {
    PyObject *value = x->value, *dtype = ((Operand *)value)->dtype;
    OWNED PyObject *copy = PyObject_CallOneArg(settings.cast, dtype), *operands = copy ? PyTuple_Pack(1, value) : NULL;
    PyObject *node = operands ? new_pending(source_of(value)->engine, copy, operands, dtype, ((Operand *)value)->shape) : NULL;
    return own(node, false);
}

FUNCTION(detached) { return TAKES(ARRAY_TYPE) ? detached((Handle *)args[0]) : NULL; }

FUNCTION(window) {
    if (!TAKES_OPTIONAL(1, ARRAY_TYPE, ANYTHING, ANYTHING, ANYTHING, ANYTHING)) return NULL;
    Handle *x = (Handle *)args[0], *base = x->base ? x->base : x;
    bool scalar = x->mode == settings.SCALAR || x->mode == settings.WEAK;
    PyObject *mode = count == 5 && args[4] != Py_None ? args[4] : scalar ? settings.WRITABLE : x->mode;
    return new_array(new_view((Node *)base->value, args[1], args[2], args[3]), base, mode);
}

static int append_node(PyObject *nodes, PyObject *leaf) {
    return is_array(leaf) ? PyList_Append(nodes, (PyObject *)source_of(((Handle *)leaf)->value)) : 0;
}

static int append_nodes(PyObject *nodes, PyObject *tree) {
    if (is_array(tree)) return append_node(nodes, tree);
    OWNED PyObject *leaves = PyObject_CallOneArg(settings.leaves, tree);
    int status = leaves ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i < PyList_GET_SIZE(leaves); i++) status = append_node(nodes, AT(leaves, i));
    return status;
}

FUNCTION(nodes_of) {
    if (!TAKES(&PyTuple_Type)) return NULL;
    PyObject *nodes = PyList_New(0);
    EACH(i, args[0]) if (nodes && append_nodes(nodes, AT(args[0], i)) < 0) Py_CLEAR(nodes);
    return nodes;
}

static void handle_dealloc(Handle *self) {
    if (self->value && !self->base && ((Node *)self->value)->owner == (PyObject *)self) {
        ((Node *)self->value)->owner = NULL;
        note_orphan((Node *)self->value);
    }
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->value);
    Py_XDECREF(self->base);
    Py_XDECREF(self->mode);
    Py_XDECREF(self->variable);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *handle_shape(Handle *self, void *unused) { return Py_NewRef(((Operand *)self->value)->shape); }
static PyObject *handle_dtype(Handle *self, void *unused) { return Py_NewRef(((Operand *)self->value)->dtype); }
static PyObject *handle_ndim(Handle *self, void *unused) {
    return PyLong_FromSsize_t(PyTuple_GET_SIZE(((Operand *)self->value)->shape));
}

PyTypeObject HandleType = {
    TYPE_HEAD(Handle),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_dealloc = (destructor)handle_dealloc,
    .tp_weaklistoffset = offsetof(Handle, weak_references),
    .tp_members = (PyMemberDef[]){
        {"_value", T_OBJECT_EX, offsetof(Handle, value), READONLY},
        {"_base", T_OBJECT, offsetof(Handle, base), READONLY},
        {"_mode", T_OBJECT_EX, offsetof(Handle, mode)},
        {"_variable", T_OBJECT, offsetof(Handle, variable)},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"shape", (getter)handle_shape, NULL, "The extent of each axis."},
        {"dtype", (getter)handle_dtype, NULL, "The type of the elements, a `numpy.dtype`."},
        {"ndim", (getter)handle_ndim, NULL, "The number of axes."},
        {0},
    },
};

/* ---- Applying an op. These give NULL with no error set where Python should take over. ---- */

/* The shape of an operand that the others broadcast to, borrowed. */
static PyObject *wider(PyObject *a, PyObject *b) {
    if (!a || a == b) return b;
    Py_ssize_t rank_a = PyTuple_GET_SIZE(a), rank_b = PyTuple_GET_SIZE(b);
    bool a_covers = rank_a >= rank_b, b_covers = rank_b >= rank_a;
    for (Py_ssize_t back = 1; back <= Py_MIN(rank_a, rank_b); back++) {
        Py_ssize_t m = PyLong_AsSsize_t(PyTuple_GET_ITEM(a, rank_a - back));
        Py_ssize_t n = PyLong_AsSsize_t(PyTuple_GET_ITEM(b, rank_b - back));
        a_covers &= m == n || n == 1;
        b_covers &= m == n || m == 1;
    }
    return a_covers ? a : b_covers ? b : NULL;
}

/* The op at these operands' types, if it has been resolved for them before and they cannot simplify it. */
static PyObject *typed_for(PyObject *op, PyObject *const *operands, Py_ssize_t count) {
    OWNED PyObject *types = PyTuple_New(count), *simplifies = types ? PyObject_GetAttr(op, names.simplifies) : NULL;
    if (!simplifies) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *x = operands[i], *type = (PyObject *)Py_TYPE(x);
        EACH(k, simplifies) if (AT(simplifies, k) == type) return NULL;
        PyTuple_SET_ITEM(types, i, Py_NewRef(is_array(x) ? ((Operand *)((Handle *)x)->value)->dtype : type));
    }
    OWNED PyObject *resolved = PyObject_GetAttr(op, names.resolved);
    return resolved ? Py_XNewRef(PyDict_GetItemWithError(resolved, types)) : NULL;
}

static PyObject *node_for(PyObject *typed, PyObject *const *operands, Py_ssize_t count, PyObject *engine, PyObject *shape) {
    OWNED PyObject *inputs = PyObject_GetAttr(typed, names.inputs);
    OWNED PyObject *output = inputs ? PyObject_GetAttr(typed, names.output) : NULL;
    OWNED PyObject *args = output ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; args && i < count; i++) {
        PyObject *x = operands[i];
        PyObject *arg = is_array(x) ? Py_NewRef(((Handle *)x)->value) : new_constant(x, PyTuple_GET_ITEM(inputs, i));
        PyTuple_SET_ITEM(args, i, arg);
        if (!arg) Py_CLEAR(args);
    }
    return args ? new_pending(engine, typed, args, output, shape) : NULL;
}

static PyObject *apply(PyObject *op, PyObject *const *operands, Py_ssize_t count) {
    PyObject *engine = NULL, *shape = NULL;
    bool tracked = false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyFloat_CheckExact(operands[i]) || PyLong_CheckExact(operands[i])) continue;
        if (!is_array(operands[i]) || ((Handle *)operands[i])->mode == settings.WEAK) return NULL;
        Handle *x = (Handle *)operands[i], *owner = x->base ? x->base : x;
        PyObject *place = ((Node *)owner->value)->engine;
        if ((engine && engine != place) || !(shape = wider(shape, ((Operand *)x->value)->shape))) return NULL;
        engine = place;
        tracked |= owner->variable && owner->variable != Py_None;
    }
    /* Of three 0-d operands, `where` makes an array and not a scalar. */
    if (!shape || count > MOST_OPERANDS || (count == 3 && PyTuple_GET_SIZE(shape) == 0)) return NULL;

    OWNED PyObject *typed = typed_for(op, operands, count);
    PyObject *result = typed ? own(node_for(typed, operands, count, engine, shape), true) : NULL;
    if (result && tracked && PyList_GET_SIZE(settings.tapes) && record_slopes(typed, result, operands, count) < 0)
        Py_CLEAR(result);
    return result;
}

/* `Apply(op, otherwise, reflected)` applies `op`, or else passes its arguments on to `otherwise`.
 * With None for the op, the first argument is the op. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *op, *otherwise;
    int reflected;
} Apply;

static PyObject *apply_call(Apply *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    PyObject *result = NULL;
    if (!keywords && count > 0) {
        if (self->op == Py_None) result = apply(args[0], args + 1, count - 1);
        else if (!self->reflected) result = apply(self->op, args, count);
        else if (count == 2) result = apply(self->op, (PyObject *[]){args[1], args[0]}, 2);
    }
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(self->otherwise, args, flags, keywords);
}

static PyObject *apply_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *op, *otherwise;
    int reflected = 0;
    if (!PyArg_ParseTuple(args, "OO|p", &op, &otherwise, &reflected)) return NULL;
    Apply *self = (Apply *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = (vectorcallfunc)apply_call;
    self->op = Py_NewRef(op);
    self->otherwise = Py_NewRef(otherwise);
    self->reflected = reflected;
    return (PyObject *)self;
}

static PyObject *apply_bind(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyTypeObject ApplyType = {
    TYPE_HEAD(Apply),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = apply_new,
    .tp_dealloc = free_with_members,
    .tp_members = (PyMemberDef[]){READABLE(Apply, op), READABLE(Apply, otherwise), {0}},
    .tp_vectorcall_offset = offsetof(Apply, call),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = apply_bind,
};
