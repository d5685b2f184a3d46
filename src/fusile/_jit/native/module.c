/* The module, and the check that keeps a wrong call from Python from being a crash. */
#include "guarding.h"

PyObject *absent;
PyTypeObject *array_type;

bool takes(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, PyTypeObject *const *types) {
    if (count != wanted) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, count), false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyObject_TypeCheck(args[i], types[i])) continue;
        return PyErr_Format(PyExc_TypeError, "expected %s, got %s", types[i]->tp_name, Py_TYPE(args[i])->tp_name), false;
    }
    return true;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))guarding_##name, METH_FASTCALL}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fusile._jit._guarding",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        FAST(check), FAST(fetch), FAST(is_same), FAST(attributes_of), FAST(keys_of), FAST(signature_of),
        FAST(locate), FAST(watch), {0},
    },
};

PyMODINIT_FUNC PyInit__guarding(void) {
    PyObject *warm = PyImport_ImportModule("fusile._fusion._warm");
    array_type = warm ? (PyTypeObject *)PyObject_GetAttrString(warm, "Handle") : NULL;
    Py_XDECREF(warm);
    absent = array_type ? PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type) : NULL;
    PyObject *module = absent ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "ABSENT", absent) < 0) Py_CLEAR(module);
    return module;
}
