/* What every file of the extension uses: ways to define its types and functions, and Python's side of it. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <stdbool.h>
#include <stdint.h>

/* What Python supplies through `connect`: see `_core/native_state.py`. */
#define SETTINGS(X)                                                                                              \
    /* Streams, and what the caller has switched on */                                                           \
    X(thread_streams) X(task_streams) X(new_task_stack) X(task_number) X(jit_state) X(forbidden) X(tf32)         \
    X(GraphFaults)                                                                                               \
    /* The graph */                                                                                              \
    X(STORED) X(CONSTANT) X(VIEW) X(TABLE) X(WRITE) X(Cast) X(Reduction) X(Procedure) X(Sibling) X(float32)      \
    X(float64) X(complex64) X(complex128) X(cast) X(convert) X(constant) X(Merged)                               \
    /* Evaluating it */                                                                                          \
    X(lock) X(plans) X(make_plan) X(most_roots) X(check_dtype) X(cut) X(run_early) X(run_oldest) X(composed)     \
    X(prepare_write) X(prepare_effect) X(save_carefully) X(boundaries) X(note_birth) X(touch)                    \
    X(MEMBER) X(make_member) X(write_members) X(twins) X(make_twin) X(note_reordered) X(after_axes)              \
    /* Arrays */                                                                                                 \
    X(Array) X(WRITABLE) X(SCALAR) X(WEAK) X(leaves) X(position) X(prepare_shape) X(mirrors) X(typed_for)        \
    X(dtypes)                                                                                                    \
    /* Single elements */                                                                                        \
    X(element_dtypes) X(element_types) X(scalar_entry) X(default_engine) X(catch_up) X(ndarray) X(bool_)         \
    X(int32) X(int64)                                                                                            \
    /* Classes of sizes */                                                                                       \
    X(Key) X(Register) X(Size) X(learn) X(constant_types)                                                        \
    /* Gradients */                                                                                              \
    X(tapes) X(differentiable) X(pass_through) X(pulls_of) X(pull_with_arrays)

/* Names of attributes and modules, interned. */
#define NAMES(X)                                                                                                 \
    X(_asyncio) X(_checks) X(_frozen) X(_lanes) X(_op) X(batches) X(derive) X(dtype) X(evaluate)                 \
    X(f_trace_lines) X(receive_from_members) X(check)                                                            \
    X(float64) X(inputs) X(itemsize) X(launch_slowly) X(limits) X(lock) X(mark) X(nbytes) X(origin) X(output)    \
    X(pace) X(receive) X(records) X(refuse) X(return_record) X(runs_plain) X(shape) X(simplifies) X(stack)       \
    X(take_for) X(take_record) X(training) X(catch_up) X(download) X(failure) X(poll) X(record) X(send)          \
    X(settle) X(spares_by_size) X(staging) X(upload)

#define FIELD(name) PyObject *name;
extern struct Settings { SETTINGS(FIELD) } settings;
extern struct Names { NAMES(FIELD) } names;
#undef FIELD

extern PyObject *absent; /* what a guard reads where an item is missing */
bool is_same(PyObject *a, PyObject *b);
PyObject *keys_of(PyObject *table);

/* ---- Types and functions, which `module.c` lists ---- */

/* Begins the definition of the type whose instances are the struct of that name. */
#define TYPE_HEAD(name) SHOWN_TYPE_HEAD(name, "fusile._native." #name)
/* For a type that Python's own messages name to users. */
#define SHOWN_TYPE_HEAD(name, shown) PyVarObject_HEAD_INIT(NULL, 0) .tp_name = shown, .tp_basicsize = sizeof(name)
#define READABLE(type, name) {#name, T_OBJECT, offsetof(type, name), READONLY, NULL}
#define FUNCTION(name) PyObject *py_##name(PyObject *module, PyObject *const *args, Py_ssize_t count)

/* The `tp_dealloc` of a final type whose members begin with all its references, as `READABLE`. */
static inline void free_with_members(PyObject *self) {
    for (PyMemberDef *member = Py_TYPE(self)->tp_members; member->type == T_OBJECT; member++)
        Py_XDECREF(*(PyObject **)((char *)self + member->offset));
    PyObject_Free(self);
}

static inline bool has_type(PyObject *object, PyTypeObject *type) {
    if (PyObject_TypeCheck(object, type)) return true;
    return PyErr_Format(PyExc_TypeError, "expected %s, got %s", type->tp_name, Py_TYPE(object)->tp_name), false;
}

static inline bool takes(PyObject *const *args, size_t count, size_t optional, size_t most,
                         PyTypeObject *const *types) {
    count &= ~PY_VECTORCALL_ARGUMENTS_OFFSET;
    if (count + optional < most || count > most) {
        PyErr_Format(PyExc_TypeError, "expected %zu to %zu arguments, got %zu", most - optional, most, count);
        return false;
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < most; i++) {
        if (types[i] && i < count && !has_type(args[i], types[i])) return false;
    }
    return true;
}

/* Whether `args` and `count` hold one argument of each of the types. Raises if not, where C would crash. */
#define TAKES(...) TAKES_OPTIONAL(0, __VA_ARGS__)
/* The same, but the last `n` may be left out. */
#define TAKES_OPTIONAL(n, ...) \
    takes(args, count, n, sizeof((PyTypeObject *[]){__VA_ARGS__}) / sizeof(void *), (PyTypeObject *[]){__VA_ARGS__})
#define ANYTHING NULL

/* ---- References and sequences ---- */

/* Declares variables that each hold a reference or NULL, and give it up when they go out of scope. */
#define OWNED __attribute__((cleanup(drop_reference)))
static inline void drop_reference(PyObject **variable) { Py_XDECREF(*variable); }

/* For a call whose result is of no interest. */
static inline int status_of(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* `PyLong_AsSsize_t` of an `int`. As a call, it took a tenth of the warm path's time. */
static inline Py_ssize_t index_of(PyObject *integer) {
    PyLongObject *number = (PyLongObject *)integer;
#if PY_VERSION_HEX >= 0x030C0000
    if (PyLong_Check(integer) && PyUnstable_Long_IsCompact(number)) return PyUnstable_Long_CompactValue(number);
#else
    if (PyLong_Check(integer) && (size_t)(Py_SIZE(number) + 1) < 3)
        return Py_SIZE(number) * (Py_ssize_t)number->ob_digit[0];
#endif
    return PyLong_AsSsize_t(integer);
}

/* For a list or a tuple. */
#define AT(sequence, i) PySequence_Fast_GET_ITEM(sequence, i)
#define INDEX_AT(sequence, i) index_of(AT(sequence, i))
#define EACH(i, sequence) for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); i++)
