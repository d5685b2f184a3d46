/* The base of `Array`. */
#include "warm.h"

static Spares spare_arrays;

/* Steals `value`, which may be NULL after an error. */
PyObject *new_array(PyObject *value, Handle *base, PyObject *mode) {
    if (!value) return NULL;
    Handle *self = take_spare(&spare_arrays);
    if (self) PyObject_Init((PyObject *)self, ARRAY_TYPE);
    else self = PyObject_GC_New(Handle, ARRAY_TYPE); /* which the collector is never told of */
    if (!self) return Py_DECREF(value), NULL;
    self->variable = self->weak_references = NULL;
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

PyObject *unbounded_copy_of(PyObject *value) {
    Operand *like = (Operand *)value;
    OWNED PyObject *copy = copying(like->dtype), *operands = copy ? PyTuple_Pack(1, value) : NULL;
    return operands ? (PyObject *)new_node(source_of(value)->engine, copy, operands, like->dtype, like->shape) : NULL;
}

PyObject *copy_of(PyObject *value) { return finished(unbounded_copy_of(value)); }

PyObject *detached(Handle *x) { return own(copy_of(x->value), false); }

FUNCTION(detached) { return TAKES(ARRAY_TYPE) ? detached((Handle *)args[0]) : NULL; }

PyObject *shown_by(Handle *x, PyObject *view, PyObject *mode) {
    return new_array(view, owner_of(x), mode ? mode : stands_for_scalar(x) ? settings.WRITABLE : x->mode);
}

FUNCTION(window) {
    if (!TAKES_OPTIONAL(1, ARRAY_TYPE, ANYTHING, ANYTHING, ANYTHING, ANYTHING)) return NULL;
    Handle *x = (Handle *)args[0];
    PyObject *mode = count == 5 && args[4] != Py_None ? args[4] : NULL;
    return shown_by(x, new_view(source_of(x->value), args[1], args[2], args[3]), mode);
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
    PyObject *nodes = PyList_New(0);
    for (Py_ssize_t i = 0; nodes && i < count; i++) if (append_nodes(nodes, args[i]) < 0) Py_CLEAR(nodes);
    return nodes;
}

FUNCTION(launch) {
    OWNED PyObject *nodes = py_nodes_of(module, args, count);
    if (!nodes || evaluate(nodes) < 0) return NULL;
    EACH(i, nodes) {
        PyObject *engine = ((Node *)AT(nodes, i))->engine;
        if ((!i || engine != ((Node *)AT(nodes, i - 1))->engine) && flush_stream((Core *)engine) < 0) return NULL;
    }
    return Py_NewRef(nodes);
}

WAY(launch) { return status_of(py_launch(NULL, args, count)) < 0 ? NULL : Py_NewRef(Py_None); }

FUNCTION(launched) {
    if (!TAKES(&PyTuple_Type)) return NULL;
    OWNED PyObject *nodes = py_launch(module, PySequence_Fast_ITEMS(args[0]), PyTuple_GET_SIZE(args[0]));
    PyObject *memories = nodes ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; memories && i < PyList_GET_SIZE(nodes); i++) {
        Node *node = (Node *)AT(nodes, i);
        if (node->whole) node = source_of(((Handle *)node->whole)->value);
        if (!is_pending(node) && PyList_Append(memories, node->memory) < 0) Py_CLEAR(memories);
    }
    return memories;
}

/* It takes the place of the general one that Python gives `Array`, as it does any class. */
void array_dealloc(PyObject *array) {
    Handle *self = (Handle *)array;
    PyTypeObject *type = Py_TYPE(self);
    if (self->value && !self->base && ((Node *)self->value)->owner == (PyObject *)self) {
        ((Node *)self->value)->owner = NULL;
        note_orphan((Node *)self->value);
    }
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    if (self->value && (self->base || !keep_element((Node *)self->value))) Py_DECREF(self->value);
    Py_XDECREF(self->base);
    Py_XDECREF(self->mode);
    Py_XDECREF(self->variable);
    if (type != ARRAY_TYPE || !keep_spare(&spare_arrays, self)) type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *handle_shape(Handle *self, void *unused) { return Py_NewRef(shape_of(self)); }

/* Python checks the shape, sees that nothing expects the old one, and gives a view in the new one. */
static int handle_set_shape(Handle *self, PyObject *shape, void *unused) {
    if (lock_graph() < 0) return -1;
    OWNED PyObject *view = PyObject_CallFunctionObjArgs(settings.prepare_shape, self, shape ? shape : Py_None, NULL);
    if (view && self->base) Py_SETREF(self->value, Py_NewRef(view));
    else if (view) Py_SETREF(((Node *)self->value)->shape, Py_NewRef(((View *)view)->shape));
    return unlock_graph(view ? 0 : -1);
}

static PyObject *handle_dtype(Handle *self, void *unused) { return Py_NewRef(dtype_of(self)); }
static PyObject *handle_ndim(Handle *self, void *unused) {
    return PyLong_FromSsize_t(PyTuple_GET_SIZE(shape_of(self)));
}

PyTypeObject HandleType = {
    SHOWN_TYPE_HEAD(Handle, "fusile.Array"),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_weaklistoffset = offsetof(Handle, weak_references),
    .tp_members = (PyMemberDef[]){
        {"_value", T_OBJECT_EX, offsetof(Handle, value), READONLY},
        {"_base", T_OBJECT, offsetof(Handle, base), READONLY},
        {"_mode", T_OBJECT_EX, offsetof(Handle, mode)},
        {"_variable", T_OBJECT, offsetof(Handle, variable)},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"shape", (getter)handle_shape, (setter)handle_set_shape, "The extent of each axis."},
        {"dtype", (getter)handle_dtype, NULL, "The type of the elements, a `numpy.dtype`."},
        {"ndim", (getter)handle_ndim, NULL, "The number of axes."},
        {0},
    },
};
