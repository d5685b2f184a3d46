/* The module, and the check that keeps a wrong call from Python from being a crash. */
#include "guarding.h"

PyObject *absent;

bool takes(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, PyTypeObject *const *types) {
    if (count != wanted) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, count), false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyObject_TypeCheck(args[i], types[i])) continue;
        return PyErr_Format(PyExc_TypeError, "expected %s, got %s", types[i]->tp_name, Py_TYPE(args[i])->tp_name), false;
    }
    return true;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))guarding_##name, METH_FASTCALL}

static PyMethodDef functions[] = {
    FAST(check), FAST(fetch), FAST(is_same), FAST(attributes_of), FAST(keys_of), FAST(signature_of),
    FAST(locate), FAST(watch), {0},
};

int add_jit(PyObject *module) {
    absent = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    return PyModule_AddObjectRef(module, "ABSENT", absent) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
