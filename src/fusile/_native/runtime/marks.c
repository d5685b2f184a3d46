/* What may have gone wrong in computing some memory. `_runtime/faults.py` says how marks are used. */
#include "core.h"

static PyObject *new_mark(PyTypeObject *type, Py_ssize_t sources) {
    Mark *self = (Mark *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->fault = Py_NewRef(Py_None);
    self->open = sources;
    /* A backlog holds thousands of marks, which would otherwise prompt a full collection. No cycle runs through one. */
    if ((self->dependents = PyList_New(0))) PyObject_GC_UnTrack(self->dependents);
    else Py_CLEAR(self);
    return (PyObject *)self;
}

PyObject *joined_mark(PyObject *const *marks, Py_ssize_t count) {
    Mark *parents[count + 1];
    Py_ssize_t distinct = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!is_live(marks[i])) continue;
        if (((Mark *)marks[i])->fault != Py_None) return Py_NewRef(marks[i]);
        Py_ssize_t place = 0;
        while (place < distinct && (PyObject *)parents[place] != marks[i]) place++;
        if (place == distinct) parents[distinct++] = (Mark *)marks[i];
    }
    if (distinct < 2) return Py_NewRef(distinct ? (PyObject *)parents[0] : Py_None);

    int collecting = PyGC_Disable(); /* a finalizer could settle a parent before it knows of its dependent */
    PyObject *joined = new_mark(&MarkType, distinct);
    if (collecting) PyGC_Enable();
    for (Py_ssize_t i = 0; joined && i < distinct; i++) {
        if (PyList_Append(parents[i]->dependents, joined) < 0) Py_CLEAR(joined);
    }
    return joined;
}

FUNCTION(joined_mark) {
    if (!TAKES(&PyList_Type)) return NULL;
    EACH(i, args[0]) if (AT(args[0], i) != Py_None && !has_type(AT(args[0], i), &MarkType)) return NULL;
    return joined_mark(PySequence_Fast_ITEMS(args[0]), PyList_GET_SIZE(args[0]));
}

static bool hear(Mark *mark, PyObject *fault) {
    if (mark->fault == Py_None) Py_SETREF(mark->fault, Py_NewRef(fault));
    return --mark->open == 0;
}

static PyObject *mark_settle(Mark *self, PyObject *fault) {
    OWNED PyObject *settled = PyList_New(0);
    if (!settled || (hear(self, fault) && PyList_Append(settled, (PyObject *)self) < 0)) return NULL;
    EACH(i, settled) { /* it grows meanwhile */
        Mark *mark = (Mark *)AT(settled, i);
        EACH(k, mark->dependents) {
            PyObject *dependent = AT(mark->dependents, k);
            if (hear((Mark *)dependent, mark->fault) && PyList_Append(settled, dependent) < 0) return NULL;
        }
    }
    EACH(i, settled) PyList_SetSlice(((Mark *)AT(settled, i))->dependents, 0, PY_SSIZE_T_MAX, NULL);
    Py_RETURN_NONE;
}

static PyObject *mark_new(PyTypeObject *type, PyObject *args, PyObject *keywords) { return new_mark(type, 1); }

static void mark_dealloc(Mark *self) {
    Py_XDECREF(self->fault);
    Py_XDECREF(self->dependents);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject MarkType = {
    TYPE_HEAD(Mark),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = mark_new,
    .tp_dealloc = (destructor)mark_dealloc,
    .tp_members = (PyMemberDef[]){
        READABLE(Mark, fault), {"open", T_PYSSIZET, offsetof(Mark, open), READONLY, NULL}, {0},
    },
    .tp_methods = (PyMethodDef[]){{"settle", (PyCFunction)mark_settle, METH_O, NULL}, {0}},
};
