/* The walks over a tree that every gradient, evaluation and optimizer step makes.
 *
 * `_trees/kinds.py` says how each type of node is split and joined, and passes its table as `kinds`. */
#include "common.h"

enum { SPLIT, JOIN, KEYS, ROLE };    /* the fields of a `Kind` */
enum { CLS, DATA, CHILDREN, LINKS }; /* and of a `Structure` */

/* An entry of a dict that fills itself through `__missing__`. */
static PyObject *entry(PyObject *table, void *key) {
    PyObject *found = PyDict_GetItemWithError(table, key);
    return found ? Py_NewRef(found) : PyObject_GetItem(table, key);
}

static bool note_module(PyObject *modules, PyObject *kind, PyObject *node) {
    return modules == Py_None || AT(kind, ROLE) == Py_None || PyList_Append(modules, node) == 0;
}

static PyObject *split_dict(PyObject *node) {
    OWNED PyObject *keys = keys_of(node), *values = keys ? PyDict_Values(node) : NULL;
    OWNED PyObject *data = values ? PyTuple_Pack(2, keys, Py_None) : NULL;
    return data ? PyTuple_Pack(2, values, data) : NULL;
}

typedef struct {
    PyObject *kinds, *leaves, *modules;
    PyObject *leaf; /* the structure of a leaf. If this is None, so are all structures */
    bool opens_modules;
} Walk;

static PyObject *take_apart(const Walk *walk, PyObject *node) {
    OWNED PyObject *kind = entry(walk->kinds, Py_TYPE(node));
    if (!kind) return NULL;
    if (kind == Py_None || (!walk->opens_modules && AT(kind, ROLE) != Py_None))
        return PyList_Append(walk->leaves, node) < 0 ? NULL : Py_NewRef(walk->leaf);
    PyObject *found = node, *data = Py_None;
    OWNED PyObject *pair = NULL;
    if (!PyList_CheckExact(node) && !PyTuple_CheckExact(node)) {
        OWNED PyObject *split = PyDict_CheckExact(node) ? split_dict(node) : PyObject_CallOneArg(AT(kind, SPLIT), node);
        if (!split || !(pair = PySequence_Tuple(split)) || !PyArg_UnpackTuple(pair, "flatten", 2, 2, &found, &data))
            return NULL;
    }
    OWNED PyObject *children = PySequence_Tuple(found), *parts = children ? PyTuple_New(Py_SIZE(children)) : NULL;
    if (!parts || Py_EnterRecursiveCall(" in a tree")) return NULL;
    bool failed = false;
    EACH(i, children) {
        if (!failed) PyTuple_SET_ITEM(parts, i, take_apart(walk, AT(children, i)));
        failed = !AT(parts, i);
    }
    Py_LeaveRecursiveCall();
    if (failed || !note_module(walk->modules, kind, node)) return NULL;
    if (walk->leaf == Py_None) Py_RETURN_NONE;
    PyObject *structure = PyType_GenericAlloc(Py_TYPE(walk->leaf), 4);
    PyObject *fields[] = {(PyObject *)Py_TYPE(node), data, parts, AT(walk->leaf, LINKS)};
    for (int i = 0; structure && i < 4; i++) PyTuple_SET_ITEM(structure, i, Py_NewRef(fields[i]));
    return structure;
}

FUNCTION(take_apart) {
    if (!TAKES(ANYTHING, &PyDict_Type, &PyList_Type, ANYTHING, ANYTHING, &PyBool_Type)) return NULL;
    return take_apart(&(Walk){args[1], args[2], args[3], args[4], args[5] == Py_True}, args[0]);
}

static PyObject *put_together(PyObject *kinds, PyObject *structure, PyObject *leaves, PyObject *modules) {
    PyObject *cls = AT(structure, CLS), *parts = AT(structure, CHILDREN);
    if (cls == Py_None) {
        PyObject *leaf = PyIter_Next(leaves);
        return leaf || PyErr_Occurred() ? leaf : PyErr_Format(PyExc_ValueError, "too few leaves for the tree");
    }
    OWNED PyObject *kind = entry(kinds, cls), *children = kind ? PyList_New(0) : NULL;
    EACH(i, parts) {
        OWNED PyObject *child = children ? put_together(kinds, AT(parts, i), leaves, modules) : NULL;
        if (!child || PyList_Append(children, child) < 0) return NULL;
    }
    if (!children || cls == (PyObject *)&PyList_Type) return Py_XNewRef(children);
    if (cls == (PyObject *)&PyTuple_Type) return PyList_AsTuple(children);
    OWNED PyObject *node =
        PyObject_Vectorcall(AT(kind, JOIN), (PyObject *[]){cls, AT(structure, DATA), children}, 3, NULL);
    return node && note_module(modules, kind, node) ? Py_NewRef(node) : NULL;
}

FUNCTION(put_together) {
    if (!TAKES(&PyDict_Type, &PyTuple_Type, ANYTHING, ANYTHING)) return NULL;
    OWNED PyObject *leaves = PyObject_GetIter(args[2]);
    return leaves ? put_together(args[0], args[1], leaves, args[3]) : NULL;
}

