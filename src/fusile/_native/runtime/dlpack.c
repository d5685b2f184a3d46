/* DLPack's capsules. A consumer may call a deleter on any thread, even while the interpreter exits. */
#include "core.h"

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct Legacy {
    Tensor tensor;
    void *context;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    Tensor tensor;
} Versioned;

#define LEGACY "dltensor"
#define VERSIONED "dltensor_versioned"

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

/* ---- Exporting ---- */

typedef struct Export {
    union {
        Legacy legacy;
        Versioned versioned;
    };
    PyObject *owner;
    struct Export *next;
    int64_t extents[]; /* the shape, then the strides */
} Export;

static _Atomic(Export *) returned; /* by threads that must not run Python */

static int release_returned(void *Py_UNUSED(unused)) {
    for (Export *export = atomic_exchange(&returned, NULL), *next; export; export = next) {
        next = export->next;
        Py_DECREF(export->owner);
        free(export);
    }
    return 0;
}

static void give_back(Export *export) {
    if (!Py_IsInitialized() || Py_IsFinalizing()) return;
    export->next = atomic_load(&returned);
    while (!atomic_compare_exchange_weak(&returned, &export->next, export)) continue;

    /* A driver's thread that waited for the GIL could deadlock with one that waits for the driver.
     * Should the queue of pending calls be full, the next release takes this one along. */
    if (!PyGILState_GetThisThreadState()) {
        Py_AddPendingCall(release_returned, NULL);
        return;
    }
    PyGILState_STATE state = PyGILState_Ensure();
    release_returned(NULL);
    PyGILState_Release(state);
}

static void delete_legacy(Legacy *managed) { give_back(managed->context); }
static void delete_versioned(Versioned *managed) { give_back(managed->context); }

/* Calls the deleter of a capsule that still has its first name, so that no consumer has taken it on. */
static void destroy_capsule(PyObject *capsule) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyCapsule_IsValid(capsule, LEGACY)) {
        Legacy *managed = PyCapsule_GetPointer(capsule, LEGACY);
        if (managed->deleter) managed->deleter(managed);
    } else if (PyCapsule_IsValid(capsule, VERSIONED)) {
        Versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
        if (managed->deleter) managed->deleter(managed);
    }
    PyErr_Restore(type, value, traceback);
}

PyObject *export_tensor(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor tensor = {0};
    PyObject *owner, *shape, *strides;
    unsigned long long address, flags;
    int versioned;
    if (!PyArg_ParseTuple(args, "O(K(ii)(bbH)O!O!K)p", &owner, &address, &tensor.device_type, &tensor.device_id,
                          &tensor.code, &tensor.bits, &tensor.lanes, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides, &flags, &versioned))
        return NULL;
    Py_ssize_t ndim = PyTuple_GET_SIZE(shape);
    if (PyTuple_GET_SIZE(strides) != ndim) return PyErr_Format(PyExc_ValueError, "strides %R", strides);
    Export *export = calloc(1, sizeof(Export) + 2 * (size_t)ndim * sizeof(int64_t));
    if (!export) return PyErr_NoMemory();

    tensor.data = (void *)(uintptr_t)address;
    tensor.ndim = (int32_t)ndim;
    tensor.shape = export->extents;
    tensor.strides = export->extents + ndim;
    for (Py_ssize_t axis = 0; axis < ndim; axis++) {
        tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
        tensor.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides, axis));
    }
    if (versioned) {
        export->versioned = (Versioned){1, 0, export, delete_versioned, flags, tensor};
    } else {
        export->legacy = (Legacy){tensor, export, delete_legacy};
    }

    PyObject *capsule =
        PyErr_Occurred() ? NULL : PyCapsule_New(export, versioned ? VERSIONED : LEGACY, destroy_capsule);
    if (capsule) {
        export->owner = Py_NewRef(owner);
    } else {
        free(export);
    }
    return capsule;
}

/* ---- Importing ---- */

static PyObject *as_tuple(const int64_t *values, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

FUNCTION(import_tensor) {
    if (!TAKES(ANYTHING)) return NULL;
    PyObject *capsule = args[0];
    bool versioned = PyCapsule_IsValid(capsule, VERSIONED);
    if (!versioned && !PyCapsule_IsValid(capsule, LEGACY))
        return PyErr_Format(PyExc_BufferError, "from_dlpack: %R is not an unused DLPack capsule", capsule);
    const char *name = versioned ? VERSIONED : LEGACY;
    void *managed = PyCapsule_GetPointer(capsule, name);
    Versioned *header = versioned ? managed : NULL;
    if (header && header->major != 1)
        return PyErr_Format(PyExc_BufferError, "from_dlpack: DLPack %u is not version 1", header->major);

    /* The tensor moves to a capsule of ours, since the producer's may have no destructor to rely on. */
    PyObject *owner = PyCapsule_New(managed, name, destroy_capsule);
    if (!owner) return NULL;
    PyCapsule_SetName(capsule, versioned ? "used_" VERSIONED : "used_" LEGACY);

    const Tensor *tensor = header ? &header->tensor : &((Legacy *)managed)->tensor;
    unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
    return Py_BuildValue("N(K(ii)(BBH)NNK)", owner, address, tensor->device_type, tensor->device_id,
                         tensor->code, tensor->bits, tensor->lanes, as_tuple(tensor->shape, tensor->ndim),
                         as_tuple(tensor->strides, tensor->strides ? tensor->ndim : 0),
                         header ? (unsigned long long)header->flags : 0ULL);
}
