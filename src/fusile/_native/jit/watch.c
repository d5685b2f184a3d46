/* Follows a call from line to line.
 *
 * This is the hook of `sys.settrace`, and it is in C for two reasons. Nearly all events come from Fusile's own
 * frames and must cost little. And a debugger's or a coverage tool's hook can be passed every event as it is. */
#include "../common.h"

typedef struct Watch {
    PyObject *watched, *notice;
    Py_tracefunc earlier;
    struct Watch *outer; /* it hears of each line after this one */
} Watch;

static _Thread_local Watch *current;

static int is_watched(Watch *watch, PyFrameObject *frame) {
    OWNED PyObject *code = (PyObject *)PyFrame_GetCode(frame), *id = PyLong_FromVoidPtr(code);
    return id ? PyDict_Contains(watch->watched, id) : -1;
}

static int is_called_by_watched(Watch *watch, PyFrameObject *frame) {
    OWNED PyObject *caller = (PyObject *)PyFrame_GetBack(frame);
    return caller ? is_watched(watch, (PyFrameObject *)caller) : 0;
}

static int on_event(PyObject *earlier_object, PyFrameObject *frame, int event, PyObject *arg) {
    Py_tracefunc earlier = current->earlier;
    if (earlier && earlier(earlier_object, frame, event, arg) < 0) return -1;
    if (event != PyTrace_CALL && event != PyTrace_LINE) return 0;
    bool needs_lines = false;
    for (Watch *watch = current; watch; watch = watch->outer) {
        int wanted = is_watched(watch, frame);
        needs_lines |= wanted > 0;
        if (wanted == 0 && event == PyTrace_CALL) wanted = is_called_by_watched(watch, frame);
        if (wanted < 0 || (wanted && status_of(PyObject_CallOneArg(watch->notice, (PyObject *)frame)) < 0)) return -1;
    }
    /* An earlier hook may have turned lines off where they are needed, and may need them anywhere. */
    if (earlier ? !needs_lines : needs_lines) return 0;
    return PyObject_SetAttr((PyObject *)frame, names.f_trace_lines, needs_lines ? Py_True : Py_False);
}

FUNCTION(watch) {
    if (!TAKES(&PyDict_Type, ANYTHING, ANYTHING, &PyTuple_Type, &PyDict_Type)) return NULL;
    PyThreadState *thread = PyThreadState_Get();
    Watch watch = {args[0], args[1], current ? current->earlier : thread->c_tracefunc, current};
    /* Within a hook, as at a debugger's prompt, there are no events. */
    bool saw_all = !thread->tracing && (!current || thread->c_tracefunc == on_event);
    PyObject *result;
    if (saw_all && current) {
        current = &watch;
        result = PyObject_Call(args[2], args[3], args[4]);
        current = watch.outer;
        saw_all = thread->c_tracefunc == on_event;
    } else if (saw_all) {
        PyObject *earlier_object = Py_XNewRef(thread->c_traceobj), *type, *error, *traceback;
        int collecting = PyGC_Disable(); /* its callbacks and finalizers would look like part of the call */
        current = &watch;
        PyEval_SetTrace(on_event, earlier_object);
        result = PyObject_Call(args[2], args[3], args[4]);
        PyErr_Fetch(&type, &error, &traceback);
        saw_all = thread->c_tracefunc == on_event; /* else the call has set a hook of its own, which stays */
        if (saw_all) PyEval_SetTrace(watch.earlier, earlier_object);
        current = NULL;
        if (collecting) PyGC_Enable();
        Py_XDECREF(earlier_object);
        PyErr_Restore(type, error, traceback);
    } else {
        result = PyObject_Call(args[2], args[3], args[4]);
    }
    return result ? Py_BuildValue("NO", result, saw_all ? Py_True : Py_False) : NULL;
}
