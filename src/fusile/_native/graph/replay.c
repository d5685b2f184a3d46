/* Evaluating nodes: finds the plan for their graph, and replays it. */
#include "warm.h"

/* The fields of `plan.Plan`, `plan.Step` and `plan.KernelStep`. */
enum { STEPS, SLOT_COUNT, PASSING };
enum { WORK, RESULTS, RELEASE };
enum { PROGRAM, GRID, GROUP, SLOTS, PACK, SCALARS, PATCHES, OVERWRITTEN, ALLOCATE };

unsigned epoch = 1;

static PyObject *packed_scalars(Flat *flat, PyObject *step) {
    PyObject *patches = AT(step, PATCHES);
    OWNED PyObject *scalars = PyList_AsTuple(AT(step, SCALARS));
    if (!scalars) return NULL;
    EACH(i, patches) {
        PyObject **scalar = &PyTuple_GET_ITEM(scalars, INDEX_AT(AT(patches, i), 0));
        Py_SETREF(*scalar, PyNumber_Add(*scalar, AT(flat->values, INDEX_AT(AT(patches, i), 1))));
        if (!*scalar) return NULL;
    }
    return PyObject_Call(AT(step, PACK), scalars, NULL);
}

static int launch_kernel(Flat *flat, PyObject *step, PyObject *memories) {
    PyObject *allocate = AT(step, ALLOCATE), *slots = AT(step, SLOTS);
    EACH(i, allocate) {
        PyObject *memory = core_allocate((Core *)flat->engine, AT(AT(allocate, i), 1));
        if (!memory || PyList_SetItem(memories, INDEX_AT(AT(allocate, i), 0), memory) < 0) return -1;
    }
    OWNED PyObject *used = PyList_New(PyList_GET_SIZE(slots));
    if (!used) return -1;
    EACH(i, slots) PyList_SET_ITEM(used, i, Py_NewRef(AT(memories, INDEX_AT(slots, i))));
    OWNED PyObject *scalars = packed_scalars(flat, step);
    PyObject *args[] = {AT(step, PROGRAM), AT(step, GRID), AT(step, GROUP), used, scalars, AT(step, OVERWRITTEN)};
    return scalars ? status_of(core_launch((Core *)flat->engine, args, Py_ARRAY_LENGTH(args))) : -1;
}

static int run_step(Flat *flat, PyObject *step, PyObject *memories) {
    PyObject *work = AT(step, WORK), *results = AT(step, RESULTS), *release = AT(step, RELEASE);
    int status = PyTuple_Check(work) ? launch_kernel(flat, work, memories)
                                     : status_of(PyObject_CallFunctionObjArgs(work, memories, flat->values, NULL));
    for (Py_ssize_t i = 0; status == 0 && i < PyList_GET_SIZE(results); i++) {
        Py_ssize_t number = INDEX_AT(results, i);
        status = settle((Node *)AT(flat->items, number), AT(memories, number));
        PyList_SetItem(flat->items, number, Py_NewRef(Py_None));
    }
    EACH(i, release) PyList_SetItem(memories, INDEX_AT(release, i), Py_NewRef(Py_None));
    return status;
}

/* It uses the graph up: each array that only the graph holds is freed after the last step that reads it. */
PyObject *replay(Flat *flat, PyObject *plan) {
    if (!has_type(plan, &PyTuple_Type)) return NULL;
    PyObject *steps = AT(plan, STEPS), *passing = AT(plan, PASSING), *items = flat->items;
    Py_ssize_t slots = INDEX_AT(plan, SLOT_COUNT);
    OWNED PyObject *memories = PyList_New(slots);
    if (!memories) return NULL;
    for (Py_ssize_t i = 0; i < slots; i++) {
        Node *node = i < PyList_GET_SIZE(items) && Py_IS_TYPE(AT(items, i), &NodeType) ? (Node *)AT(items, i) : NULL;
        PyList_SET_ITEM(memories, i, Py_NewRef(node ? node->memory : Py_None));
        if (node) node->seen = epoch;
    }
    EACH(i, passing) PyList_SetItem(items, INDEX_AT(passing, i), Py_NewRef(Py_None));
    int status = 0;
    EACH(i, steps) if (status == 0) status = run_step(flat, AT(steps, i), memories);
    flat->launched = status == 0;
    if (status < 0) epoch++; /* or a node that is too large to store would be stored from now on */
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* While `fs.jit` records it has a trace hook, under which planning would take three times as long. */
static int make_plan_and_run(Flat *flat) {
    PyThreadState *recording = PyDict_GET_SIZE(settings.boundaries) ? PyThreadState_Get() : NULL;
    if (recording) PyThreadState_EnterTracing(recording); /* which turns hooks off */
    int status = status_of(PyObject_CallOneArg(settings.run, (PyObject *)flat));
    if (recording) PyThreadState_LeaveTracing(recording);
    return status;
}

static int run(Flat *flat) {
    /* A finalizer may evict the plan while it is being replayed. */
    OWNED PyObject *plan = Py_XNewRef(PyDict_GetItemWithError(settings.plans, flat->key));
    if (!plan) return PyErr_Occurred() ? -1 : make_plan_and_run(flat);
    return status_of(replay(flat, plan));
}

static int run_all(PyObject *nodes) {
    if (PyDict_GET_SIZE(settings.boundaries) && status_of(PyObject_CallOneArg(settings.touch, nodes)) < 0) return -1;
    for (;;) {
        OWNED PyObject *flat = flatten(nodes);
        if (flat == Py_None) return 0;
        if (!flat || run((Flat *)flat) < 0) return -1;
    }
}

FUNCTION(evaluate) {
    Lock *lock = (Lock *)settings.lock;
    if (!TAKES(ANYTHING) || status_of(lock_enter(lock, NULL)) < 0) return NULL;
    if (run_all(args[0]) == 0) return lock_exit(lock, NULL, 0);

    OWNED PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    /* If Ctrl-C ends a wait that was put off, it takes precedence. */
    if (status_of(lock_exit(lock, &type, 1)) == 0) PyErr_Restore(Py_NewRef(type), Py_XNewRef(error), Py_XNewRef(traceback));
    return NULL;
}
