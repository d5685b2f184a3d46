/* Binds `Array`'s commonest operators to their methods, which Python would look up by name at every use.
 * Assigning to one of those methods puts Python's own slot back. */
#include "warm.h"

#define OPERATORS(X)                                                                                   \
    X(add, add) X(subtract, sub) X(multiply, mul) X(true_divide, truediv) X(floor_divide, floordiv)    \
    X(remainder, mod) X(and, and) X(or, or) X(xor, xor) X(lshift, lshift) X(rshift, rshift)

static PyObject *called(PyObject *method, PyObject *a, PyObject *b) {
    return call_shortcut(method, (PyObject *[]){a, b}, 2, NULL);
}

#define DEFINE(slot, name)                                                                                 \
    static PyObject *forward_##name, *reflected_##name;                                                    \
    static PyObject *binary_##name(PyObject *a, PyObject *b) {                                             \
        return is_array(a) ? called(forward_##name, a, b) : called(reflected_##name, b, a);                \
    }
OPERATORS(DEFINE)

static PyObject *get_method, *set_method;
static objobjargproc set_or_delete;

static PyObject *get_item(PyObject *x, PyObject *index) { return called(get_method, x, index); }

static int set_item(PyObject *x, PyObject *index, PyObject *value) {
    return value ? status_of(call_shortcut(set_method, (PyObject *[]){x, index, value}, 3, NULL))
                 : set_or_delete(x, index, NULL);
}

static bool find(PyObject **method, const char *name) {
    return (*method = PyObject_GetAttrString(settings.Array, name)) && has_type(*method, &ShortcutType);
}

FUNCTION(bind_operators) {
#define BIND(slot, name)                                                                                   \
    if (!find(&forward_##name, "__" #name "__") || !find(&reflected_##name, "__r" #name "__")) return NULL; \
    ARRAY_TYPE->tp_as_number->nb_##slot = binary_##name;
    OPERATORS(BIND)
    if (!find(&get_method, "__getitem__") || !find(&set_method, "__setitem__")) return NULL;
    PyMappingMethods *mapping = ARRAY_TYPE->tp_as_mapping;
    if (!set_or_delete) set_or_delete = mapping->mp_ass_subscript;
    mapping->mp_subscript = get_item;
    mapping->mp_ass_subscript = set_item;
    Py_RETURN_NONE;
}
