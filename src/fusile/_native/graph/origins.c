/* Finding a value's elements behind pending copies. */
#include "warm.h"

PyObject *origin(PyObject *value) {
    Node *node = source_of(value);
    if (is_recording()) return PyObject_CallOneArg(settings.through_copies, value);
    if (!is_pending(node) || !is_copy(node)) return Py_NewRef(value);

    View *view = Py_IS_TYPE(value, &ViewType) ? (View *)value : NULL;
    Py_ssize_t offset = view ? PyLong_AsSsize_t(view->offset) : 0;
    for (PyObject *from; is_pending(node) && is_copy(node); node = source_of(from)) {
        from = AT(node->args, 0);
        View *inner = Py_IS_TYPE(from, &ViewType) ? (View *)from : NULL;
        if (!is_same_shape(((Operand *)from)->shape, node->shape) || (view && inner && !is_contiguous(inner)))
            return PyObject_CallOneArg(settings.through_copies, value); /* it takes arithmetic on strides */
        view = view ? view : inner;
        offset += inner ? PyLong_AsSsize_t(inner->offset) : 0;
    }
    OWNED PyObject *kept = Py_NewRef(node), *strides = view ? Py_NewRef(view->strides) : NULL, *start = PyLong_FromSsize_t(offset);
    return !view ? Py_NewRef(node) : start ? new_view(node, ((Operand *)value)->shape, strides, start) : NULL;
}
