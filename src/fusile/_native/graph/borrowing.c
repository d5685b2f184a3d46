/* Lends small arrays to NumPy, where their memory is the host's. `_core/borrowing.py` says what for. */
#include "warm.h"

/* Kernels take over past this many picked elements. */
#define FEW_PICKS 4096

/* And past this many behind a mask, whose count the host would have to wait for anyway. */
#define FEW_MASKED (1 << 17)

#define MOST_LENT 8

/* ---- Calling ---- */

typedef struct {
    PyObject *engine;
    Handle *arrays[MOST_LENT];
    Py_ssize_t count;
} Loan;

static bool add_to(Loan *loan, Handle *x) {
    Node *node = source_of(x->value);
    if (loan->count == MOST_LENT || (loan->count && node->engine != loan->engine) || !is_host(node->engine))
        return false;
    loan->engine = node->engine;
    loan->arrays[loan->count++] = x;
    return !may_be_tracked(x) && !node->author && !node->whole && PyTuple_GET_SIZE(shape_of(x));
}

/* A NumPy array on the memory of a stored value. NULL, with no error set, if that is not at rest. */
static PyObject *as_ndarray(PyObject *value, bool writes) {
    Node *node = source_of(value);
    Operand *like = (Operand *)value;
    if (is_empty(like->shape))
        return PyObject_Vectorcall(settings.ndarray, (PyObject *[]){like->shape, like->dtype}, 2, NULL);
    if (node->exposed || !is_at_rest(node->memory, writes)) return NULL;
    OWNED PyObject *bytes = PyMemoryView_FromMemory(((Memory *)node->memory)->block->address, node->nbytes,
                                                    writes ? PyBUF_WRITE : PyBUF_READ);
    if (!bytes) return NULL;
    if (value == (PyObject *)node)
        return PyObject_Vectorcall(settings.ndarray, (PyObject *[]){like->shape, like->dtype, bytes}, 3, NULL);

    View *view = (View *)value;
    OWNED PyObject *size = PyObject_GetAttr(view->dtype, names.itemsize);
    OWNED PyObject *offset = size ? PyNumber_Multiply(view->offset, size) : NULL;
    OWNED PyObject *strides = offset ? PyTuple_New(PyTuple_GET_SIZE(view->strides)) : NULL;
    if (!strides) return NULL;
    EACH(i, strides) PyTuple_SET_ITEM(strides, i, PyNumber_Multiply(AT(view->strides, i), size));
    if (PyErr_Occurred()) return NULL;
    PyObject *args[] = {view->shape, view->dtype, bytes, offset, strides};
    return PyObject_Vectorcall(settings.ndarray, args, Py_ARRAY_LENGTH(args), NULL);
}

/* The argument with the next of `lent` in the place of each array. */
static PyObject *on_host(PyObject *x, PyObject ***lent) {
    if (is_array(x)) return Py_NewRef(*(*lent)++);
    if (!PyTuple_CheckExact(x)) return Py_NewRef(x);
    PyObject *parts = PyTuple_New(PyTuple_GET_SIZE(x));
    for (Py_ssize_t i = 0; parts && i < PyTuple_GET_SIZE(x); i++) {
        PyTuple_SET_ITEM(parts, i, on_host(PyTuple_GET_ITEM(x, i), lent));
        if (!PyTuple_GET_ITEM(parts, i)) Py_CLEAR(parts);
    }
    return parts;
}

static PyObject *uploaded(PyObject *engine, PyObject *host) {
    Py_buffer buffer;
    OWNED PyObject *dtype = PyObject_GetAttr(host, names.dtype);
    OWNED PyObject *shape = dtype ? PyObject_GetAttr(host, names.shape) : NULL;
    if (!shape || PyObject_GetBuffer(host, &buffer, PyBUF_STRIDES) < 0) return NULL;
    OWNED PyObject *memory = allocate_idle((Core *)engine, (size_t)buffer.len), *nothing = PyTuple_New(0);
    int status = memory ? 0 : -1;
    if (memory && buffer.len)
        status = PyBuffer_ToContiguous(((Memory *)memory)->block->address, &buffer, buffer.len, 'C');
    PyBuffer_Release(&buffer);
    Node *node = status < 0 ? NULL : new_node(engine, settings.STORED, nothing, dtype, shape);
    if (node && settle(node, memory) < 0) Py_CLEAR(node);
    return own((PyObject *)node, false);
}

