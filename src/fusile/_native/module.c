/* The one extension, which imports nothing of Fusile's. Each folder adds its own functions and types. */
#include <Python.h>

int add_runtime(PyObject *module), add_graph(PyObject *module), add_jit(PyObject *module);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fusile._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_runtime(module) < 0 || add_graph(module) < 0 || add_jit(module) < 0)) Py_CLEAR(module);
    return module;
}
