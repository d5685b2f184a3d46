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

PyObject *connect_streams(PyObject *state); /* in runtime/streams.c */

static PyObject *connect_state(PyObject *module, PyObject *state) {
#define SET(name) \
    if (!(settings.name = PyObject_GetAttrString(state, #name))) return NULL;
    SETTINGS(SET)
    return connect_streams(state);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))warm_##name, METH_FASTCALL}

static PyMethodDef functions[] = {
    {"connect", connect_state, METH_O},
    FAST(pending), FAST(is_copy), FAST(flatten), FAST(evaluate), FAST(nodes_of), FAST(own),
    FAST(detached), FAST(window), FAST(edge_to), FAST(record), FAST(record_slopes),
    FAST(save), FAST(pull_back), FAST(indexed), FAST(written_nodes), FAST(follow_recipe), {0},
};

int add_graph(PyObject *module) {
#define INTERN(name) \
    if (!(names.name = PyUnicode_InternFromString(#name))) return -1;
    NAMES(INTERN)
    PyTypeObject *types[] = {&NodeType, &ViewType, &TableType, &ConstantType, &FlatType,
                             &HandleType, &ApplyType, &VariableType, &SlopesType};
    int status = PyModule_AddIntMacro(module, ALIGNMENT_BITS);
    for (size_t i = 0; status == 0 && i < Py_ARRAY_LENGTH(types); i++) status = PyModule_AddType(module, types[i]);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
