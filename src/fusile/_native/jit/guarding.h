/* What `fs.jit` does at every call, and the hook that follows a function while it is recorded. */
#pragma once

#include "../graph/warm.h"

extern PyObject *absent; /* what a missing item reads as */

#define EXPORT(name) PyObject *guarding_##name(PyObject *module, PyObject *const *args, Py_ssize_t count)
EXPORT(check);
EXPORT(fetch);
EXPORT(is_same);
EXPORT(attributes_of);
EXPORT(keys_of);
EXPORT(signature_of);
EXPORT(locate);
EXPORT(watch);

/* Whether there is one argument for each of the types, and of that type. Raises if not. */
bool takes(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, PyTypeObject *const *types);
#define TAKES(...) takes(args, count, sizeof((PyTypeObject *[]){__VA_ARGS__}) / sizeof(void *), (PyTypeObject *[]){__VA_ARGS__})
#define ANYTHING (&PyBaseObject_Type)
