/* A new node that reads members of a batch. `_fusion/members.py` says what they are, and takes the unusual cases. */
#include "warm.h"

static Node *whole_of(const Node *member) { return (Node *)((Handle *)member->whole)->value; }

/* One of the members, if all are of the same batches and none is a table. */
static Node *typical_member(PyObject *args) {
    Node *found = NULL;
    EACH(i, args) {
        if (!is_member(AT(args, i))) continue;
        Node *member = source_of(AT(args, i));
        if (Py_IS_TYPE(AT(args, i), &TableType) || is_empty(whole_of(member)->shape)) return NULL;
        if (found && PyObject_RichCompareBool(found->batches, member->batches, Py_EQ) != 1) return NULL;
        found = member;
    }
    return found;
}

/* The elements of a value in all members, to broadcast against a whole of that rank. */
static PyObject *in_whole(PyObject *value, Py_ssize_t rank) {
    if (!is_member(value)) return Py_NewRef(value);
    Node *member = source_of(value), *whole = whole_of(member);
    if (value == (PyObject *)member && PyTuple_GET_SIZE(whole->shape) == rank) return Py_NewRef(whole);
    OWNED PyObject *part = as_view(value), *all = part ? as_view((PyObject *)whole) : NULL;
    OWNED PyObject *shape = all ? PyTuple_New(rank) : NULL, *strides = shape ? PyTuple_New(rank) : NULL;
    if (!strides) return NULL;
    View *view = (View *)part;
    Py_ssize_t leading = PySet_GET_SIZE(member->batches), first = rank - PyTuple_GET_SIZE(view->shape);
    EACH(axis, shape) {
        View *from = axis < leading ? (View *)all : axis >= first ? view : NULL;
        Py_ssize_t place = axis < leading ? axis : axis - first;
        PyTuple_SET_ITEM(shape, axis, from ? Py_NewRef(AT(from->shape, place)) : PyLong_FromLong(1));
        PyTuple_SET_ITEM(strides, axis, from ? Py_NewRef(AT(from->strides, place)) : PyLong_FromLong(0));
    }
    return new_view(whole, shape, strides, view->offset);
}

static bool can_fault(PyObject *op) {
    if ((PyObject *)Py_TYPE(op) == settings.Cast) return false;
    OWNED PyObject *check = PyObject_GetAttr(op, names.check);
    PyErr_Clear();
    return check && check != Py_None;
}

int make_member(Node *node, PyObject *op, PyObject *args) {
    bool is_usual = is_reduction(op) || ((PyObject *)Py_TYPE(op) != settings.Procedure && !can_fault(op));
    Node *typical = is_usual ? typical_member(args) : NULL;
    if (!typical) return status_of(PyObject_CallFunctionObjArgs(settings.make_member, node, op, args, NULL));

    OWNED PyObject *batches = Py_NewRef(typical->batches);
    Py_ssize_t leading = PySet_GET_SIZE(batches);
    OWNED PyObject *sizes = PyTuple_GetSlice(whole_of(typical)->shape, 0, leading);
    OWNED PyObject *shape = sizes ? PySequence_Concat(sizes, node->shape) : NULL;
    OWNED PyObject *operands = shape ? PyTuple_New(PyTuple_GET_SIZE(args)) : NULL;
    if (!operands) return -1;
    EACH(i, args) {
        PyObject *domain = is_reduction(op) ? ((Operand *)AT(args, i))->shape : node->shape;
        PyTuple_SET_ITEM(operands, i, in_whole(AT(args, i), leading + PyTuple_GET_SIZE(domain)));
        if (!PyTuple_GET_ITEM(operands, i)) return -1;
    }
    OWNED PyObject *moved =
        is_reduction(op) ? PyObject_CallFunction(settings.after_axes, "On", op, leading) : Py_NewRef(op);
    OWNED PyObject *known = moved ? interned(moved) : NULL;
    OWNED PyObject *whole = known ? own(new_pending(node->engine, known, operands, node->dtype, shape), false) : NULL;
    return whole ? become_member(node, batches, whole) : -1;
}
