/* The loop of the backward pass. The sums that it adds to are `autodiff/backward.py`'s `Cotangents`. */
#include "warm.h"

/* The fields of `taping.Record`, `taping.Edge` and `recipes.Contribution`. */
enum { OUTPUTS, INPUTS, PULLBACK, NEED, RECORD_FIELDS };
enum { VARIABLE, PLACE, IS_WAITING, IS_COSTLY };

struct Pass {
    PyObject *tape, *cotangents, *sums, *pieces, *waiting, *costly;
    PyObject *batches; /* of the outputs of the record in hand, or NULL */
};

int append_origin(PyObject *nodes, PyObject *value) {
    OWNED PyObject *found = origin(value);
    return found ? PyList_Append(nodes, (PyObject *)source_of(found)) : -1;
}

int append_waiting(Pass *pass, PyObject *nodes) {
    EACH(i, pass->waiting) {
        PyObject *sum = PyDict_GetItem(pass->sums, AT(pass->waiting, i));
        if (sum && append_origin(nodes, ((Handle *)sum)->value) < 0) return -1;
        PyObject *pieces = PyDict_GetItem(pass->pieces, AT(pass->waiting, i)), *piece;
        for (Py_ssize_t at = 0; pieces && PyDict_Next(pieces, &at, NULL, &piece);) {
            if (append_origin(nodes, ((Handle *)piece)->value) < 0) return -1;
        }
    }
    return PyList_SetSlice(pass->waiting, 0, PY_SSIZE_T_MAX, NULL) |
           PyList_SetSlice(pass->costly, 0, PY_SSIZE_T_MAX, NULL);
}

static PyObject *take(Pass *pass, PyObject *record) {
    PyObject *outputs = AT(record, OUTPUTS), *need = AT(record, NEED);
    if (!Py_IS_TYPE(outputs, &VariableType) || need != Py_None || PyDict_GetItem(pass->pieces, outputs))
        return PyObject_CallMethodObjArgs(pass->cotangents, names.take_for, outputs, need, NULL);
    PyObject *g = Py_XNewRef(PyDict_GetItem(pass->sums, outputs));
    if (!g) Py_RETURN_NONE;
    if (dtype_of((Handle *)g) != ((Variable *)outputs)->dtype) /* a wide sum, to be rounded */
        Py_SETREF(g, PyObject_CallMethodObjArgs(pass->cotangents, names.take_for, outputs, need, NULL));
    else if (PyDict_DelItem(pass->sums, outputs) < 0) Py_CLEAR(g);
    return g;
}

/* Whether `pulled`, as it stands, is all that the edge's variable has got so far. */
static bool is_first_and_whole(Pass *pass, PyObject *edge, PyObject *pulled) {
    if (!is_array(pulled) || AT(edge, PLACE) != Py_None) return false;
    Variable *variable = (Variable *)AT(edge, VARIABLE);
    Operand *value = (Operand *)((Handle *)pulled)->value;
    return value->dtype == variable->dtype && is_same_shape(value->shape, variable->shape) &&
           !PyDict_GetItem(pass->sums, (PyObject *)variable);
}

static int give(Pass *pass, PyObject *edge, PyObject *pulled, PyObject *g, PyObject *need) {
    if (pass->batches && pass->batches != ((Variable *)AT(edge, VARIABLE))->batches) {
        PyObject *args[] = {pass->cotangents, edge, pulled, g, need, pass->batches, pass->tape};
        return status_of(PyObject_VectorcallMethod(names.receive_from_members, args, Py_ARRAY_LENGTH(args), NULL));
    }
    bool may_be_owned = need != Py_None && pulled == g;
    if (!may_be_owned && !PyList_GET_SIZE(pass->costly) && is_first_and_whole(pass, edge, pulled))
        return PyDict_SetItem(pass->sums, AT(edge, VARIABLE), pulled);
    return status_of(PyObject_CallMethodObjArgs(pass->cotangents, names.receive, edge, pulled, g, need, NULL));
}

static int pull_through_recipe(Pass *pass, PyObject *record, PyObject *g) {
    PyObject *edges = AT(record, INPUTS), *contributions;
    OWNED PyObject *pulled = pull_repeated(AT(record, PULLBACK), g, pass, &contributions);
    if (!pulled) return -1;
    EACH(i, pulled) if (give(pass, AT(edges, i), AT(pulled, i), g, Py_None) < 0) return -1;
    EACH(i, pulled) {
        PyObject *variable = AT(AT(edges, i), VARIABLE);
        if (AT(AT(contributions, i), IS_WAITING) == Py_True && PyList_Append(pass->waiting, variable) < 0) return -1;
        if (AT(AT(contributions, i), IS_COSTLY) == Py_True && PyList_Append(pass->costly, variable) < 0) return -1;
    }
    return 0;
}

/* All outputs of a record are of the same batches. */
static PyObject *batches_of(PyObject *outputs) {
    if (Py_IS_TYPE(outputs, &VariableType)) return ((Variable *)outputs)->batches;
    EACH(i, outputs) if (AT(outputs, i) != Py_None && batches_of(AT(outputs, i))) return batches_of(AT(outputs, i));
    return NULL;
}

static int pull_through(Pass *pass, PyObject *record) {
    if (!PyTuple_Check(record) || PyTuple_GET_SIZE(record) != RECORD_FIELDS || !PyList_Check(AT(record, INPUTS)))
        return PyErr_Format(PyExc_TypeError, "expected a record, got %R", record), -1;
    PyObject *edges = AT(record, INPUTS);
    OWNED PyObject *g = take(pass, record);
    if (!g || g == Py_None) return g ? 0 : -1;
    pass->batches = batches_of(AT(record, OUTPUTS));
    if (Py_IS_TYPE(AT(record, PULLBACK), &RepeatedType)) return pull_through_recipe(pass, record, g);

    OWNED PyObject *wanted = wanted_by(pass->tape, edges);
    OWNED PyObject *given = wanted ? PyObject_CallFunctionObjArgs(AT(record, PULLBACK), g, wanted, NULL) : NULL;
    OWNED PyObject *pulled = given ? PySequence_Tuple(given) : NULL;
    int status = pulled ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i < Py_MIN(PyTuple_GET_SIZE(pulled), PyList_GET_SIZE(wanted)); i++) {
        if (AT(pulled, i) != Py_None && AT(wanted, i) == Py_True)
            status = give(pass, AT(edges, i), AT(pulled, i), g, AT(record, NEED));
    }
    return status;
}

FUNCTION(pull_back) {
    if (!TAKES(ANYTHING, &PyList_Type, ANYTHING, &PyDict_Type, &PyDict_Type, &PyList_Type, &PyList_Type)) return NULL;
    Pass pass = {args[0], args[2], args[3], args[4], args[5], args[6]};
    for (Py_ssize_t left; (left = PyList_GET_SIZE(args[1]));) {
        OWNED PyObject *record = Py_NewRef(AT(args[1], left - 1));
        if (PyList_SetSlice(args[1], left - 1, left, NULL) < 0 || pull_through(&pass, record) < 0) return NULL;
        if (PyErr_CheckSignals() < 0) return NULL;
    }
    Py_RETURN_NONE;
}
