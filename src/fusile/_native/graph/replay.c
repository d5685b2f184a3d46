/* Evaluating nodes: finds the plan for their graph, and replays it. */
#include "warm.h"

/* The fields of `Plan`, `Step`, `KernelStep` and `ProcedureStep` in `plan.py`. */
enum { STEPS, SLOT_COUNT, PASSING };
enum { KERNEL, PROCEDURE, RESULTS, RELEASE };
enum { CODE, EXTENTS, SLOTS, SCALARS, SIZES, CONSTANTS, OVERWRITTEN, ALLOCATE, BRIEF };
enum { CALL, OPERANDS, LAYOUTS, OUTPUTS };

unsigned epoch = 1;

/* One replay of a plan. */
typedef struct {
    Flat *flat;
    PyObject *registers, *memories;
    Lane *lane;
} Run;

static Py_ssize_t size_in(Run *run, PyObject *number) {
    Integer value = value_in(run->registers, number);
    return (Py_ssize_t)Py_MIN(value, PY_SSIZE_T_MAX); /* which then fails as too large */
}

/* `kind` is a letter of the `struct` module. */
static void pack_scalar(char *at, long kind, Integer whole, double real) {
    float narrow = (float)real;
    uint32_t word = (uint32_t)whole;
    uint64_t wide = (uint64_t)whole;
    if (kind == 'f' || kind == 'i' || kind == 'I') memcpy(at, kind == 'f' ? (void *)&narrow : &word, 4);
    else memcpy(at, kind == 'd' ? (void *)&real : &wide, 8);
}

