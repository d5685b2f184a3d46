/* A function that tries a way in C first. `_core/shortcuts.py` says what the ways are. */
#include "warm.h"

#define WAYS(X)                                                                                                  \
    X(apply) X(apply_named) X(apply_own) X(apply_reflected) X(apply_in_place) X(get_item) X(set_item) X(reshape) \
    X(read) X(repeat) X(launch)

#define DECLARE(name) WAY(name);
WAYS(DECLARE)

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Way *way;
    PyObject *detail, *otherwise, *attributes, *weak_references;
} Shortcut;

PyObject *call_shortcut(PyObject *shortcut, PyObject *const *args, size_t flags, PyObject *keywords) {
    Shortcut *self = (Shortcut *)shortcut;
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    bool may_try = count > 0 && (!keywords || self->way == way_repeat);
    PyObject *result = may_try ? self->way(self->detail, args, count, keywords) : NULL;
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(self->otherwise, args, flags, keywords);
}

static PyObject *shortcut_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    PyObject *detail, *otherwise;
    if (!PyArg_ParseTuple(args, "sOO", &name, &detail, &otherwise)) return NULL;
    Way *way = NULL;
#define MATCH(each) if (!strcmp(name, #each)) way = way_##each;
    WAYS(MATCH)
    if (!way) return PyErr_Format(PyExc_ValueError, "no way is called %s", name);
    Shortcut *self = (Shortcut *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = call_shortcut;
    self->way = way;
    self->detail = Py_NewRef(detail);
    self->otherwise = Py_NewRef(otherwise);
    return (PyObject *)self;
}

static void shortcut_dealloc(Shortcut *self) {
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->detail);
    Py_DECREF(self->otherwise);
    Py_XDECREF(self->attributes);
    PyObject_Free(self);
}

static PyObject *shortcut_bind(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* It is pickled and copied by name, as a function is. */
static PyObject *shortcut_reduce(PyObject *self, PyObject *unused) {
    return PyObject_GetAttrString(self, "__qualname__");
}

/* With these, `inspect` takes it for a function. */
#define FORWARDED(name) {#name, (getter)shortcut_forward, NULL, NULL, #name}
static PyObject *shortcut_forward(Shortcut *self, void *name) { return PyObject_GetAttrString(self->otherwise, name); }

static PyObject *shortcut_repr(Shortcut *self) { return PyObject_Repr(self->otherwise); }

PyTypeObject ShortcutType = {
    SHOWN_TYPE_HEAD(Shortcut, "fusile.function"),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = shortcut_new,
    .tp_dealloc = (destructor)shortcut_dealloc,
    .tp_vectorcall_offset = offsetof(Shortcut, call),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = shortcut_bind,
    .tp_repr = (reprfunc)shortcut_repr,
    .tp_dictoffset = offsetof(Shortcut, attributes),
    .tp_weaklistoffset = offsetof(Shortcut, weak_references),
    .tp_methods = (PyMethodDef[]){{"__reduce__", shortcut_reduce, METH_NOARGS}, {0}},
    .tp_getset = (PyGetSetDef[]){
        {"__dict__", PyObject_GenericGetDict}, FORWARDED(__code__), FORWARDED(__defaults__), FORWARDED(__kwdefaults__),
        {0},
    },
};
