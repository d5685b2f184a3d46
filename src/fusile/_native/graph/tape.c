/* Appending to autodiff's tapes. `_core/taping.py` says what variables, edges and records are. */
#include "warm.h"

static PyObject *new_variable(Handle *array, PyObject *tapes) {
    Variable *self = PyObject_New(Variable, &VariableType);
    if (!self) return NULL;
    self->dtype = Py_NewRef(dtype_of(array));
    self->shape = Py_NewRef(shape_of(array));
    self->tapes = Py_NewRef(tapes);
    self->batches = Py_XNewRef(source_of(array->value)->batches);
    return (PyObject *)self;
}

static PyObject *variable_call(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    return TAKES(&HandleType, &PyTuple_Type) ? new_variable((Handle *)args[0], args[1]) : NULL;
}

static void variable_dealloc(Variable *self) {
    Py_DECREF(self->dtype);
    Py_DECREF(self->shape);
    Py_DECREF(self->tapes);
    Py_XDECREF(self->batches);
    PyObject_Free(self);
}

static PyObject *variable_tapes(Variable *self, void *unused) { return Py_NewRef(self->tapes); }

static int variable_set_tapes(Variable *self, PyObject *tapes, void *unused) {
    if (!has_type(tapes ? tapes : Py_None, &PyTuple_Type)) return -1;
    Py_SETREF(self->tapes, Py_NewRef(tapes));
    return 0;
}

PyTypeObject VariableType = {
    TYPE_HEAD(Variable),
    .tp_dealloc = (destructor)variable_dealloc,
    .tp_vectorcall = variable_call,
    .tp_members = (PyMemberDef[]){
        READABLE(Variable, dtype), READABLE(Variable, shape), READABLE(Variable, batches), {0},
    },
    .tp_getset = (PyGetSetDef[]){{"tapes", (getter)variable_tapes, (setter)variable_set_tapes}, {0}},
};

static bool holds(PyObject *list, PyObject *item) {
    EACH(i, list) if (AT(list, i) == item) return true;
    return false;
}

/* The edge from `x`, or None if no open tape tracks it. Those that do are added to `found`, if it is given. */
static PyObject *edge_to(PyObject *x, PyObject *found) {
    if (!is_array(x)) Py_RETURN_NONE;
    Handle *array = (Handle *)x;
    Variable *variable = (Variable *)(array->base ? array->base : array)->variable;
    if (!variable || !Py_IS_TYPE(variable, &VariableType)) Py_RETURN_NONE;
    bool tracked = false;
    EACH(i, variable->tapes) {
        PyObject *tape = AT(variable->tapes, i);
        if (!holds(settings.tapes, tape)) continue;
        tracked = true;
        if (found && !holds(found, tape) && PyList_Append(found, tape) < 0) return NULL;
    }
    if (!tracked) Py_RETURN_NONE;
    if (!array->base) return PyTuple_Pack(2, variable, Py_None);
    View *view = (View *)array->value;
    return Py_BuildValue("O(OOO)", variable, view->shape, view->strides, view->offset);
}

PyObject *only_tape(Handle *x) {
    if (!may_be_tracked(x)) return Py_None;
    PyObject *tapes = ((Variable *)owner_of(x)->variable)->tapes, *found = Py_None;
    EACH(i, tapes) {
        if (!holds(settings.tapes, AT(tapes, i))) continue;
        if (found != Py_None) return NULL;
        found = AT(tapes, i);
    }
    OWNED PyObject *derive = found == Py_None ? NULL : PyObject_GetAttr(found, names.derive);
    return found == Py_None || (derive && derive != Py_None) ? found : NULL;
}

bool is_tracked(PyObject *x) { return is_array(x) && only_tape((Handle *)x) != Py_None; }

FUNCTION(edge_to) { return TAKES(ANYTHING) ? edge_to(args[0], NULL) : NULL; }

/* Gives an output its variable, which is None unless it is floating. */
static PyObject *track(PyObject *output, PyObject *tapes) {
    if (!has_type(output, &HandleType)) return NULL;
    Handle *array = (Handle *)output;
    if (array->base) return PyErr_Format(PyExc_ValueError, "a view cannot be recorded as an output");
    int floating = PySet_Contains(settings.differentiable, dtype_of(array));
    PyObject *variable = floating < 0 ? NULL : floating ? new_variable(array, tapes) : Py_NewRef(Py_None);
    if (variable) Py_XSETREF(array->variable, Py_NewRef(variable));
    return variable;
}

static PyObject *track_all(PyObject *outputs, PyObject *tapes) {
    if (is_array(outputs)) return track(outputs, tapes);
    PyObject *variables = PySequence_List(outputs);
    for (Py_ssize_t i = 0; variables && i < PyList_GET_SIZE(variables); i++) {
        PyObject *variable = track(AT(variables, i), tapes);
        if (!variable || PyList_SetItem(variables, i, variable) < 0) Py_CLEAR(variables);
    }
    return variables;
}

int append_record(PyObject *found, PyObject *outputs, PyObject *edges, PyObject *pullback, PyObject *need) {
    OWNED PyObject *tapes = PyList_AsTuple(found), *variables = tapes ? track_all(outputs, tapes) : NULL;
    OWNED PyObject *entry = variables ? PyTuple_Pack(4, variables, edges, pullback, need) : NULL;
    int status = entry ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && variables != Py_None && i < PyList_GET_SIZE(found); i++) {
        OWNED PyObject *records = PyObject_GetAttr(AT(found, i), names.records);
        status = records ? PyList_Append(records, entry) : -1;
    }
    return status;
}

PyObject *record(PyObject *outputs, PyObject *inputs, PyObject *pullback, PyObject *need) {
    OWNED PyObject *found = PyList_New(0);
    PyObject *edges = found ? PySequence_List(inputs) : NULL;
    for (Py_ssize_t i = 0; edges && i < PyList_GET_SIZE(edges); i++) {
        PyObject *edge = edge_to(AT(edges, i), found);
        if (!edge || PyList_SetItem(edges, i, edge) < 0) Py_CLEAR(edges);
    }
    if (edges && PyList_GET_SIZE(found) && append_record(found, outputs, edges, pullback, need) < 0) Py_CLEAR(edges);
    return edges;
}

FUNCTION(record) {
    if (!TAKES_OPTIONAL(1, ANYTHING, ANYTHING, ANYTHING, ANYTHING)) return NULL;
    return record(args[0], args[1], args[2], count == 4 ? args[3] : Py_None);
}

PyObject *save(PyObject *x) {
    if (!is_array(x)) return Py_NewRef(x);
    PyObject *saved = detached((Handle *)x);
    if (!saved || PyList_GET_SIZE(settings.tapes) < 2) return saved;

    /* An outer gradient may be taken of the pullback. */
    OWNED PyObject *inputs = PyTuple_Pack(1, x);
    if (!inputs || status_of(record(saved, inputs, settings.pass_through, Py_None)) < 0) Py_CLEAR(saved);
    return saved;
}

FUNCTION(save) { return TAKES(ANYTHING) ? save(args[0]) : NULL; }

/* For each of the edges that `record` gave, whether this tape tracks it. */
PyObject *wanted_by(PyObject *tape, PyObject *edges) {
    PyObject *wanted = PyList_New(PyList_GET_SIZE(edges));
    for (Py_ssize_t i = 0; wanted && i < PyList_GET_SIZE(wanted); i++) {
        PyObject *edge = AT(edges, i);
        PyList_SET_ITEM(wanted, i, PyBool_FromLong(edge != Py_None && holds(((Variable *)AT(edge, 0))->tapes, tape)));
    }
    return wanted;
}
