/* Finding a value's elements behind pending copies. */
#include "warm.h"

static bool shows_pending_copy(PyObject *value) { return is_pending(source_of(value)) && is_copy(source_of(value)); }

/* The elements that `value` shows of a pending copy, in `from`, which it copies. None if no strides describe them. */
static PyObject *within(PyObject *value, PyObject *from) {
    Node *copy = source_of(value);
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

/* Two copies may undo each other's order of axes, so that strides describe the elements only behind both. */
static PyObject *behind(PyObject *value) {
    OWNED PyObject *from = Py_NewRef(AT(source_of(value)->args, 0)), *found = within(value, from);
    if (found != Py_None || !shows_pending_copy(from)) return Py_XNewRef(found);
    OWNED PyObject *further = behind(from);
    return further && further != Py_None ? within(value, further) : Py_XNewRef(further);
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
    while (value && shows_pending_copy(value)) {
        OWNED PyObject *found = behind(value);
        if (found == Py_None) break;
        Py_SETREF(value, Py_XNewRef(found));
    }
    return value;
}

FUNCTION(through_copies) {
    OWNED PyObject *view = py_as_view(module, args, count), *found = view ? origin(args[0]) : NULL;
    return found ? as_view(found) : NULL;
}
