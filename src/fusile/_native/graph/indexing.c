/* Views by integers, slices, None and an ellipsis, and by a new shape. An extent or a stride may be a `Size`. */
#include "warm.h"

typedef struct {
    PyObject **shape, **strides, *offset;
    Py_ssize_t rank, moved; /* the last is still to be added to the offset */
} Layout;

static PyObject *computed_strides(PyObject *shape) {
    PyObject *strides = PyTuple_New(PyTuple_GET_SIZE(shape));
    for (Py_ssize_t axis = PyTuple_GET_SIZE(shape), last = axis - 1; strides && axis--;) {
        PyObject *inner = axis < last ? AT(strides, axis + 1) : NULL;
        PyObject *stride = !inner                              ? PyLong_FromLong(1)
                           : PyObject_Not(AT(shape, axis + 1)) ? Py_NewRef(inner)
                                                               : PyNumber_Multiply(inner, AT(shape, axis + 1));
        PyTuple_SET_ITEM(strides, axis, stride);
        if (!stride) Py_CLEAR(strides);
    }
    return strides;
}

/* Whether the numbers are all of type `int`. A `Size` belongs to one rehearsal, and must not be kept. */
static bool are_plain(PyObject *const *numbers, Py_ssize_t count) {
    while (count && PyLong_CheckExact(numbers[count - 1])) count--;
    return !count;
}

/* Steals the numbers. A loop takes the same few windows again and again, so equal tuples are mostly one object. */
static PyObject *tuple_of(PyObject *const *numbers, Py_ssize_t count) {
    static PyObject *recent[256];
    bool is_plain = are_plain(numbers, count);
    uint64_t hash = 0;
    for (Py_ssize_t i = 0; is_plain && i < count; i++)
        hash = (hash + (uint64_t)index_of(numbers[i]) + 1) * UINT64_C(0x9E3779B97F4A7C15);
    PyObject **place = &recent[hash >> 56];
    bool is_same = is_plain && *place && PyTuple_GET_SIZE(*place) == count;
    for (Py_ssize_t i = 0; is_same && i < count; i++)
        is_same = index_of(PyTuple_GET_ITEM(*place, i)) == index_of(numbers[i]);
    PyObject *tuple = is_same ? Py_NewRef(*place) : PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (tuple && !is_same) PyTuple_SET_ITEM(tuple, i, numbers[i]);
        else Py_DECREF(numbers[i]);
    }
    if (tuple && is_plain && !is_same) Py_XSETREF(*place, Py_NewRef(tuple));
    return tuple;
}

static PyObject *dense_strides(PyObject *shape) {
    static struct { PyObject *shape, *strides; } recent[61];
    size_t place = (uintptr_t)shape % Py_ARRAY_LENGTH(recent);
    if (recent[place].shape == shape) return Py_NewRef(recent[place].strides);
    PyObject *strides = computed_strides(shape);
    if (strides && are_plain(PySequence_Fast_ITEMS(shape), PyTuple_GET_SIZE(shape))) {
        Py_XSETREF(recent[place].shape, Py_NewRef(shape));
        Py_XSETREF(recent[place].strides, Py_NewRef(strides));
    }
    return strides;
}

PyObject *as_view(PyObject *value) {
    if (Py_IS_TYPE(value, &ViewType)) return Py_NewRef(value);
    OWNED PyObject *strides = dense_strides(((Node *)value)->shape), *zero = PyLong_FromLong(0);
    return strides ? new_view((Node *)value, ((Node *)value)->shape, strides, zero) : NULL;
}

FUNCTION(as_view) {
    bool is_value = TAKES(ANYTHING) && (Py_IS_TYPE(args[0], &ViewType) || has_type(args[0], &NodeType));
    return is_value ? as_view(args[0]) : NULL;
}

/* Steals both, which may be NULL after an error. */
static int add_axis(Layout *to, PyObject *extent, PyObject *stride) {
    if (!extent || !stride) return Py_XDECREF(extent), Py_XDECREF(stride), -1;
    to->shape[to->rank] = extent;
    to->strides[to->rank++] = stride;
    return 0;
}

