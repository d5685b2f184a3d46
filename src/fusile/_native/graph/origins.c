/* Finding a value's elements behind pending copies, and reading one of them on the host. */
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

static PyObject *number_at(const char *address, PyObject *dtype) {
    if (dtype == settings.float64) return PyFloat_FromDouble(*(double *)address);
    if (dtype == settings.float32) return PyFloat_FromDouble(*(float *)address);
    return dtype == settings.bool_ ? PyBool_FromLong(*address) : PyLong_FromLongLong(dtype == settings.int32 ? *(int32_t *)address : *(int64_t *)address);
}

static PyObject *read_locked(PyObject *value, size_t itemsize) {
    OWNED PyObject *source = origin(value);
    if (!source || evaluate_one(source_of(source)) < 0) return NULL;
    PyObject *memory = source_of(source)->memory;
    if (is_readable(memory) <= 0) return NULL;
    Py_ssize_t offset = Py_IS_TYPE(source, &ViewType) ? PyLong_AsSsize_t(((View *)source)->offset) : 0;
    return number_at((char *)((Memory *)memory)->block->address + (size_t)offset * itemsize, ((Operand *)value)->dtype);
}

/* A 0-d array in the host's memory, as a Python number. The detail converts that, and lists the dtypes that it takes. */
WAY(read) {
    Handle *x = (Handle *)args[0];
    if (count != 1 || !is_array(args[0]) || may_be_tracked(x) || diversions) return NULL;
    Operand *value = (Operand *)x->value;
    Core *core = (Core *)source_of(x->value)->engine;
    if (PyTuple_GET_SIZE(value->shape) || !core->lane_count || !core->lanes[0]->queue->has_run_all) return NULL;
    OWNED PyObject *is_refused = NULL, *is_plain = PyObject_GetAttr(settings.jit_state, names.runs_plain);
    if (is_plain != Py_False || PyContextVar_Get(settings.forbidden, NULL, &is_refused) < 0 || is_refused != Py_False) return NULL;
    PyObject *itemsize = PyDict_GetItem(AT(detail, 1), value->dtype);
    if (!itemsize || lock_graph() < 0) return NULL;
    OWNED PyObject *number = read_locked(x->value, PyLong_AsSize_t(itemsize));
    if (unlock_graph(PyErr_Occurred() ? -1 : 0) < 0 || !number) return NULL;
    return AT(detail, 0) == Py_None ? Py_NewRef(number) : PyObject_CallOneArg(AT(detail, 0), number);
}