/* The `path` of the root is NULL. */
static int name_leaves(PyObject *kinds, PyObject *structure, PyObject *path, PyObject *found) {
    PyObject *cls = AT(structure, CLS), *parts = AT(structure, CHILDREN);
    if (cls == Py_None) {
        OWNED PyObject *name = path ? Py_NewRef(path) : PyUnicode_New(0, 0);
        return name ? PyList_Append(found, name) : -1;
    }
    OWNED PyObject *kind = entry(kinds, cls);
    OWNED PyObject *given =
        kind ? PyObject_CallFunction(AT(kind, KEYS), "OOn", cls, AT(structure, DATA), Py_SIZE(parts)) : NULL;
    OWNED PyObject *keys = given ? PySequence_Tuple(given) : NULL;
    if (!keys) return -1;
    if (Py_SIZE(keys) != Py_SIZE(parts)) {
        PyErr_Format(PyExc_ValueError, "%R has %zd keys for %zd children", cls, Py_SIZE(keys), Py_SIZE(parts));
        return -1;
    }
    OWNED PyObject *prefix = path ? PyUnicode_FromFormat("%U.", path) : PyUnicode_New(0, 0);
    EACH(i, parts) {
        OWNED PyObject *key = prefix ? PyObject_Str(AT(keys, i)) : NULL;
        OWNED PyObject *longer = key ? PyUnicode_Concat(prefix, key) : NULL;
        if (!longer || name_leaves(kinds, AT(parts, i), longer, found) < 0) return -1;
    }
    return prefix ? 0 : -1;
}

FUNCTION(name_leaves) {
    OWNED PyObject *found = TAKES(&PyDict_Type, &PyTuple_Type) ? PyList_New(0) : NULL;
    return found && name_leaves(args[0], args[1], NULL, found) == 0 ? Py_NewRef(found) : NULL;
}

/* The `split` and `join` of modules. The two modes are data, and every other attribute is a child. */

FUNCTION(split_module) {
    OWNED PyObject *found = TAKES(ANYTHING) ? PyObject_GenericGetDict(args[0], NULL) : NULL;
    OWNED PyObject *training = found ? PyObject_GetAttr(args[0], names.training) : NULL;
    OWNED PyObject *frozen = training ? PyObject_GetAttr(args[0], names._frozen) : NULL;
    if (!frozen) return NULL;
    Py_ssize_t size =
        PyDict_GET_SIZE(found) - PyDict_Contains(found, names.training) - PyDict_Contains(found, names._frozen);
    OWNED PyObject *keys = PyTuple_New(size), *values = keys ? PyTuple_New(size) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0, i = 0; values && i < size && PyDict_Next(found, &at, &key, &value);) {
        if (size < PyDict_GET_SIZE(found) && (is_same(key, names.training) || is_same(key, names._frozen))) continue;
        PyTuple_SET_ITEM(keys, i, Py_NewRef(key));
        PyTuple_SET_ITEM(values, i++, Py_NewRef(value));
    }
    OWNED PyObject *data = values ? PyTuple_Pack(3, keys, training, frozen) : NULL;
    return data ? PyTuple_Pack(2, values, data) : NULL;
}

/* A constructor may check or convert what a gradient tree holds, so none is called. */
FUNCTION(join_module) {
    if (!TAKES(&PyType_Type, &PyTuple_Type, &PyList_Type)) return NULL;
    PyObject *cls = args[0], *keys = AT(args[1], 0), *training = AT(args[1], 1), *frozen = AT(args[1], 2);
    OWNED PyObject *made = PyType_GenericAlloc((PyTypeObject *)cls, 0);
    OWNED PyObject *found = made ? PyObject_GenericGetDict(made, NULL) : NULL;
    EACH(i, args[2]) if (!found || PyDict_SetItem(found, AT(keys, i), AT(args[2], i)) < 0) return NULL;
    /* In its class's modes it has just the attributes of a new model, and so replays the same recording. */
    OWNED PyObject *usual_training = found ? PyObject_GetAttr(cls, names.training) : NULL;
    OWNED PyObject *usual_frozen = usual_training ? PyObject_GetAttr(cls, names._frozen) : NULL;
    if (!usual_frozen) return NULL;
    if (training == usual_training && frozen == usual_frozen) return Py_NewRef(made);
    if (PyDict_SetItem(found, names.training, training) || PyDict_SetItem(found, names._frozen, frozen)) return NULL;
    return Py_NewRef(made);
}

/* What a leaf may hide. A tokenizer holds strings and tuples by the hundred thousand, so Python never sees those. */

static bool is_atom(PyObject *x) {
    return PyUnicode_CheckExact(x) || PyLong_CheckExact(x) || PyFloat_CheckExact(x) || PyBytes_CheckExact(x) ||
           x == Py_None;
}

FUNCTION(objects_among) {
    OWNED PyObject *found = TAKES(&PyList_Type) ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; found && i < Py_SIZE(args[0]); i++) {
        PyObject *leaf = AT(args[0], i);
        if (!is_atom(leaf) && (PyObject *)Py_TYPE(leaf) != settings.Array && PyList_Append(found, leaf) < 0)
            return NULL;
    }
    return Py_XNewRef(found);
}

static int note_referent(PyObject *part, void *found) {
    if (is_atom(part)) return 0;
    bool is_flat = PyTuple_CheckExact(part);
    for (Py_ssize_t i = 0; is_flat && i < Py_SIZE(part); i++) is_flat = AT(part, i) && is_atom(AT(part, i));
    return is_flat ? 0 : PyList_Append(found, part);
}

FUNCTION(referents) {
    OWNED PyObject *found = TAKES(ANYTHING) ? PyList_New(0) : NULL;
    bool failed = !found || (PyObject_IS_GC(args[0]) && Py_TYPE(args[0])->tp_traverse(args[0], note_referent, found));
    return failed ? NULL : Py_NewRef(found);
}
