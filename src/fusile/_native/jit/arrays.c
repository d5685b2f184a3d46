/* What a replay asks of each of its arrays. In Python this took longer than launching the graph. */
#include "../graph/warm.h"

static View *view_of(Handle *x) { return ((Operand *)x->value)->base ? (View *)x->value : NULL; }

#define SIGNATURE_SIZE 7

static void read_signature(Handle *x, PyObject **parts) {
    View *view = view_of(x);
    Node *node = source_of(x->value);
    Operand *value = (Operand *)x->value;
    bool is_strided = view && !is_contiguous(view) && !is_empty(view->shape);
    PyObject *found[SIGNATURE_SIZE] = {
        value->shape, value->dtype, is_strided ? view->strides : Py_None, node->engine, x->mode,
        node->exposed ? Py_True : Py_False, node->recorded ? Py_True : Py_False,
    };
    memcpy(parts, found, sizeof found);
}

FUNCTION(signature_of) {
    PyObject *signature = TAKES(&HandleType) ? PyTuple_New(SIGNATURE_SIZE) : NULL;
    if (signature) read_signature((Handle *)args[0], PySequence_Fast_ITEMS(signature));
    for (int i = 0; signature && i < SIGNATURE_SIZE; i++) Py_INCREF(AT(signature, i));
    return signature;
}

bool has_signature(Handle *x, PyObject *signature) {
    PyObject *parts[SIGNATURE_SIZE], **expected = ((PyTupleObject *)signature)->ob_item;
    read_signature(x, parts);
    return is_same(parts[0], expected[0]) && is_same(parts[2], expected[2]) && parts[1] == expected[1] &&
           !memcmp(parts + 3, expected + 3, (SIGNATURE_SIZE - 3) * sizeof *parts);
}

FUNCTION(locate) {
    if (!TAKES(&PyList_Type, &PyList_Type)) return NULL;
    Py_ssize_t size = PyList_GET_SIZE(args[1]);
    OWNED PyObject *memories = PyList_New(size), *offsets = PyList_New(size);
    if (!memories || !offsets) return NULL;
    EACH(i, args[1]) {
        PyObject *x = PyList_GetItem(args[0], INDEX_AT(args[1], i));
        if (!x || !has_type(x, &HandleType)) return NULL;
        View *view = view_of((Handle *)x);
        Node *node = source_of(((Handle *)x)->value);
        if (is_pending(node)) Py_RETURN_NONE;
        PyList_SET_ITEM(memories, i, Py_NewRef(node->memory));
        PyList_SET_ITEM(offsets, i, view && !is_empty(view->shape) ? Py_NewRef(view->offset) : PyLong_FromLong(0));
    }
    return PyTuple_Pack(2, memories, offsets);
}

FUNCTION(addresses_of) {
    if (!TAKES(&PyList_Type)) return NULL;
    OWNED PyObject *key = PyBytes_FromStringAndSize(NULL, PyList_GET_SIZE(args[0]) * sizeof(void *));
    EACH(i, args[0]) {
        if (!key || !has_type(AT(args[0], i), &MemoryType)) return NULL;
        ((void **)PyBytes_AS_STRING(key))[i] = ((Memory *)AT(args[0], i))->block->address;
    }
    return Py_XNewRef(key);
}

FUNCTION(pick) {
    PyObject *picked = TAKES(&PyList_Type, &PyList_Type) ? PyList_New(PyList_GET_SIZE(args[1])) : NULL;
    for (Py_ssize_t i = 0; picked && i < PyList_GET_SIZE(picked); i++) {
        PyList_SET_ITEM(picked, i, Py_XNewRef(PyList_GetItem(args[0], INDEX_AT(args[1], i))));
        if (!PyList_GET_ITEM(picked, i)) Py_CLEAR(picked);
    }
    return picked;
}

FUNCTION(array_on) {
    if (!TAKES(&MemoryType, ANYTHING, &PyTuple_Type, ANYTHING)) return NULL;
    OWNED PyObject *nothing = PyTuple_New(0);
    OWNED PyObject *node =
        (PyObject *)new_node((PyObject *)((Memory *)args[0])->core, settings.STORED, nothing, args[1], args[2]);
    Handle *x = node && settle((Node *)node, args[0]) == 0 ? (Handle *)own(Py_NewRef(node), false) : NULL;
    if (x) Py_SETREF(x->mode, Py_NewRef(args[3]));
    return (PyObject *)x;
}