static PyObject *times(PyObject *stride, Py_ssize_t count) {
    if (PyLong_CheckExact(stride)) return PyLong_FromSsize_t(index_of(stride) * count);
    OWNED PyObject *factor = PyLong_FromSsize_t(count);
    return factor ? PyNumber_Multiply(stride, factor) : NULL;
}

static PyObject *sum(PyObject *offset, Py_ssize_t more) {
    if (!more) return Py_NewRef(offset);
    if (PyLong_CheckExact(offset)) return PyLong_FromSsize_t(index_of(offset) + more);
    OWNED PyObject *term = PyLong_FromSsize_t(more);
    return term ? PyNumber_Add(offset, term) : NULL;
}

static int advance(Layout *to, PyObject *stride, Py_ssize_t count) {
    if (PyLong_CheckExact(stride)) return to->moved += index_of(stride) * count, 0;
    if (!count) return 0;
    OWNED PyObject *distance = times(stride, count);
    Py_SETREF(to->offset, distance ? PyNumber_Add(to->offset, distance) : NULL);
    return to->offset ? 0 : -1;
}

/* False unless it is None or an `int` that fits. */
static bool read_bound(PyObject *bound, Py_ssize_t *number) {
    if (!PyLong_CheckExact(bound)) return bound == Py_None;
    return (*number = index_of(bound)) != -1 || !PyErr_Occurred() || (PyErr_Clear(), false);
}

static int slice_axis(Layout *to, PySliceObject *slice, PyObject *extent, PyObject *stride) {
    if (is_whole_slice(slice)) return add_axis(to, Py_NewRef(extent), Py_NewRef(stride));
    Py_ssize_t start = 0, stop = PY_SSIZE_T_MAX, step = 1;
    bool is_read = slice->step == Py_None && read_bound(slice->start, &start) && read_bound(slice->stop, &stop);
    if (!is_read && PySlice_Unpack((PyObject *)slice, &start, &stop, &step) < 0) return -1;
    Py_ssize_t count = PySlice_AdjustIndices(value_of(extent), &start, &stop, step);
    if (count && advance(to, stride, start) < 0) return -1;
    return add_axis(to, PyLong_FromSsize_t(count), count > 1 && step != 1 ? times(stride, step) : Py_NewRef(stride));
}

static int drop_axis(Layout *to, PyObject *index, Py_ssize_t axis, Py_ssize_t extent, PyObject *stride) {
    Py_ssize_t position = PyLong_CheckExact(index) ? PyNumber_AsSsize_t(index, NULL) : extent;
    if (position < -extent || position >= extent) {
        OWNED PyObject *checked = PyObject_CallFunction(settings.position, "Onn", index, axis, extent);
        if (!checked) return -1;
        position = PyLong_AsSsize_t(checked);
    }
    return advance(to, stride, position < 0 ? position + extent : position);
}

/* The ellipsis, or else the end of the index, stands for `unnamed` whole axes. */
static int lay_out(Layout *to, PyObject *shape, PyObject *strides, PyObject *const *parts, Py_ssize_t count,
                   Py_ssize_t unnamed) {
    int status = 0;
    for (Py_ssize_t i = 0, axis = 0; status == 0 && i <= count; i++) {
        PyObject *part = i < count ? parts[i] : Py_Ellipsis;
        if (part == Py_None) {
            status = add_axis(to, PyLong_FromLong(1), PyLong_FromLong(0));
        } else if (part == Py_Ellipsis) {
            for (; unnamed; unnamed--, axis++) add_axis(to, Py_NewRef(AT(shape, axis)), Py_NewRef(AT(strides, axis)));
        } else {
            PyObject *extent = AT(shape, axis), *stride = AT(strides, axis);
            status = PySlice_Check(part) ? slice_axis(to, (PySliceObject *)part, extent, stride)
                                         : drop_axis(to, part, axis, value_of(extent), stride);
            axis++;
        }
    }
    return status;
}