/* Each patch is a place among the bytes, a kind, and a register or the number of one of the graph's constants. */
static int pack_scalars(Run *run, PyObject *step, char *bytes) {
    EACH(i, AT(step, SIZES)) {
        PyObject *patch = AT(AT(step, SIZES), i);
        pack_scalar(bytes + INDEX_AT(patch, 0), INDEX_AT(patch, 1), value_in(run->registers, AT(patch, 2)), 0);
    }
    EACH(i, AT(step, CONSTANTS)) {
        PyObject *patch = AT(AT(step, CONSTANTS), i), *value = AT(run->flat->values, INDEX_AT(patch, 2));
        long kind = INDEX_AT(patch, 1);
        if (kind == 'f' || kind == 'd') pack_scalar(bytes + INDEX_AT(patch, 0), kind, 0, PyFloat_AsDouble(value));
        else pack_scalar(bytes + INDEX_AT(patch, 0), kind, PyLong_AsUnsignedLongLongMask(value), 0);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *memories_at(Run *run, PyObject *slots) {
    PyObject *found = PyList_New(PyTuple_GET_SIZE(slots));
    if (found) EACH(i, slots) PyList_SET_ITEM(found, i, Py_NewRef(AT(run->memories, INDEX_AT(slots, i))));
    return found;
}

static int launch_in_python(Run *run, PyObject *step, const KernelCall *call) {
    OWNED PyObject *extents = filled_in(run->registers, AT(step, EXTENTS));
    OWNED PyObject *used = extents ? memories_at(run, AT(step, SLOTS)) : NULL;
    OWNED PyObject *scalars = used ? PyBytes_FromStringAndSize(call->scalars, (Py_ssize_t)call->scalar_bytes) : NULL;
    if (!scalars) return -1;
    return status_of(PyObject_CallMethodObjArgs(run->flat->engine, names.launch_slowly, AT(step, CODE), AT(extents, 0),
                                                AT(extents, 1), used, scalars, AT(step, OVERWRITTEN), NULL));
}

/* Returns 1 if it has launched. Where the warm launch declines, only a kernel that is `alone` goes to Python. */
static int launch_kernel(Run *run, PyObject *step, bool alone) {
    PyObject *allocate = AT(step, ALLOCATE), *slots = AT(step, SLOTS);
    int is_clear = alone ? 1 : make_way(run->lane, (Code *)AT(step, CODE));
    if (is_clear <= 0) return is_clear;
    EACH(i, allocate) {
        PyObject *memory = allocate_on(run->lane, (size_t)size_in(run, AT(AT(allocate, i), 1)), NULL);
        if (!memory || PyList_SetItem(run->memories, INDEX_AT(AT(allocate, i), 0), memory) < 0) return -1;
    }
    size_t scalar_bytes = (size_t)PyBytes_GET_SIZE(AT(step, SCALARS)), count = (size_t)PyTuple_GET_SIZE(slots);
    char scalars[scalar_bytes + 1];
    memcpy(scalars, PyBytes_AS_STRING(AT(step, SCALARS)), scalar_bytes);
    if (pack_scalars(run, step, scalars) < 0) return -1;

    bool is_brief = AT(step, BRIEF) == Py_True;
    KernelCall call = {.brief = is_brief, .buffer_count = count, .scalars = scalars, .scalar_bytes = scalar_bytes};
    bool fits = true;
    for (int i = 0; i < 6; i++) {
        Py_ssize_t extent = size_in(run, AT(AT(AT(step, EXTENTS), i / 3), i % 3));
        fits &= (call.shape[i] = (uint32_t)extent) == extent;
    }
    PyObject *used[count + 1];
    EACH(i, slots) used[i] = AT(run->memories, INDEX_AT(slots, i));
    uint64_t overwritten = PyLong_AsUnsignedLongLongMask(AT(step, OVERWRITTEN));
    int launched = fits ? launch_warm(run->lane, (Code *)AT(step, CODE), &call, used, overwritten) : 0;
    return launched || !alone ? launched : launch_in_python(run, step, &call) < 0 ? -1 : 1;
}

static int call_procedure(Run *run, PyObject *step) {
    PyObject *outputs = AT(step, OUTPUTS);
    EACH(i, outputs) PyList_SetItem(run->memories, INDEX_AT(outputs, i), Py_NewRef(Py_None));
    OWNED PyObject *operands = memories_at(run, AT(step, OPERANDS));
    OWNED PyObject *layouts = operands ? filled_in(run->registers, AT(step, LAYOUTS)) : NULL;
    OWNED PyObject *made = layouts ? PyObject_CallFunctionObjArgs(AT(step, CALL), operands, layouts, NULL) : NULL;
    if (!made) return -1;
    EACH(i, outputs) PyList_SetItem(run->memories, INDEX_AT(outputs, i), Py_NewRef(AT(made, i)));
    return 0;
}

/* Memory in another order than C's goes to a new node, of which this one becomes a pending copy. */
static int keep_result(Run *run, Node *node, PyObject *memory, PyObject *pattern) {
    if (pattern == Py_None) return settle(node, memory);
    OWNED PyObject *nothing = PyTuple_New(0), *zero = PyLong_FromLong(0), *layout = filled_in(run->registers, pattern);
    OWNED PyObject *base =
        layout ? (PyObject *)new_node(node->engine, settings.STORED, nothing, node->dtype, AT(layout, 0)) : NULL;
    OWNED PyObject *view = base ? new_view((Node *)base, node->shape, AT(layout, 1), zero) : NULL;
    OWNED PyObject *copy = view ? copying(node->dtype) : NULL, *args = copy ? PyTuple_Pack(1, view) : NULL;
    if (!args || settle((Node *)base, memory) < 0 || define(node, copy, args, true) < 0) return -1;
    ((Node *)base)->birth = node->birth; /* a value from before a recorded loop must not end with its body */
    note_orphan((Node *)base);
    return is_twinning() ? status_of(PyObject_CallOneArg(settings.note_reordered, (PyObject *)node)) : 0;
}

static int run_step(Run *run, PyObject *step) {
    PyObject *kernel = AT(step, KERNEL), *procedure = AT(step, PROCEDURE), *items = run->flat->items;
    int status = kernel == Py_None ? 0 : launch_kernel(run, kernel, procedure == Py_None);
    if (status == 0) status = call_procedure(run, procedure);
    EACH(i, AT(step, RESULTS)) {
        PyObject *result = AT(AT(step, RESULTS), i);
        Py_ssize_t number = INDEX_AT(result, 0);
        if (status >= 0) status = keep_result(run, (Node *)AT(items, number), AT(run->memories, number), AT(result, 1));
        PyList_SetItem(items, number, Py_NewRef(Py_None));
    }
    EACH(i, AT(step, RELEASE)) PyList_SetItem(run->memories, INDEX_AT(AT(step, RELEASE), i), Py_NewRef(Py_None));
    return status < 0 ? -1 : 0;
}

/* It uses the graph up: each array that only the graph holds is freed after the last step that reads it. */
static int replay(Flat *flat, PyObject *plan, PyObject *registers) {
    PyObject *steps = AT(plan, STEPS), *passing = AT(plan, PASSING), *items = flat->items;
    Py_ssize_t slots = INDEX_AT(plan, SLOT_COUNT);
    Lane *lane = current_lane((Core *)flat->engine);
    OWNED PyObject *memories = lane ? PyList_New(slots) : NULL;
    if (!memories) return -1;
    for (Py_ssize_t i = 0; i < slots; i++) {
        Node *node = i < PyList_GET_SIZE(items) && Py_IS_TYPE(AT(items, i), &NodeType) ? (Node *)AT(items, i) : NULL;
        PyList_SET_ITEM(memories, i, Py_NewRef(node ? node->memory : Py_None));
        if (node) node->seen_again = node->seen == epoch, node->seen = epoch;
    }
    EACH(i, passing) PyList_SetItem(items, INDEX_AT(passing, i), Py_NewRef(Py_None));
    Run run = {flat, registers, memories, lane};
    int status = 0;
    EACH(i, steps) if (status == 0) status = run_step(&run, AT(steps, i));
    if (status < 0) epoch++; /* or a node that is too large to store would be stored from now on */
    return status;
}

int run_graph(Flat *flat) {
    Found found;
    int status = find_case(settings.plans, &found);
    if (status == 0) {
        OWNED PyObject *missing = key_of(flat);
        OWNED PyObject *made = missing ? call_unwatched(settings.make_plan, &missing, 1) : NULL;
        status = made ? open_case(made, missing, &found) : -1;
    }
    if (status < 0) return -1;
    OWNED PyObject *plan = found.result, *registers = found.registers;
    return replay(flat, plan, registers);
}

static int run_all(PyObject *nodes) {
    if (is_recording() && status_of(PyObject_CallOneArg(settings.touch, nodes)) < 0) return -1;
    for (;;) {
        OWNED PyObject *flat = flatten(PySequence_Fast_ITEMS(nodes), PyList_GET_SIZE(nodes), FOR_VALUES);
        if (flat == Py_None) return 0;
        if (!flat || run_graph((Flat *)flat) < 0) return -1;
    }
}

/* The same list if it has no members, and else one with their wholes in their places. */
static PyObject *with_wholes(PyObject *nodes) {
    PyObject *found = Py_NewRef(nodes);
    for (Py_ssize_t i = 0; found && i < PyList_GET_SIZE(nodes); i++) {
        Node *node = (Node *)AT(nodes, i);
        if (!Py_IS_TYPE(node, &NodeType) || !node->whole) continue;
        if (found == nodes) Py_SETREF(found, PySequence_List(nodes));
        if (found) PyList_SetItem(found, i, Py_NewRef(((Handle *)node->whole)->value));
    }
    return found;
}

/* Each step of a plan leaves a graph that can be evaluated, so this may be cut short and begun again. */
static PyObject *evaluate_locked(void *nodes) {
    OWNED PyObject *wholes = with_wholes(nodes);
    return wholes && run_all(wholes) == 0 ? Py_NewRef(Py_None) : NULL;
}

int evaluate(PyObject *nodes) {
    if (PyList_GET_SIZE(nodes) && Py_IS_TYPE(AT(nodes, 0), &NodeType) && log_of(((Node *)AT(nodes, 0))->engine))
        return status_of(PyObject_CallMethodOneArg(((Node *)AT(nodes, 0))->engine, names.evaluate, nodes));
    return status_of(call_restartably((Lock *)settings.lock, evaluate_locked, nodes));
}

int evaluate_one(Node *node) {
    if (!is_pending(node) && !is_recording()) return 0;
    OWNED PyObject *nodes = Py_BuildValue("[O]", node);
    return nodes ? evaluate(nodes) : -1;
}

FUNCTION(evaluate) { return TAKES(&PyList_Type) && evaluate(args[0]) == 0 ? Py_NewRef(Py_None) : NULL; }

/* Runs the nodes so that their operands can go. They may be left as pending copies of memory in another order. */
FUNCTION(run_for_room) {
    if (!TAKES(&PyList_Type) || lock_graph() < 0) return NULL;
    int status = is_recording() ? status_of(PyObject_CallOneArg(settings.touch, args[0])) : 0;
    OWNED PyObject *flat =
        status < 0 ? NULL : flatten(PySequence_Fast_ITEMS(args[0]), PyList_GET_SIZE(args[0]), FOR_ROOM);
    status = !flat ? -1 : flat == Py_None ? 0 : run_graph((Flat *)flat);
    return unlock_graph(status) < 0 ? NULL : Py_NewRef(Py_None);
}

int lock_graph(void) { return status_of(lock_enter((Lock *)settings.lock, NULL)); }

int unlock_graph(int status) { return lock_leave((Lock *)settings.lock, status); }

/* A recording and `fs.checkpoint` note each node that is made, so under them nothing is done twice. */
PyObject *with_graph_locked(Work *work, void *context) {
    if (!is_recording() && !is_twinning()) return call_restartably((Lock *)settings.lock, work, context);
    if (lock_graph() < 0) return NULL;
    OWNED PyObject *result = work(context);
    return unlock_graph(PyErr_Occurred() ? -1 : 0) < 0 ? NULL : Py_XNewRef(result);
}

void commit(void) { forbid_restart((Lock *)settings.lock); }

/* While `fs.jit` records it has a trace hook, under which planning would take three times as long. */
PyObject *call_unwatched(PyObject *function, PyObject *const *args, size_t count) {
    PyThreadState *recording = is_recording() ? PyThreadState_Get() : NULL;
    if (recording) PyThreadState_EnterTracing(recording); /* which turns hooks off */
    PyObject *result = PyObject_Vectorcall(function, args, count, NULL);
    if (recording) PyThreadState_LeaveTracing(recording);
    return result;
}
