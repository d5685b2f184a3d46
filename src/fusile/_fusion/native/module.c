/* The module, and the checks that keep a wrong call from Python from being a crash. */
#include "warm.h"

struct Settings settings;
struct Names names;

bool has_arity(const char *function, Py_ssize_t given, Py_ssize_t least, Py_ssize_t most) {
    if (least <= given && given <= most) return true;
    PyErr_Format(PyExc_TypeError, "%s takes %zd to %zd positional arguments, not %zd", function, least, most, given);
    return false;
}

bool has_type(PyObject *object, PyTypeObject *type) {
    if (PyObject_TypeCheck(object, type)) return true;
    PyErr_Format(PyExc_TypeError, "expected %s, got %s", type->tp_name, Py_TYPE(object)->tp_name);
    return false;
}

static PyObject *configure(PyObject *module, PyObject *args, PyObject *keywords) {
    PyObject *value;
#define SET(name) \
    if (keywords && (value = PyDict_GetItemString(keywords, #name))) Py_XSETREF(settings.name, Py_NewRef(value));
    SETTINGS(SET)
    Py_RETURN_NONE;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))warm_##name, METH_FASTCALL}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fusile._fusion._warm",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"configure", (PyCFunction)(void (*)(void))configure, METH_VARARGS | METH_KEYWORDS},
        FAST(pending), FAST(is_copy), FAST(flatten), FAST(evaluate), FAST(nodes_of), FAST(own),
        FAST(detached), FAST(window), FAST(edge_to), FAST(record), FAST(record_slopes),
        FAST(save), FAST(pull_back), FAST(indexed), FAST(written_nodes), {0},
    },
};

PyMODINIT_FUNC PyInit__warm(void) {
#define INTERN(name) \
    if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    PyTypeObject *types[] = {&NodeType, &ViewType, &TableType, &ConstantType, &FlatType,
                             &HandleType, &ApplyType, &VariableType, &SlopesType};
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    int status = PyModule_AddIntMacro(module, ALIGNMENT_BITS);
    for (size_t i = 0; status == 0 && i < Py_ARRAY_LENGTH(types); i++) status = PyModule_AddType(module, types[i]);
    if (status < 0) Py_CLEAR(module);
    return module;
}
