/* A loan of pinned memory, which goes back among its spares with the last reference. */
#include "core.h"

PyObject *take_loan(PyObject *spares, Py_ssize_t nbytes) {
    if (!has_type(spares, &PyList_Type)) return NULL;
    Py_ssize_t last = PyList_GET_SIZE(spares) - 1;
    if (last < 0) Py_RETURN_NONE;
    OWNED PyObject *piece = Py_NewRef(AT(spares, last));
    if (PyList_SetSlice(spares, last, last + 1, NULL) < 0) return NULL;
    OWNED PyObject *made = PyType_GenericAlloc(&PinnedLoanType, 0);
    PinnedLoan *loan = (PinnedLoan *)made;
    if (!made || PyObject_GetBuffer(piece, &loan->piece, PyBUF_WRITABLE) < 0) return NULL;
    loan->spares = Py_NewRef(spares);
    loan->nbytes = Py_MIN(nbytes, loan->piece.len);
    return Py_NewRef(made);
}

FUNCTION(take_loan) { return TAKES(&PyList_Type, &PyLong_Type) ? take_loan(args[0], index_of(args[1])) : NULL; }

static void loan_dealloc(PinnedLoan *self) {
    if (self->spares && PyList_Append(self->spares, self->piece.obj) < 0) PyErr_WriteUnraisable(NULL);
    PyBuffer_Release(&self->piece);
    Py_XDECREF(self->spares);
    PyObject_Free(self);
}

static int loan_bytes(PinnedLoan *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->piece.buf, self->nbytes, false, flags);
}

static PyObject *loan_array(PinnedLoan *self, void *Py_UNUSED(closure)) {
    return PySequence_GetSlice(self->piece.obj, 0, self->nbytes);
}

PyTypeObject PinnedLoanType = {
    TYPE_HEAD(PinnedLoan),
    .tp_dealloc = (destructor)loan_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)loan_bytes},
    .tp_getset = (PyGetSetDef[]){{"array", (getter)loan_array}, {0}},
};
