/* Checks a list of guards. `guards.py` has the format. None of the user's code runs here. */
#include "../graph/warm.h"

enum { FETCH, PARENT, OPERAND, CHECK, EXPECTED }; /* the fields of a guard */
enum { CONSTANT, ITEM, CALL, SLOT };
enum { ANY, EQUAL, TYPE, OBJECT, SAME };

#define FIELD_OF(guard, field) PyTuple_GET_ITEM(guard, field)
#define NUMBER_OF(guard, field) PyLong_AsSsize_t(PyTuple_GET_ITEM(guard, field))

FUNCTION(attributes_of);
FUNCTION(keys_of);
FUNCTION(signature_of);
bool has_signature(Handle *x, PyObject *signature);

static bool is_function(PyObject *object, void *code) {
    return PyCFunction_CheckExact(object) && PyCFunction_GET_FUNCTION(object) == code;
}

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
    if (type == &PyFloat_Type)
        return !memcmp(&((PyFloatObject *)a)->ob_fval, &((PyFloatObject *)b)->ob_fval, sizeof(double));
    if (type == &PyComplex_Type)
        return !memcmp(&((PyComplexObject *)a)->cval, &((PyComplexObject *)b)->cval, sizeof(Py_complex));
    bool is_value = type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type || type == &PyRange_Type;
    return is_value && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

static PyObject *fetch(Py_ssize_t how, PyObject *parent, PyObject *operand) {
    if (how == CONSTANT) return Py_NewRef(operand);
    if (how == CALL)
        return is_function(operand, py_attributes_of) ? PyObject_GenericGetDict(parent, NULL)
                                                      : PyObject_CallOneArg(operand, parent);
    PyObject *item = NULL;
    if (how == SLOT) {
        if ((item = Py_TYPE(operand)->tp_descr_get(operand, parent, NULL))) return item;
        PyErr_Clear(); /* it is empty */
    } else if (PyDict_Check(parent)) {
        item = PyDict_GetItemWithError(parent, operand);
    } else if (PyList_Check(parent) || PyTuple_Check(parent)) {
        size_t index = PyLong_AsSize_t(operand);
        if (index < (size_t)PySequence_Fast_GET_SIZE(parent)) item = AT(parent, index);
    }
    return item ? Py_NewRef(item) : PyErr_Occurred() ? NULL : Py_NewRef(absent);
}

static bool has_keys(PyObject *table, PyObject *keys) {
    PyObject *key;
    if (PyDict_GET_SIZE(table) != PyTuple_GET_SIZE(keys)) return false;
    for (Py_ssize_t at = 0, i = 0; i < PyTuple_GET_SIZE(keys); i++) {
        if (!PyDict_Next(table, &at, &key, NULL) || key != PyTuple_GET_ITEM(keys, i)) return false;
    }
    return true;
}

/* Whether a call would give what is expected. A model's guards are mostly these two, which so make no tuples. */
static bool would_give(PyObject *function, PyObject *parent, PyObject *expected) {
    if (is_function(function, py_signature_of)) return is_array(parent) && has_signature((Handle *)parent, expected);
    return is_function(function, py_keys_of) && PyDict_Check(parent) && has_keys(parent, expected);
}

/* Adds an object to a hash set that has room. Gives false if it was there. */
static bool is_new(PyObject *value, PyObject **seen, size_t room) {
    size_t slot = (size_t)(((uint64_t)(uintptr_t)value * 0x9E3779B97F4A7C15u) >> 32) & (room - 1);
    while (seen[slot] && seen[slot] != value) slot = (slot + 1) & (room - 1);
    return !seen[slot] && (seen[slot] = value);
}

FUNCTION(check) {
    if (!TAKES(&PyTuple_Type, ANYTHING)) return NULL;
    Py_ssize_t size = PyTuple_GET_SIZE(args[0]), failed = 0, room = 16;
    while (room <= size) room *= 2;
    PyObject *values = PyList_New(Py_MAX(size, 1)), **seen = values ? PyMem_Calloc(room, sizeof *seen) : NULL;
    if (!seen) return Py_XDECREF(values), PyErr_NoMemory();
    PyObject_GC_UnTrack(values); /* it has gaps until the end */
    PyList_SET_ITEM(values, 0, Py_NewRef(args[1]));
    for (Py_ssize_t i = 1; !failed && i < size; i++) {
        PyObject *guard = PyTuple_GET_ITEM(args[0], i), *parent = PyList_GET_ITEM(values, NUMBER_OF(guard, PARENT));
        PyObject *operand = FIELD_OF(guard, OPERAND), *expected = FIELD_OF(guard, EXPECTED);
        Py_ssize_t how = NUMBER_OF(guard, FETCH), check = NUMBER_OF(guard, CHECK);
        bool is_known = how == CALL && check == EQUAL && would_give(operand, parent, expected);
        PyObject *value = is_known ? Py_NewRef(expected) : fetch(how, parent, operand);
        PyList_SET_ITEM(values, i, value);
        if (!value) failed = -1;
        else if (check == EQUAL) failed = value == expected || is_same(value, expected) ? 0 : i;
        else if (check == SAME) failed = value == PyList_GET_ITEM(values, PyLong_AsSsize_t(expected)) ? 0 : i;
        else if (check != ANY)
            failed = (PyObject *)Py_TYPE(value) == expected && (check == TYPE || is_new(value, seen, room)) ? 0 : i;
    }
    PyMem_Free(seen);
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
