/* The loop of the backward pass. The sums that it adds to are `autodiff/backward.py`'s `Cotangents`. */
#include "warm.h"

/* The fields of `taping.Record` and `taping.Edge`. */
enum { OUTPUTS, INPUTS, PULLBACK, NEED, RECORD_FIELDS };
enum { VARIABLE, PLACE };

typedef struct {
    PyObject *tape, *cotangents, *sums, *costly;
} Pass;

static PyObject *take(Pass *pass, PyObject *record) {
    PyObject *outputs = AT(record, OUTPUTS), *need = AT(record, NEED);
    if (!Py_IS_TYPE(outputs, &VariableType) || need != Py_None)
        return PyObject_CallMethodObjArgs(pass->cotangents, names.take_for, outputs, need, NULL);
    PyObject *g = Py_XNewRef(PyDict_GetItem(pass->sums, outputs));
    if (!g) Py_RETURN_NONE;
    if (((Operand *)((Handle *)g)->value)->dtype != ((Variable *)outputs)->dtype) /* a wide sum, to be rounded */
        Py_SETREF(g, PyObject_CallMethodObjArgs(pass->cotangents, names.take_for, outputs, need, NULL));
    else if (PyDict_DelItem(pass->sums, outputs) < 0) Py_CLEAR(g);
    return g;
}

/* Whether `pulled`, as it stands, is all that the edge's variable has got so far. */
static bool is_first_and_whole(Pass *pass, PyObject *edge, PyObject *pulled) {
    if (!is_array(pulled) || AT(edge, PLACE) != Py_None) return false;
    Variable *variable = (Variable *)AT(edge, VARIABLE);
    Operand *value = (Operand *)((Handle *)pulled)->value;
    return value->dtype == variable->dtype && PyObject_RichCompareBool(value->shape, variable->shape, Py_EQ) == 1 &&
           !PyDict_GetItem(pass->sums, (PyObject *)variable);
}

static int give(Pass *pass, PyObject *edge, PyObject *pulled, PyObject *g, PyObject *need) {
    bool may_be_owned = need != Py_None && pulled == g;
    if (!may_be_owned && !PyList_GET_SIZE(pass->costly) && is_first_and_whole(pass, edge, pulled))
        return PyDict_SetItem(pass->sums, AT(edge, VARIABLE), pulled);
    return status_of(PyObject_CallMethodObjArgs(pass->cotangents, names.receive, edge, pulled, g, need, NULL));
}

static int pull_through(Pass *pass, PyObject *record) {
    if (!PyTuple_Check(record) || PyTuple_GET_SIZE(record) != RECORD_FIELDS || !PyList_Check(AT(record, INPUTS)))
        return PyErr_Format(PyExc_TypeError, "expected a record, got %R", record), -1;
    PyObject *edges = AT(record, INPUTS);
    OWNED PyObject *g = take(pass, record);
    if (!g || g == Py_None) return g ? 0 : -1;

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
    if (!TAKES(ANYTHING, &PyList_Type, ANYTHING, &PyDict_Type, &PyList_Type)) return NULL;
    Pass pass = {args[0], args[2], args[3], args[4]};
    for (Py_ssize_t left; (left = PyList_GET_SIZE(args[1]));) {
        OWNED PyObject *record = Py_NewRef(AT(args[1], left - 1));
        if (PyList_SetSlice(args[1], left - 1, left, NULL) < 0 || pull_through(&pass, record) < 0) return NULL;
        if (PyErr_CheckSignals() < 0) return NULL;
    }
    Py_RETURN_NONE;
}
