/* Finding a value's elements behind pending copies. */
#include "warm.h"

/* The elements that `value` shows of a pending copy, in that copy's operand. None if no strides describe them. */
static PyObject *behind(PyObject *value) {
    Node *copy = source_of(value);
    PyObject *from = AT(copy->args, 0);
    bool is_whole = is_same_shape(((Operand *)from)->shape, copy->shape);
    if (is_whole && value == (PyObject *)copy) return Py_NewRef(from);
    OWNED PyObject *outer = as_view(value);
    View *view = (View *)outer;
    if (!outer) return NULL;
    if (is_whole && Py_IS_TYPE(from, &NodeType))
        return new_view((Node *)from, view->shape, view->strides, view->offset);

    OWNED PyObject *source = as_view(from), *composed = NULL;
    View *inner = (View *)source;
    if (!source) return NULL;
    if (!is_whole || log_of(copy->engine) || !is_contiguous(inner)) {
        PyObject *layouts[] = {view->shape, view->strides, view->offset, copy->shape, inner->shape, inner->strides};
        composed = PyObject_Vectorcall(settings.composed, layouts, Py_ARRAY_LENGTH(layouts), NULL);
        if (!composed || composed == Py_None) return Py_XNewRef(composed);
    }
    OWNED PyObject *offset = PyNumber_Add(composed ? AT(composed, 1) : view->offset, inner->offset);
    return offset ? new_view(inner->base, view->shape, composed ? AT(composed, 0) : view->strides, offset) : NULL;
}

PyObject *origin(PyObject *value) {
    PyObject *engine = source_of(value)->engine;
    if (log_of(engine)) return PyObject_CallMethodOneArg(engine, names.origin, value);
    if (is_recording()) {
        OWNED PyObject *values = PyTuple_Pack(1, value);
        if (!values || status_of(PyObject_CallOneArg(settings.touch, values)) < 0) return NULL;
    }
    return py_behind_copies(NULL, &value, 1);
}

FUNCTION(behind_copies) {
    PyObject *value = Py_NewRef(args[0]);
    while (value && is_pending(source_of(value)) && is_copy(source_of(value))) {
        OWNED PyObject *kept = Py_NewRef(source_of(value)->args), *found = behind(value);
        if (found == Py_None) break;
        Py_SETREF(value, Py_XNewRef(found));
    }
    return value;
}

FUNCTION(through_copies) {
    OWNED PyObject *view = py_as_view(module, args, count), *found = view ? origin(args[0]) : NULL;
    return found ? as_view(found) : NULL;
}
