/* Taping an elementwise op, and its pullback. `_core/slopes.py` supplies the rules. */
#include "warm.h"

/* The fields of `slopes._Pull`. */
enum { OPERATION, DTYPE, NEEDS };

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *pulls; /* one or None for each operand */
    PyObject *saved; /* the result and the operands, with None for those that no pull in use needs */
} Slopes;

static PyObject *as_operand(PyObject *x, PyObject *dtype) {
    if (is_array(x)) return Py_NewRef(((Handle *)x)->value);
    if (PyFloat_CheckExact(x) || PyLong_CheckExact(x)) return new_constant(x, dtype);
    return PyObject_CallFunctionObjArgs(settings.constant, x, dtype, NULL);
}

static PyObject *pulled(PyObject *pull, Handle *g, PyObject *saved) {
    if (AT(pull, OPERATION) == Py_None) return Py_NewRef(g);
    bool is_differentiated = is_tracked((PyObject *)g);
    EACH(i, saved) is_differentiated |= is_tracked(AT(saved, i));
    if (is_differentiated)
        return PyObject_CallFunctionObjArgs(settings.pull_with_arrays, pull, g, saved, NULL);

    PyObject *needs = AT(pull, NEEDS);
    OWNED PyObject *args = PyTuple_New(1 + PyTuple_GET_SIZE(needs));
    if (!args) return NULL;
    PyTuple_SET_ITEM(args, 0, Py_NewRef(g->value));
    EACH(i, needs) {
        PyObject *arg = as_operand(AT(saved, INDEX_AT(AT(needs, i), 0)), AT(AT(needs, i), 1));
        if (!arg) return NULL;
        PyTuple_SET_ITEM(args, 1 + i, arg);
    }
    PyObject *engine = engine_of(g), *shape = shape_of(g);
    return own(new_pending(engine, AT(pull, OPERATION), args, AT(pull, DTYPE), shape), false);
}

static PyObject *slopes_call(Slopes *self, PyObject *const *args, size_t count, PyObject *keywords) {
    if (!TAKES(&HandleType, ANYTHING)) return NULL;
    PyObject *results = PySequence_List(args[1]);
    for (Py_ssize_t i = 0; results && i < PyList_GET_SIZE(self->pulls); i++) {
        PyObject *pull = AT(self->pulls, i), *wanted = PyList_GetItem(results, i), *result = NULL;
        if (wanted)
            result = wanted == Py_True && pull != Py_None ? pulled(pull, (Handle *)args[0], self->saved)
                                                          : Py_NewRef(Py_None);
        if (!result || PyList_SetItem(results, i, result) < 0) Py_CLEAR(results);
    }
    return results;
}

PyTypeObject SlopesType = {
    TYPE_HEAD(Slopes),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_dealloc = free_with_members,
    .tp_members = (PyMemberDef[]){READABLE(Slopes, pulls), READABLE(Slopes, saved), {0}},
    .tp_vectorcall_offset = offsetof(Slopes, call),
    .tp_call = PyVectorcall_Call,
};

static PyObject *new_slopes(PyObject *pulls) {
    Slopes *self = PyObject_New(Slopes, &SlopesType);
    if (!self) return NULL;
    self->call = (vectorcallfunc)slopes_call;
    self->pulls = Py_NewRef(pulls);
    if (!(self->saved = PyList_New(1 + PyList_GET_SIZE(pulls)))) return Py_DECREF(self), NULL;
    EACH(i, self->saved) PyList_SET_ITEM(self->saved, i, Py_NewRef(Py_None));
    return (PyObject *)self;
}

static int save_needs(PyObject *pull, PyObject *saved, PyObject *result, PyObject *inputs) {
    PyObject *needs = AT(pull, NEEDS);
    EACH(i, needs) {
        Py_ssize_t place = INDEX_AT(AT(needs, i), 0);
        if (AT(saved, place) != Py_None) continue;
        PyObject *value = save(place ? AT(inputs, place - 1) : result);
        if (!value || PyList_SetItem(saved, place, value) < 0) return -1;
    }
    return 0;
}

static int record_pulls(PyObject *pulls, PyObject *result, PyObject *const *operands, Py_ssize_t count) {
    OWNED PyObject *slopes = new_slopes(pulls), *inputs = slopes ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; inputs && i < count; i++) PyTuple_SET_ITEM(inputs, i, Py_NewRef(operands[i]));
    OWNED PyObject *edges = inputs ? record(result, inputs, slopes, Py_None) : NULL;
    int status = edges ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        if (AT(edges, i) != Py_None && AT(pulls, i) != Py_None)
            status = save_needs(AT(pulls, i), ((Slopes *)slopes)->saved, result, inputs);
    }
    return status;
}

int record_slopes(PyObject *typed, PyObject *result, PyObject *const *operands, Py_ssize_t count) {
    OWNED PyObject *pulls = PyObject_CallOneArg(settings.pulls_of, typed);
    if (!pulls || pulls == Py_None) return pulls ? 0 : -1;
    if (count != PyList_GET_SIZE(pulls)) return PyErr_Format(PyExc_TypeError, "%R got %zd operands", typed, count), -1;
    return record_pulls(pulls, result, operands, count);
}

FUNCTION(record_slopes) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "record_slopes takes an op, its result and its operands");
    return record_slopes(args[0], args[1], args + 2, count - 2) < 0 ? NULL : Py_NewRef(Py_None);
}
