/* Repeats a primitive's lowering with no Python. `_core/primitive.py` says what a recipe is. */
#include "warm.h"

/* The fields of `primitive.Recipe`. */
enum { WINDOWS, NODES, IS_SCALAR };

/* Where `evaluation.origin` finds a value, as (node, offset, strides or None for C order). None if that takes
 * arithmetic on strides. */
static PyObject *origin(PyObject *value) {
    View *view = Py_IS_TYPE(value, &ViewType) ? (View *)value : NULL;
    Node *node = source_of(value);
    Py_ssize_t offset = view ? PyLong_AsSsize_t(view->offset) : 0;
    for (PyObject *from; is_pending(node) && is_copy(node); node = source_of(from)) {
        from = AT(node->args, 0);
        if (PyObject_RichCompareBool(((Operand *)from)->shape, node->shape, Py_EQ) != 1) Py_RETURN_NONE;
        if (!Py_IS_TYPE(from, &ViewType)) continue;
        if (view && !is_contiguous((View *)from)) Py_RETURN_NONE;
        view = view ? view : (View *)from;
        offset += PyLong_AsSsize_t(((View *)from)->offset);
    }
    return Py_BuildValue("OnO", node, offset, view ? view->strides : Py_None);
}

static PyObject *follow(PyObject *recipe, PyObject *sources, PyObject *engine) {
    PyObject *windows = AT(recipe, WINDOWS), *nodes = AT(recipe, NODES), *args = PyList_AsTuple(sources);
    bool is_stored = true;
    for (Py_ssize_t i = 0; args && i < PyList_GET_SIZE(windows); i++) {
        PyObject *source = AT(sources, i), *window = AT(windows, i);
        Node *base = (Node *)AT(source, 0);
        is_stored &= !is_pending(base);
        Py_SETREF(PyTuple_GET_ITEM(args, i), new_view(base, AT(window, 0), AT(window, 1), AT(source, 1)));
        if (!PyTuple_GET_ITEM(args, i) || PyList_SetItem(sources, i, Py_NewRef(base)) < 0) Py_CLEAR(args);
    }
    if (args && !is_stored && status_of(py_evaluate(NULL, &sources, 1)) < 0) Py_CLEAR(args);
    for (Py_ssize_t i = 0, last = PyList_GET_SIZE(nodes) - 1; args; i++) {
        PyObject *op = AT(AT(nodes, i), 0), *dtype = AT(AT(nodes, i), 1), *shape = AT(AT(nodes, i), 2);
        PyObject *node = i < last ? (PyObject *)new_node(engine, op, args, dtype, shape) : new_pending(engine, op, args, dtype, shape);
        Py_DECREF(args);
        if (i == last) return own(node, AT(recipe, IS_SCALAR) == Py_True);
        args = node ? Py_BuildValue("(N)", node) : NULL;
    }
    return NULL;
}

/* Gives the result, or else the key and the operands' sources, or None where no recipe could apply. */
FUNCTION(follow_recipe) {
    if (!TAKES(&PyDict_Type, ANYTHING, &PyTuple_Type, &PyDict_Type)) return NULL;
    PyObject *recipes = args[0], *operands = args[2], *engine = NULL;
    bool locates = args[1] == Py_True;
    if (!PyTuple_GET_SIZE(operands) || (locates && PyDict_GET_SIZE(settings.boundaries))) Py_RETURN_NONE;
    OWNED PyObject *parts = PyDict_Values(args[3]), *sources = parts ? PyList_New(0) : NULL;
    if (!sources) return NULL;
    EACH(i, operands) {
        if (!has_type(AT(operands, i), &HandleType)) return NULL;
        PyObject *value = ((Handle *)AT(operands, i))->value;
        OWNED PyObject *source = locates ? origin(value) : Py_NewRef(value);
        if (source == Py_None) Py_RETURN_NONE;
        if (!source || PyList_Append(sources, source) < 0) return NULL;
        engine = source_of(value)->engine;
        PyObject *described[] = {((Operand *)value)->dtype, ((Operand *)value)->shape, locates ? AT(source, 2) : Py_None};
        for (int k = 0; k < 3; k++) if (PyList_Append(parts, described[k]) < 0) return NULL;
    }
    OWNED PyObject *key = PyList_Append(parts, engine) < 0 ? NULL : PyList_AsTuple(parts);
    OWNED PyObject *recipe = key ? Py_XNewRef(PyDict_GetItemWithError(recipes, key)) : NULL;
    return recipe ? follow(recipe, sources, engine) : PyErr_Occurred() ? NULL : PyTuple_Pack(2, key, sources);
}
