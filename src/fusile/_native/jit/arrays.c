/* What a replay asks of each of its arrays. In Python this took longer than launching the graph. */
#include "guarding.h"

static View *view_of(Handle *x) { return ((Operand *)x->value)->base ? (View *)x->value : NULL; }

static Node *node_of(Handle *x) { return view_of(x) ? view_of(x)->base : (Node *)x->value; }

static bool is_empty(View *view) {
    EACH(axis, view->shape) if (INDEX_AT(view->shape, axis) == 0) return true;
    return false;
}

static bool is_contiguous(View *view) {
    Py_ssize_t dense = 1;
    for (Py_ssize_t axis = PyTuple_GET_SIZE(view->shape) - 1; axis >= 0; axis--) {
        Py_ssize_t extent = INDEX_AT(view->shape, axis);
        if (extent != 1 && INDEX_AT(view->strides, axis) != dense) return is_empty(view);
        dense *= extent;
    }
    return true;
}

EXPORT(signature_of) {
    if (!TAKES(&HandleType)) return NULL;
    Handle *x = (Handle *)args[0];
    View *view = view_of(x);
    Node *node = node_of(x);
    Operand *value = (Operand *)x->value;
    return PyTuple_Pack(7, value->shape, value->dtype, view && !is_contiguous(view) ? view->strides : Py_None, node->engine,
                        x->mode, node->exposed ? Py_True : Py_False, node->recorded ? Py_True : Py_False);
}

EXPORT(locate) {
    if (!TAKES(&PyList_Type, &PyList_Type)) return NULL;
    Py_ssize_t size = PyList_GET_SIZE(args[1]);
    PyObject *memories = PyList_New(size), *offsets = PyList_New(size), *zero = PyLong_FromLong(0), *found = NULL;
    for (Py_ssize_t i = 0; memories && offsets && zero && i <= size; i++) {
        if (i == size) {
            found = PyTuple_Pack(2, memories, offsets);
            break;
        }
        PyObject *x = PyList_GetItem(args[0], INDEX_AT(args[1], i));
        if (!x || !has_type(x, &HandleType)) break;
        View *view = view_of((Handle *)x);
        Node *node = node_of((Handle *)x);
        if (is_pending(node)) {
            found = Py_NewRef(Py_None);
            break;
        }
        PyList_SET_ITEM(memories, i, Py_NewRef(node->memory));
        PyList_SET_ITEM(offsets, i, Py_NewRef(view && !is_empty(view) ? view->offset : zero));
    }
    Py_XDECREF(memories);
    Py_XDECREF(offsets);
    Py_XDECREF(zero);
    return found;
}