/* NumPy arrays for those of the loan, once they are launched. A target comes first, and must stand apart.
 * After them come the values that they show, since they do not keep their memory alive themselves. */
static PyObject *lent_arrays(const Loan *loan, Node *target) {
    if (target && (evaluate_one(target) < 0 || save_readers(target, NULL) < 0)) return NULL;
    OWNED PyObject *values = PyList_New(loan->count), *nodes = values ? PyList_New(0) : NULL;
    if (!nodes) return NULL;
    EACH(i, values) {
        PyList_SET_ITEM(values, i, origin(loan->arrays[i]->value));
        Node *node = AT(values, i) ? source_of(AT(values, i)) : NULL;
        if (!node || (i && node == target) || (is_pending(node) && PyList_Append(nodes, (PyObject *)node) < 0))
            return NULL;
    }
    if (PyList_GET_SIZE(nodes) && evaluate(nodes) < 0) return NULL;
    for (Py_ssize_t i = 0; i < loan->count; i++) {
        PyObject *host = PyList_Append(values, AT(values, i)) < 0 ? NULL : as_ndarray(AT(values, i), target && !i);
        if (!host || PyList_SetItem(values, i, host) < 0) return NULL;
    }
    return Py_NewRef(values);
}

/* The lock keeps other threads from writing meanwhile. What NumPy refuses is left to Python, which has the messages. */
static PyObject *call_locked(PyObject *function, PyObject *args, const Loan *loan, Node *target, bool *is_ready) {
    OWNED PyObject *lent = lent_arrays(loan, target);
    OWNED PyObject *on_loan = lent ? on_host(args, &(PyObject **){PySequence_Fast_ITEMS(lent)}) : NULL;
    if (!(*is_ready = on_loan)) return NULL;
    OWNED PyObject *host = PyObject_Call(function, on_loan, NULL);
    if (!host && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    if (!host || target) return host && note_write(target) == 0 ? Py_NewRef(Py_True) : NULL;
    return uploaded(loan->engine, host);
}

/* The loan has the arrays among the arguments, in their order. Gives None where the call is not made. */
static PyObject *call_with(PyObject *function, PyObject *const *given, Py_ssize_t count, const Loan *loan, Node *target,
                           bool waits) {
    OWNED PyObject *args = may_read_back() ? PyTuple_New(count) : NULL;
    if (!args) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    EACH(i, args) PyTuple_SET_ITEM(args, i, Py_NewRef(given[i]));
    for (bool is_ready;; waits = false) {
        if (lock_graph() < 0) return NULL;
        OWNED PyObject *result = call_locked(function, args, loan, target, &is_ready);
        if (unlock_graph(PyErr_Occurred() ? -1 : 0) < 0) return NULL;
        if (is_ready || !waits) return Py_NewRef(result ? result : Py_None);
        if (status_of(PyObject_CallOneArg(settings.catch_up, loan->engine)) < 0) return NULL;
    }
}

FUNCTION(call_at_hand) {
    Loan loan = {0};
    if (!TAKES(ANYTHING, ARRAY_TYPE)) return NULL;
    return add_to(&loan, (Handle *)args[1]) ? call_with(args[0], args + 1, 1, &loan, NULL, false) : Py_NewRef(Py_None);
}

/* ---- Indexing ---- */

typedef struct {
    Loan loan;
    double picks; /* at most, by the arrays of integers together. -1 if there are none */
    bool has_mask, has_matrix;
} Survey;

static bool is_plain_integer(PyObject *x) {
    return PyLong_CheckExact(x) && (index_of(x) != -1 || !PyErr_Occurred() || (PyErr_Clear(), false));
}

static bool is_plain_bound(PyObject *x) { return x == Py_None || PyLong_CheckExact(x); }

static void count_picks(Survey *survey, Py_ssize_t picks, bool is_matrix) {
    survey->has_matrix |= is_matrix;
    survey->picks = survey->picks < 0    ? picks
                    : survey->has_matrix ? survey->picks * picks
                                         : Py_MAX(survey->picks, picks);
}

/* NumPy would take a large uint64 for a negative index. */
static bool survey_array(Survey *survey, PyObject *dtype, PyObject *shape, int depth) {
    if (dtype == settings.bool_ && depth < 2) survey->has_mask = true;
    else count_picks(survey, element_count(shape), depth > 1 || PyTuple_GET_SIZE(shape) > 1);
    return PyTuple_GET_SIZE(shape) &&
           (dtype == settings.bool_ ? depth < 2 : dtype == settings.int64 || dtype == settings.int32);
}

/* Whether NumPy can take this part of an index with no call back to Python. */
static bool survey_part(Survey *survey, PyObject *part, int depth) {
    if (is_array(part)) {
        Operand *value = (Operand *)((Handle *)part)->value;
        return add_to(&survey->loan, (Handle *)part) && survey_array(survey, value->dtype, value->shape, depth);
    }
    if ((PyObject *)Py_TYPE(part) == settings.ndarray) {
        OWNED PyObject *dtype = PyObject_GetAttr(part, names.dtype);
        OWNED PyObject *shape = dtype ? PyObject_GetAttr(part, names.shape) : NULL;
        return shape && survey_array(survey, dtype, shape, depth);
    }
    if (PyList_CheckExact(part)) {
        count_picks(survey, PyList_GET_SIZE(part), depth > 1);
        EACH(i, part) if (i == FEW_PICKS || !is_plain_integer(AT(part, i))) return false;
        return true;
    }
    if (PyTuple_CheckExact(part)) {
        EACH(i, part) if (depth > 1 || !survey_part(survey, AT(part, i), depth + 1)) return false;
        return true;
    }
    PySliceObject *slice = (PySliceObject *)part;
    if (PySlice_Check(part))
        return is_plain_bound(slice->start) && is_plain_bound(slice->stop) && is_plain_bound(slice->step);
    return part == Py_None || part == Py_Ellipsis || is_plain_integer(part);
}

/* Whether the index has arrays, and picks few enough of the elements of `x`. */
static bool picks_few(Survey *survey, Handle *x, PyObject *index, double most_masked) {
    *survey = (Survey){.picks = -1};
    if (!add_to(&survey->loan, x) || !survey_part(survey, index, 0)) return false;
    PyObject *shape = shape_of(x);
    Py_ssize_t size = element_count(shape), extent = INDEX_AT(shape, 0);
    if (!size || survey->has_mask) return size && survey->picks < 0 && size <= most_masked;
    PyObject *first = PyTuple_CheckExact(index) && PyTuple_GET_SIZE(index) ? AT(index, 0) : index;
    if (PySlice_Check(first) || first == Py_None || first == Py_Ellipsis)
        EACH(axis, shape) extent = Py_MIN(extent, INDEX_AT(shape, axis));
    return survey->picks >= 0 && survey->picks * (double)(size / extent) <= FEW_PICKS;
}

FUNCTION(pick_at_hand) {
    Survey survey;
    if (!TAKES(ANYTHING, ARRAY_TYPE, ANYTHING)) return NULL;
    if (!picks_few(&survey, (Handle *)args[1], args[2], FEW_MASKED))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return call_with(args[0], args + 1, 2, &survey.loan, NULL, survey.has_mask);
}

/* Whether NumPy has no converting to do, or none that rounds. */
static bool suits(PyObject *dtype, PyObject *value) {
    if (is_array(value)) return dtype_of((Handle *)value) == dtype;
    if (dtype == settings.float64) return PyFloat_CheckExact(value) || holds_integer(settings.int32, value);
    return holds_integer(dtype, value) ||
           (dtype == settings.float32 && is_plain_integer(value) && (size_t)index_of(value) <= 1);
}

FUNCTION(put_at_hand) {
    if (!TAKES(ANYTHING, ARRAY_TYPE, ANYTHING, ANYTHING, &PyBool_Type)) return NULL;
    Survey survey;
    Handle *x = (Handle *)args[1], *value = is_array(args[3]) ? (Handle *)args[3] : NULL;
    bool varies = value && element_count(shape_of(value)) != 1; /* or else a kernel needs no count of a mask */
    bool fits = is_plain_write(x, args[3]) && suits(dtype_of(x), args[3]) &&
                picks_few(&survey, x, args[2], varies ? FEW_MASKED : FEW_PICKS) &&
                (!value || add_to(&survey.loan, value)) && (args[4] == Py_True || !survey.has_matrix);
    if (!fits) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return call_with(args[0], args + 1, 3, &survey.loan, source_of(x->value), survey.has_mask && varies);
}
