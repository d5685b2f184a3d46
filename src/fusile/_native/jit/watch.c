/* Follows a call from line to line.
 *
 * This is the hook of `sys.settrace`, and it is in C for two reasons. Nearly all events come from Fusile's own
 * frames and must cost little. And a debugger's or a coverage tool's hook can be passed every event as it is. */
#include "../common.h"

typedef struct {
    PyObject *watched, *notice;
    Py_tracefunc earlier;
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
    Watch *watch = current;
    if (watch->earlier && watch->earlier(earlier_object, frame, event, arg) < 0) return -1;
    if (event != PyTrace_CALL && event != PyTrace_LINE) return 0;
    int wanted = is_watched(watch, frame);
    if (wanted < 0) return -1;
    /* An earlier hook may have turned lines off where they are needed, and may need them anywhere. */
    if (watch->earlier ? wanted : !wanted) {
        if (PyObject_SetAttr((PyObject *)frame, names.f_trace_lines, wanted ? Py_True : Py_False) < 0) return -1;
    }
    if (wanted == 0 && event == PyTrace_CALL) wanted = is_called_by_watched(watch, frame);
    return wanted > 0 ? status_of(PyObject_CallOneArg(watch->notice, (PyObject *)frame)) : wanted;
}

FUNCTION(watch) {
    if (!TAKES(&PyDict_Type, ANYTHING, ANYTHING, &PyTuple_Type, &PyDict_Type)) return NULL;
    PyThreadState *thread = PyThreadState_Get();
    Watch watch = {args[0], args[1], thread->c_tracefunc};
    /* Within a hook, as at a debugger's prompt, there are no events. */
    bool saw_all = !thread->tracing && !current;
    PyObject *result;
    if (saw_all) {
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
