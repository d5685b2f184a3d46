/* Finding the current stream, which every launch and every wait begins with.
 *
 * Python owns the tables: a stack of streams for each thread and each task, with the current one on top. */
#include "core.h"

static PyObject *get_running_loop, *current_task; /* NULL until the program has imported asyncio */

/* A program that has not imported asyncio has no loop, and should not pay for the import. */
FUNCTION(running_loop) {
    if (!get_running_loop) {
        PyObject *accelerator = PyDict_GetItem(PyImport_GetModuleDict(), names._asyncio);
        if (!accelerator) Py_RETURN_NONE;
        get_running_loop = PyObject_GetAttrString(accelerator, "_get_running_loop");
        if (!get_running_loop) { /* another thread is still importing it */
            PyErr_Clear();
            Py_RETURN_NONE;
        }
    }
    return PyObject_CallNoArgs(get_running_loop);
}

static PyObject *running_task(void) {
    OWNED PyObject *loop = py_running_loop(NULL, NULL, 0);
    if (!loop || loop == Py_None) return Py_XNewRef(loop);
    if (!current_task) {
        OWNED PyObject *asyncio = PyImport_ImportModule("asyncio");
        current_task = asyncio ? PyObject_GetAttrString(asyncio, "current_task") : NULL;
    }
    return current_task ? PyObject_CallOneArg(current_task, loop) : NULL;
}

FUNCTION(stream_stack) {
    OWNED PyObject *task = running_task();
    if (task == Py_None) return PyObject_GetAttr(settings.thread_streams, names.stack);
    OWNED PyObject *id = task ? PyLong_FromVoidPtr(task) : NULL;
    if (!id) return NULL;
    PyObject *stack = PyDict_GetItem(settings.task_streams, id);
    return stack ? Py_NewRef(stack) : PyObject_CallOneArg(settings.new_task_stack, task);
}

PyObject *current_stream(void) {
    OWNED PyObject *stack = py_stream_stack(NULL, NULL, 0);
    return stack ? PySequence_GetItem(stack, -1) : NULL;
}

Lane *current_lane(Core *core) {
    OWNED PyObject *stream = current_stream();
    OWNED PyObject *lanes = stream ? PyObject_GetAttr(stream, names._lanes) : NULL;
    OWNED PyObject *lane = lanes ? PyObject_GetItem(lanes, (PyObject *)core) : NULL;
    return (Lane *)lane;
}

/* A lane's limit is 0 while Python is putting an operation on it. */
static bool has_run_all(const Lane *lane) {
    return lane->limit && lane->queue->has_run_all && lane->queue->has_run_all(lane->queue);
}

static bool synchronize_if_idle(Lane *lane) {
    Queue *queue = lane->queue;
    if (lane->finished < lane->issued || has_chores(lane->core)) return false;
    return !queue->synchronize_idle || !queue->synchronize_idle(queue);
}

bool is_at_rest(PyObject *given, bool writes) {
    Memory *memory = (Memory *)given;
    if (!Py_IS_TYPE(memory, &MemoryType) || is_live(memory->mark) || memory->shared) return false;
    for (uint64_t rest = hazards(memory->core, NULL, memory->block, writes); rest; rest &= rest - 1) {
        if (memory->core->diverted || !has_run_all(memory->core->lanes[__builtin_ctzll(rest)])) return false;
    }
    return true;
}

int has_nothing_to_raise(Core *core) {
    OWNED PyObject *stream = current_stream();
    OWNED PyObject *checks = stream ? PyObject_GetAttr(stream, names._checks) : NULL;
    return checks ? !PyDict_Size(checks) && !core->diverted : -1;
}

int is_readable(PyObject *given) {
    Memory *memory = (Memory *)given;
    if (diversions || !Py_IS_TYPE(memory, &MemoryType)) return 0;
    Lane *lane = current_lane(memory->core);
    int status = lane ? has_nothing_to_raise(memory->core) : -1;
    if (status <= 0 || has_chores(memory->core) || !has_run_all(lane)) return Py_MIN(status, 0);
    fflush(stdout); /* what kernels printed */
    return is_at_rest(given, false);
}

int flush_stream(Core *core) {
    if (!core->lane_count || !core->lanes[0]->queue->flush) return 0;
    Lane *lane = current_lane(core);
    return lane ? flush_queue(lane->queue) : -1;
}

FUNCTION(wait_if_idle) {
    OWNED PyObject *stream = current_stream();
    OWNED PyObject *checks = stream ? PyObject_GetAttr(stream, names._checks) : NULL;
    OWNED PyObject *lanes = checks ? PyObject_GetAttr(stream, names._lanes) : NULL;
    if (!lanes) return NULL;
    bool idle = PyDict_Size(checks) == 0;
    PyObject *lane;
    for (Py_ssize_t position = 0; idle && PyDict_Next(lanes, &position, NULL, &lane);)
        idle = synchronize_if_idle((Lane *)lane);
    return PyBool_FromLong(idle);
}
