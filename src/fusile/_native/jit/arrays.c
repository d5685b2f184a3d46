/* What a replay asks of each of its arrays. In Python this took longer than launching the graph. */
#include "../graph/warm.h"

static View *view_of(Handle *x) { return ((Operand *)x->value)->base ? (View *)x->value : NULL; }

FUNCTION(signature_of) {
    if (!TAKES(&HandleType)) return NULL;
    Handle *x = (Handle *)args[0];
    View *view = view_of(x);
    Node *node = source_of(x->value);
    Operand *value = (Operand *)x->value;
    bool is_strided = view && !is_contiguous(view) && !is_empty(view->shape);
    return PyTuple_Pack(7, value->shape, value->dtype, is_strided ? view->strides : Py_None, node->engine,
                        x->mode, node->exposed ? Py_True : Py_False, node->recorded ? Py_True : Py_False);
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
