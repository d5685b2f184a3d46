/* Indexing with integers, slices, None and an ellipsis. */
#include "warm.h"

typedef struct {
    PyObject *shape, *strides;
    Py_ssize_t rank, offset;
} Layout;

static Py_ssize_t number_at(PyObject *tuple, Py_ssize_t i) { return PyNumber_AsSsize_t(PyTuple_GET_ITEM(tuple, i), NULL); }

static Py_ssize_t stride_of(Operand *value, Py_ssize_t axis) {
    if (Py_IS_TYPE(value, &ViewType)) return number_at(((View *)value)->strides, axis);
    Py_ssize_t stride = 1;
    while (++axis < PyTuple_GET_SIZE(value->shape)) {
        Py_ssize_t extent = number_at(value->shape, axis);
        stride *= extent ? extent : 1;
    }
    return stride;
}

static int add_axis(Layout *to, Py_ssize_t extent, Py_ssize_t stride) {
    PyTuple_SET_ITEM(to->shape, to->rank, PyLong_FromSsize_t(extent));
    PyTuple_SET_ITEM(to->strides, to->rank, PyLong_FromSsize_t(stride));
    to->rank++;
    return PyErr_Occurred() ? -1 : 0;
}

static int slice_axis(Layout *to, PyObject *slice, Py_ssize_t extent, Py_ssize_t stride) {
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0) return -1;
    Py_ssize_t count = PySlice_AdjustIndices(extent, &start, &stop, step);
    if (count) to->offset += start * stride;
    return add_axis(to, count, count > 1 ? stride * step : stride);
}

static int drop_axis(Layout *to, PyObject *index, Py_ssize_t axis, Py_ssize_t extent, Py_ssize_t stride) {
    Py_ssize_t position = PyLong_CheckExact(index) ? PyNumber_AsSsize_t(index, NULL) : extent;
    if (position < -extent || position >= extent) {
        OWNED PyObject *checked = PyObject_CallFunction(settings.position, "Onn", index, axis, extent);
        if (!checked) return -1;
        position = PyLong_AsSsize_t(checked);
    }
    to->offset += (position < 0 ? position + extent : position) * stride;
    return 0;
}

/* The ellipsis, or else the end of the index, stands for `unnamed` whole axes. */
static int lay_out(Layout *to, Operand *from, PyObject *parts, Py_ssize_t unnamed) {
    Py_ssize_t axis = 0, count = PyTuple_GET_SIZE(parts);
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i <= count; i++) {
        PyObject *part = i < count ? PyTuple_GET_ITEM(parts, i) : Py_Ellipsis;
        if (part == Py_None) {
            status = add_axis(to, 1, 0);
        } else if (part == Py_Ellipsis) {
            for (; status == 0 && unnamed; unnamed--, axis++)
                status = add_axis(to, number_at(from->shape, axis), stride_of(from, axis));
        } else {
            Py_ssize_t extent = number_at(from->shape, axis), stride = stride_of(from, axis);
            status = PySlice_Check(part) ? slice_axis(to, part, extent, stride) : drop_axis(to, part, axis, extent, stride);
            axis++;
        }
    }
    return status;
}

FUNCTION(indexed) {
    if (!TAKES(ARRAY_TYPE, &PyTuple_Type)) return NULL;
    Operand *value = (Operand *)((Handle *)args[0])->value;
    Py_ssize_t ellipses = 0, named = 0, made = 0;
    EACH(i, args[1]) {
        PyObject *part = AT(args[1], i);
        ellipses += part == Py_Ellipsis;
        named += part != Py_Ellipsis && part != Py_None;
        made += part == Py_None || PySlice_Check(part);
    }
    Py_ssize_t unnamed = PyTuple_GET_SIZE(value->shape) - named;
    if (ellipses > 1) return PyErr_Format(PyExc_IndexError, "an index can have only one ellipsis (...)");
    if (unnamed < 0) return PyErr_Format(PyExc_IndexError, "too many indices for shape %R: %zd were given", value->shape, named);

    OWNED PyObject *shape = PyTuple_New(made + unnamed), *strides = PyTuple_New(made + unnamed);
    Layout to = {shape, strides, .offset = Py_IS_TYPE(value, &ViewType) ? PyLong_AsSsize_t(((View *)value)->offset) : 0};
    if (!shape || !strides || lay_out(&to, value, args[1], unnamed) < 0) return NULL;
    OWNED PyObject *offset = PyLong_FromSsize_t(to.offset);
    return offset ? py_window(module, (PyObject *[]){args[0], shape, strides, offset}, 4) : NULL;
}
