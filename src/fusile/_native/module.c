/* The one extension, which imports nothing of Fusile's. `__init__.pyi` describes what is listed here. */
#include "graph/warm.h"
#include "runtime/runs.h"

#define FUNCTIONS(X)                                                                                         \
    /* runtime */                                                                                            \
    X(any_overlap) X(divert) X(import_tensor) X(product_entry) X(running_loop) X(size_class) X(stream_stack) \
    X(joined_mark) X(wait_if_idle) X(launch) X(launched) X(sole_fence) X(take_loan)                          \
    /* graph */                                                                                              \
    X(as_view) X(detached) X(edge_to) X(evaluate) X(flatten) X(indexed) X(is_copy) X(nodes_of) X(own)        \
    X(pending) X(pull_back) X(record) X(record_slopes) X(run_effect) X(save) X(save_readers) X(window)       \
    X(write) X(written_nodes) X(bind_operators) X(next_birth) X(protect_older)                               \
    X(bytes_at_hand) X(checked_at_hand) X(oldest_part) X(behind_copies) X(through_copies)                    \
    X(call_at_hand) X(pick_at_hand) X(put_at_hand) X(run_for_room) X(download_at_hand) X(upload_at_hand)     \
    /* trees */                                                                                              \
    X(join_module) X(name_leaves) X(objects_among) X(put_together) X(referents) X(split_module) X(take_apart) \
    /* jit */                                                                                                \
    X(addresses_of) X(array_on) X(attributes_of) X(check) X(fetch) X(is_same) X(keys_of) X(locate) X(pick)   \
    X(signature_of) X(watch)

#define DECLARE(name) FUNCTION(name);
FUNCTIONS(DECLARE)

struct Settings settings;
struct Names names;
PyObject *absent;

static PyObject *connect_state(PyObject *module, PyObject *state) {
#define SET(name) if (!(settings.name = PyObject_GetAttrString(state, #name))) return NULL;
    SETTINGS(SET)
    ARRAY_TYPE->tp_dealloc = array_dealloc;
    return has_type(settings.lock, &LockType) ? Py_NewRef(Py_None) : NULL;
}

#define LIST(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL},
static PyMethodDef functions[] = {
    FUNCTIONS(LIST)
    {"connect", connect_state, METH_O},
    {"copy_in_parallel", copy_in_parallel, METH_VARARGS},
    {"export_tensor", export_tensor, METH_VARARGS},
    {"interruptibly", (PyCFunction)(void (*)(void))interruptibly, METH_FASTCALL},
    {"uninterrupted", uninterrupted, METH_O},
    {0},
};

static PyTypeObject *const types[] = {
    &QueueType, &CpuQueueType, &CudaContextType, &CudaQueueType, &OpenClQueueType, &MailboxType, &CodeType,
    &CoreType, &LaneType, &LockType, &MemoryType, &UninterruptedType, &NodeType, &ViewType, &TableType,
    &ConstantType, &FlatType, &VariableType, &SlopesType, &RepeatedType, &MarkType, &CublasType, &CufftPlanType,
    &CudnnPlanType, &CudaEventType, &FenceType, &PinnedLoanType,
};

/* Adds a type whose own name is the one that users see. */
static int add_shown_type(PyObject *module, const char *name, PyTypeObject *type) {
    return PyType_Ready(type) || PyModule_AddObjectRef(module, name, (PyObject *)type);
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fusile._native", .m_size = -1, .m_methods = functions};
    if (check_runtime_layout() < 0) return NULL;
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    absent = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    OWNED PyObject *module = absent ? PyModule_Create(&definition) : NULL;
    bool failed = !module || PyModule_AddObjectRef(module, "ABSENT", absent) ||
                  PyModule_AddIntMacro(module, MAX_LANES) || PyModule_AddIntMacro(module, MAX_ARGUMENT_BYTES) ||
                  add_shown_type(module, "Handle", &HandleType) || add_shown_type(module, "Shortcut", &ShortcutType) ||
                  PyModule_AddIntMacro(module, LONGEST_RUN) || PyModule_AddIntMacro(module, FENCE_INTERVAL) ||
                  PyModule_AddIntMacro(module, INLINE_BYTES) || PyModule_AddIntMacro(module, SMALLEST_STAGED);
    for (size_t i = 0; !failed && i < Py_ARRAY_LENGTH(types); i++) failed = PyModule_AddType(module, types[i]);
    return failed ? NULL : Py_NewRef(module);
}
