/* The warm copies of one small array to a GPU and back, through pinned memory that is at hand.
 *
 * Each gives None where `_runtime/transfers.py` has something to decide. */
#include "warm.h"

static bool may_copy_on(PyObject *engine) {
    Core *core = (Core *)engine;
    return !diversions && !core->diverted && core->lane_count && !core->lanes[0]->queue->has_run_all;
}

/* A loan, or None. */
static PyObject *spare_loan(PyObject *engine, Py_ssize_t nbytes) {
    if (nbytes < 1 || nbytes > INLINE_BYTES) Py_RETURN_NONE;
    Py_ssize_t size = SMALLEST_STAGED;
    while (size < nbytes) size *= 2;
    OWNED PyObject *staging = PyObject_GetAttr(engine, names.staging), *key = staging ? PyLong_FromSsize_t(size) : NULL;
    OWNED PyObject *by_size = key ? PyObject_GetAttr(staging, names.spares_by_size) : NULL;
    OWNED PyObject *spares = by_size ? PyObject_GetItem(by_size, key) : NULL;
    return spares ? take_loan(spares, nbytes) : NULL;
}

/* A loan that holds the array's bytes, or None. */
static PyObject *snapshot_of(PyObject *host, PyObject *engine) {
    Py_buffer bytes;
    if (PyObject_GetBuffer(host, &bytes, PyBUF_STRIDES) < 0) return PyErr_Clear(), Py_NewRef(Py_None);
    bool is_plain = bytes.ndim && PyBuffer_IsContiguous(&bytes, 'C');
    PyObject *loan = is_plain ? spare_loan(engine, bytes.len) : Py_NewRef(Py_None);
    if (loan && loan != Py_None) memcpy(((PinnedLoan *)loan)->piece.buf, bytes.buf, (size_t)bytes.len);
    PyBuffer_Release(&bytes);
    return loan;
}

FUNCTION(upload_at_hand) {
    if (!TAKES(ANYTHING, &CoreType)) return NULL;
    PyObject *host = args[0], *engine = args[1];
    if ((PyObject *)Py_TYPE(host) != settings.ndarray || !may_copy_on(engine)) Py_RETURN_NONE;
    OWNED PyObject *given = PyObject_GetAttr(host, names.dtype);
    OWNED PyObject *shape = given ? PyObject_GetAttr(host, names.shape) : NULL;
    if (!shape) return NULL;
    PyObject *dtype = PyDict_GetItem(settings.dtypes, given);
    if (!dtype) Py_RETURN_NONE;

    OWNED PyObject *loan = check_dtype(engine, dtype) < 0 ? NULL : snapshot_of(host, engine);
    if (!loan || loan == Py_None) return Py_XNewRef(loan);
    Lane *lane = current_lane((Core *)engine);
    OWNED PyObject *memory = lane ? allocate_on(lane, (size_t)((PinnedLoan *)loan)->nbytes, NULL) : NULL;
    OWNED PyObject *fence = memory ? copy_warm(lane, memory, NULL, loan) : NULL;
    if (!fence || fence == Py_None) return Py_XNewRef(fence);

    OWNED PyObject *nothing = PyTuple_New(0);
    OWNED PyObject *node = (PyObject *)new_node(engine, settings.STORED, nothing, dtype, shape);
    return node && settle((Node *)node, memory) == 0 ? own(Py_NewRef(node), false) : NULL;
}

/* With the graph's lock held, since a pending copy is read from its source. */
static PyObject *start_download(void *context) {
    PyObject *value = context;
    OWNED PyObject *source = origin(value);
    OWNED PyObject *size = source ? PyObject_GetAttr(((Operand *)value)->dtype, names.itemsize) : NULL;
    if (!size) return NULL;
    bool is_view = Py_IS_TYPE(source, &ViewType);
    Node *node = source_of(source);
    if (is_view && !is_contiguous((View *)source)) Py_RETURN_NONE;
    if (is_pending(node) && node != source_of(value)) Py_RETURN_NONE; /* a copy may need only part of it */

    PyObject *shape = ((Operand *)value)->shape;
    OWNED PyObject *loan = spare_loan(node->engine, element_count(shape) * index_of(size));
    if (!loan || loan == Py_None) return Py_XNewRef(loan);
    int is_sound = evaluate_one(node) < 0 ? -1 : has_nothing_to_raise((Core *)node->engine);
    if (is_sound <= 0) return is_sound ? NULL : Py_NewRef(Py_None);

    Lane *lane = current_lane((Core *)node->engine);
    OWNED PyObject *offset = PyLong_FromSsize_t(is_view ? index_of(((View *)source)->offset) * index_of(size) : 0);
    OWNED PyObject *fence = lane && offset ? copy_warm(lane, node->memory, offset, loan) : NULL;
    if (!fence || fence == Py_None) return Py_XNewRef(fence);
    PyObject *form[] = {shape, ((Operand *)value)->dtype, loan};
    OWNED PyObject *landing = PyObject_Vectorcall(settings.ndarray, form, 3, NULL);
    return landing ? PyTuple_Pack(2, fence, landing) : NULL;
}

FUNCTION(download_at_hand) {
    if (!TAKES(ARRAY_TYPE)) return NULL;
    Handle *x = (Handle *)args[0];
    if (!may_copy_on(engine_of(x)) || is_member(x->value) || is_recording()) Py_RETURN_NONE;
    OWNED PyObject *is_in_jit = PyObject_GetAttr(settings.jit_state, names.runs_plain);
    if (is_in_jit != Py_False) return is_in_jit ? Py_NewRef(Py_None) : NULL;
    OWNED PyObject *value = Py_NewRef(x->value);
    return call_restartably((Lock *)settings.lock, start_download, value);
}
