/* Finding the current stream, which every launch and every wait begins with.
 *
 * Python owns the tables: a stack of streams for each thread and each task, with the current one on top. */
#include "core.h"

static PyObject *thread_local, *tasks, *new_task_stack;
static PyObject *get_running_loop, *current_task; /* NULL until the program has imported asyncio */
static PyObject *accelerator_name, *stack_name, *lanes_name, *checks_name;

PyObject *connect_streams(PyObject *state) {
    if (!(thread_local = PyObject_GetAttrString(state, "thread_streams")) ||
        !(tasks = PyObject_GetAttrString(state, "task_streams")) ||
        !(new_task_stack = PyObject_GetAttrString(state, "new_task_stack")))
        return NULL;
    accelerator_name = PyUnicode_InternFromString("_asyncio");
    stack_name = PyUnicode_InternFromString("stack");
    lanes_name = PyUnicode_InternFromString("_lanes");
    checks_name = PyUnicode_InternFromString("_checks");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* A program that has not imported asyncio has no loop, and should not pay for the import. */
PyObject *running_loop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (!get_running_loop) {
        PyObject *accelerator = PyDict_GetItem(PyImport_GetModuleDict(), accelerator_name);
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
    PyObject *loop = running_loop(NULL, NULL);
    if (!loop || loop == Py_None) return loop;
    if (!current_task) {
        PyObject *asyncio = PyImport_ImportModule("asyncio");
        current_task = asyncio ? PyObject_GetAttrString(asyncio, "current_task") : NULL;
        Py_XDECREF(asyncio);
    }
    PyObject *task = current_task ? PyObject_CallOneArg(current_task, loop) : NULL;
    Py_DECREF(loop);
    return task;
}

PyObject *stream_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *task = running_task(), *stack = NULL;
    if (task == Py_None) {
        stack = PyObject_GetAttr(thread_local, stack_name);
    } else if (task) {
        PyObject *id = PyLong_FromVoidPtr(task);
        stack = id ? Py_XNewRef(PyDict_GetItem(tasks, id)) : NULL;
        if (id && !stack) stack = PyObject_CallOneArg(new_task_stack, task);
        Py_XDECREF(id);
    }
    Py_XDECREF(task);
    return stack;
}

static PyObject *current_stream(void) {
    PyObject *stack = stream_stack(NULL, NULL);
    PyObject *stream = stack ? PySequence_GetItem(stack, -1) : NULL;
    Py_XDECREF(stack);
    return stream;
}

Lane *current_lane(Core *core) {
    PyObject *stream = current_stream();
    PyObject *lanes = stream ? PyObject_GetAttr(stream, lanes_name) : NULL;
    PyObject *lane = lanes ? PyObject_GetItem(lanes, (PyObject *)core) : NULL;
    Py_XDECREF(stream);
    Py_XDECREF(lanes);
    Py_XDECREF(lane);
    return (Lane *)lane;
}

static bool synchronize_if_idle(Lane *lane) {
    Core *core = lane->core;
    Queue *queue = lane->queue;
    if (lane->finished < lane->issued || core->diverted) return false;
    if (core->cached > core->threshold || core->oldest[0]) return false;
    return !queue->synchronize_idle || !queue->synchronize_idle(queue);
}

PyObject *wait_if_idle(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *stream = current_stream(), *lane;
    PyObject *checks = stream ? PyObject_GetAttr(stream, checks_name) : NULL;
    PyObject *lanes = checks ? PyObject_GetAttr(stream, lanes_name) : NULL;
    bool idle = lanes && PyDict_Size(checks) == 0;
    for (Py_ssize_t position = 0; idle && PyDict_Next(lanes, &position, NULL, &lane);)
        idle = synchronize_if_idle((Lane *)lane);
    PyObject *answer = lanes ? PyBool_FromLong(idle) : NULL;
    Py_XDECREF(stream);
    Py_XDECREF(checks);
    Py_XDECREF(lanes);
    return answer;
}