static PyObject *selected(PyObject *value, PyObject *const *parts, Py_ssize_t count) {
    PyObject *whole = ((Operand *)value)->shape;
    Py_ssize_t ellipses = 0, named = 0, made = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        ellipses += parts[i] == Py_Ellipsis;
        named += parts[i] != Py_Ellipsis && parts[i] != Py_None;
        made += parts[i] == Py_None || PySlice_Check(parts[i]);
    }
    Py_ssize_t unnamed = PyTuple_GET_SIZE(whole) - named;
    if (ellipses > 1) return PyErr_Format(PyExc_IndexError, "an index can have only one ellipsis (...)");
    if (unnamed < 0)
        return PyErr_Format(PyExc_IndexError, "too many indices for shape %R: %zd were given", whole, named);

    View *view = Py_IS_TYPE(value, &ViewType) ? (View *)value : NULL;
    OWNED PyObject *steps = view ? Py_NewRef(view->strides) : dense_strides(whole);
    PyObject *few[2 * MOST_AXES];
    PyObject **numbers = made + unnamed <= MOST_AXES ? few : PyMem_New(PyObject *, 2 * (size_t)(made + unnamed));
    if (!numbers) return PyErr_NoMemory();
    Layout to = {numbers, numbers + made + unnamed, view ? Py_NewRef(view->offset) : PyLong_FromLong(0)};
    int status = steps ? lay_out(&to, whole, steps, parts, count, unnamed) : -1;
    OWNED PyObject *shape = tuple_of(to.shape, to.rank), *strides = tuple_of(to.strides, to.rank), *start = to.offset;
    if (numbers != few) PyMem_Free(numbers);
    OWNED PyObject *offset = status < 0 || !shape || !strides ? NULL : sum(start, to.moved);
    return offset ? new_view(source_of(value), shape, strides, offset) : NULL;
}

FUNCTION(indexed) {
    if (!TAKES(ARRAY_TYPE, &PyTuple_Type)) return NULL;
    Handle *x = (Handle *)args[0];
    return shown_by(x, selected(x->value, PySequence_Fast_ITEMS(args[1]), PyTuple_GET_SIZE(args[1])), NULL);
}

/* A NumPy integer, or an array that stands for one and is at hand. */
static PyObject *as_integer(PyObject *part, PyObject *engine) {
    if (!is_array(part)) return is_numpy_integer(part) ? PyNumber_Index(part) : NULL;
    Handle *x = (Handle *)part;
    return x->mode == settings.SCALAR && engine_of(x) == engine && may_read_back() ? integer_at_hand(x->value) : NULL;
}

/* The view that `args[0][args[1]]` is, if each part of the index is basic or stands for an integer. */
static PyObject *basic_view(PyObject *const *args, bool *has_ellipsis) {
    bool is_tuple = PyTuple_CheckExact(args[1]);
    PyObject *const *parts = is_tuple ? PySequence_Fast_ITEMS(args[1]) : args + 1;
    PyObject *value = ((Handle *)args[0])->value;
    Py_ssize_t count = is_tuple ? PyTuple_GET_SIZE(args[1]) : 1;
    OWNED PyObject *replaced = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *part = parts[i];
        *has_ellipsis |= part == Py_Ellipsis;
        if (PyLong_CheckExact(part) || PySlice_Check(part) || part == Py_None || part == Py_Ellipsis) continue;
        OWNED PyObject *integer = as_integer(part, source_of(value)->engine);
        if (integer && !replaced) replaced = is_tuple ? PySequence_List(args[1]) : PyList_New(1);
        if (!integer || !replaced) return NULL;
        PyList_SetItem(replaced, i, Py_NewRef(integer));
    }
    PyObject *view = selected(value, replaced ? PySequence_Fast_ITEMS(replaced) : parts, count);
    if (!view && replaced && PyErr_ExceptionMatches(PyExc_IndexError))
        PyErr_Clear(); /* Python knows when to raise it */
    return view;
}

WAY(get_item) {
    Handle *x = (Handle *)args[0];
    if (count != 2 || !is_array(args[0]) || stands_for_scalar(x)) return NULL;
    PyObject *element = may_be_tracked(x) ? NULL : element_at_hand(x->value, args[1]);
    if (element || PyErr_Occurred()) return own(element, true);
    bool has_ellipsis = false;
    OWNED PyObject *view = basic_view(args, &has_ellipsis);
    if (!view) return NULL;
    if (has_ellipsis || PyTuple_GET_SIZE(((View *)view)->shape)) return shown_by(x, Py_NewRef(view), NULL);
    if (may_be_tracked(x)) return NULL;
    PyObject *snapshot = snapshot_at_hand(view); /* so that `a[0], a[1] = a[1], a[0]` swaps */
    return own(snapshot || PyErr_Occurred() ? snapshot : copy_of(view), true);
}

