/* Checks a list of guards. `guards.py` has the format. None of the user's code runs here. */
#include "../common.h"

enum { FETCH, PARENT, OPERAND, CHECK, EXPECTED }; /* the fields of a guard */
enum { CONSTANT, ITEM, CALL };
enum { ANY, EQUAL, TYPE, OBJECT, SAME };

#define FIELD_OF(guard, field) PyTuple_GET_ITEM(guard, field)
#define NUMBER_OF(guard, field) PyLong_AsSsize_t(PyTuple_GET_ITEM(guard, field))

/* Floats compare by their bits, so that NaN is itself and -0.0 is not 0.0. */
bool is_same(PyObject *a, PyObject *b) {
    if (a == b) return true;
    PyTypeObject *type = Py_TYPE(a);
    if (type != Py_TYPE(b)) return false;
    if (type == &PyTuple_Type) {
        if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
        EACH(i, a) if (!is_same(AT(a, i), AT(b, i))) return false;
        return true;
    }
    if (type == &PyFloat_Type) return !memcmp(&((PyFloatObject *)a)->ob_fval, &((PyFloatObject *)b)->ob_fval, sizeof(double));
    if (type == &PyComplex_Type) return !memcmp(&((PyComplexObject *)a)->cval, &((PyComplexObject *)b)->cval, sizeof(Py_complex));
    bool is_value = type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type || type == &PyRange_Type;
    return is_value && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

static PyObject *fetch(Py_ssize_t how, PyObject *parent, PyObject *operand) {
    if (how == CONSTANT) return Py_NewRef(operand);
    if (how == CALL) return PyObject_CallOneArg(operand, parent);
    PyObject *item = NULL;
    if (PyDict_Check(parent)) {
        item = PyDict_GetItemWithError(parent, operand);
    } else if (PyList_Check(parent) || PyTuple_Check(parent)) {
        size_t index = PyLong_AsSize_t(operand);
        if (index < (size_t)PySequence_Fast_GET_SIZE(parent)) item = AT(parent, index);
    }
    return item ? Py_NewRef(item) : PyErr_Occurred() ? NULL : Py_NewRef(absent);
}

static bool holds(PyObject *guard, PyObject *value, PyObject *values) {
    PyObject *expected = FIELD_OF(guard, EXPECTED);
    switch (NUMBER_OF(guard, CHECK)) {
    case ANY: return true;
    case EQUAL: return is_same(value, expected);
    case SAME: return value == PyList_GET_ITEM(values, PyLong_AsSsize_t(expected));
    default: return (PyObject *)Py_TYPE(value) == expected;
    }
}

/* The number of the first OBJECT guard whose value an earlier one has too, 0 if there is none, or -1. */
static Py_ssize_t first_repeat(PyObject *guards, PyObject *values, size_t objects) {
    size_t room = 16;
    while (room < 2 * objects) room *= 2;
    PyObject **seen = PyMem_Calloc(room, sizeof *seen);
    if (!seen) return PyErr_NoMemory(), -1;
    Py_ssize_t found = 0;
    for (Py_ssize_t i = 1; !found && i < PyTuple_GET_SIZE(guards); i++) {
        if (NUMBER_OF(PyTuple_GET_ITEM(guards, i), CHECK) != OBJECT) continue;
        PyObject *value = PyList_GET_ITEM(values, i);
        size_t slot = (size_t)(((uint64_t)(uintptr_t)value * 0x9E3779B97F4A7C15u) >> 32) & (room - 1);
        while (seen[slot] && seen[slot] != value) slot = (slot + 1) & (room - 1);
        if (seen[slot]) found = i;
        seen[slot] = value;
    }
    PyMem_Free(seen);
    return found;
}

FUNCTION(check) {
    if (!TAKES(&PyTuple_Type, ANYTHING)) return NULL;
    PyObject *guards = args[0], *values = PyList_New(Py_MAX(PyTuple_GET_SIZE(guards), 1));
    if (!values) return NULL;
    PyObject_GC_UnTrack(values); /* it has gaps until the end */
    PyList_SET_ITEM(values, 0, Py_NewRef(args[1]));
    Py_ssize_t failed = 0;
    size_t objects = 0;
    for (Py_ssize_t i = 1; !failed && i < PyTuple_GET_SIZE(guards); i++) {
        PyObject *guard = PyTuple_GET_ITEM(guards, i), *parent = PyList_GET_ITEM(values, NUMBER_OF(guard, PARENT));
        PyObject *value = fetch(NUMBER_OF(guard, FETCH), parent, FIELD_OF(guard, OPERAND));
        PyList_SET_ITEM(values, i, value);
        failed = !value ? -1 : holds(guard, value, values) ? 0 : i;
        objects += NUMBER_OF(guard, CHECK) == OBJECT;
    }
    if (!failed) failed = first_repeat(guards, values, objects);
    if (!failed) return PyObject_GC_Track(values), values;
    Py_DECREF(values);
    return failed < 0 ? NULL : PyLong_FromSsize_t(failed);
}

FUNCTION(fetch) {
    return TAKES(&PyLong_Type, ANYTHING, ANYTHING) ? fetch(PyLong_AsSsize_t(args[0]), args[1], args[2]) : NULL;
}

FUNCTION(is_same) { return TAKES(ANYTHING, ANYTHING) ? PyBool_FromLong(is_same(args[0], args[1])) : NULL; }

FUNCTION(attributes_of) { return TAKES(ANYTHING) ? PyObject_GenericGetDict(args[0], NULL) : NULL; }

PyObject *keys_of(PyObject *table) {
    OWNED PyObject *keys = PyDict_Keys(table);
    return keys ? PyList_AsTuple(keys) : NULL;
}

FUNCTION(keys_of) { return TAKES(&PyDict_Type) ? keys_of(args[0]) : NULL; }
