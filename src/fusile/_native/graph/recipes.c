/* Repeats a primitive's lowering with no Python. `_core/primitive.py` says what a recipe is. */
#include "warm.h"

/* The fields of `recipes.Recipe`. */
enum { WINDOWS, NODES, IS_SCALAR };

static bool is_contiguous(View *view) {
    Py_ssize_t step = 1;
    for (Py_ssize_t axis = PyTuple_GET_SIZE(view->shape); axis--; step *= INDEX_AT(view->shape, axis)) {
        if (INDEX_AT(view->shape, axis) != 1 && INDEX_AT(view->strides, axis) != step) return false;
    }
    return true;
}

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
    if (args && !is_stored && status_of(warm_evaluate(NULL, &sources, 1)) < 0) Py_CLEAR(args);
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
    if (!has_arity("follow_recipe", count, 4, 4) || !has_type(args[0], &PyDict_Type) ||
        !has_type(args[2], &PyTuple_Type) || !has_type(args[3], &PyDict_Type))
        return NULL;
    PyObject *recipes = args[0], *operands = args[2], *engine = NULL, *result = NULL;
    bool locates = args[1] == Py_True, applies = !(locates && PyDict_GET_SIZE(settings.boundaries));
    PyObject *parts = PyDict_Values(args[3]), *sources = parts ? PyList_New(0) : NULL;
    int status = sources ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && applies && i < PyTuple_GET_SIZE(operands); i++) {
        if (!has_type(AT(operands, i), &HandleType)) goto done;
        PyObject *value = ((Handle *)AT(operands, i))->value, *source = locates ? origin(value) : Py_NewRef(value);
        engine = source_of(value)->engine;
        status = source ? PyList_Append(sources, source) : -1;
        if (status == 0 && (applies = source != Py_None)) {
            PyObject *described[] = {((Operand *)value)->dtype, ((Operand *)value)->shape, locates ? AT(source, 2) : Py_None};
            for (int k = 0; status == 0 && k < 3; k++) status = PyList_Append(parts, described[k]);
        }
        Py_XDECREF(source);
    }
    if (status == 0 && !(applies && engine)) result = Py_NewRef(Py_None);
    else if (status == 0 && PyList_Append(parts, engine) == 0) {
        PyObject *key = PyList_AsTuple(parts), *recipe = key ? Py_XNewRef(PyDict_GetItemWithError(recipes, key)) : NULL;
        result = recipe ? follow(recipe, sources, engine) : PyErr_Occurred() ? NULL : PyTuple_Pack(2, key, sources);
        Py_XDECREF(recipe);
        Py_XDECREF(key);
    }
done:
    Py_XDECREF(parts);
    Py_XDECREF(sources);
    return result;
}