bool is_plain_write(Handle *target, PyObject *value) {
    if (target->mode != settings.WRITABLE || may_be_tracked(target) || PyDict_GET_SIZE(settings.mirrors)) return false;
    if (!is_array(value)) return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || dtype_of_scalar(value);
    Handle *x = (Handle *)value;
    PyObject *dtype = dtype_of(x);
    bool may_warn = (dtype == settings.complex64 || dtype == settings.complex128) && dtype != dtype_of(target);
    return !may_warn && !may_be_tracked(x) && engine_of(x) == engine_of(target);
}

static bool is_same_window(View *a, PyObject *value) {
    View *b = (View *)value;
    return Py_IS_TYPE(value, &ViewType) && a->base == b->base &&
           PyObject_RichCompareBool(a->offset, b->offset, Py_EQ) == 1 && is_same_shape(a->shape, b->shape) &&
           is_same_shape(a->strides, b->strides);
}

static PyObject *as_value(PyObject *x, PyObject *dtype) {
    if (is_array(x)) return Py_NewRef(((Handle *)x)->value);
    PyObject *own_dtype = dtype_of_scalar(x);
    if (own_dtype == dtype) return constant_from_scalar(x, dtype);
    return own_dtype ? PyObject_CallFunctionObjArgs(settings.constant, x, dtype, NULL) : new_constant(x, dtype);
}

WAY(set_item) {
    if (count != 3 || !is_array(args[0]) || !is_plain_write((Handle *)args[0], args[2])) return NULL;
    int status = store_element(((Handle *)args[0])->value, args[1], args[2]);
    if (status) return status < 0 ? NULL : Py_NewRef(Py_None);
    bool has_ellipsis = false;
    OWNED PyObject *view = basic_view(args, &has_ellipsis);
    View *target = (View *)view;
    OWNED PyObject *value = view ? as_value(args[2], target->dtype) : NULL;
    if (!value || !broadcasts_to(((Operand *)value)->shape, target->shape)) return NULL;
    status = is_same_window(target, value) ? 1 : store_at_hand(target, value); /* the same, as after `a[i] += b` */
    return status > 0 || (status == 0 && write_window(target, value) == 0) ? Py_NewRef(Py_None) : NULL;
}

/* Of an array in C order. The detail says whether the extents may be separate arguments. */
WAY(reshape) {
    Handle *x = (Handle *)args[0];
    if (count < 2 || (count > 2 && detail != Py_True) || !is_array(args[0]) || stands_for_scalar(x)) return NULL;
    View *view = Py_IS_TYPE(x->value, &ViewType) ? (View *)x->value : NULL;
    if (log_of(engine_of(x)) || (view && !is_contiguous(view))) return NULL;
    bool is_tuple = count == 2 && PyTuple_CheckExact(args[1]);
    PyObject *const *extents = is_tuple ? PySequence_Fast_ITEMS(args[1]) : args + 1;
    Py_ssize_t rank = is_tuple ? PyTuple_GET_SIZE(args[1]) : count - 1;
    Py_ssize_t left = element_count(shape_of(x)), open = -1;
    for (Py_ssize_t axis = 0; axis < rank; axis++) {
        Py_ssize_t extent = PyLong_CheckExact(extents[axis]) ? PyNumber_AsSsize_t(extents[axis], NULL) : 0;
        if (extent == -1 && open < 0) open = axis;
        else if (extent < 1 || left % extent) return NULL;
        else left /= extent;
    }
    OWNED PyObject *shape = left && (left == 1 || open >= 0) && rank <= MOST_AXES ? PyTuple_New(rank) : NULL;
    if (!shape) return NULL;
    EACH(axis, shape) PyTuple_SET_ITEM(shape, axis, axis == open ? PyLong_FromSsize_t(left) : Py_NewRef(extents[axis]));
    OWNED PyObject *strides = PyErr_Occurred() ? NULL : dense_strides(shape), *zero = PyLong_FromLong(0);
    if (!strides) return NULL;
    return shown_by(x, new_view(source_of(x->value), shape, strides, view ? view->offset : zero), NULL);
}
