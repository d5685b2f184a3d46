/* What a CUDA queue needs of `cublas.c`. */
#pragma once

#include "native.h"

#define IS_PRODUCT 2 /* a flag in an entry, which is then the address of a `Cublas` */

typedef struct {
    PyObject_HEAD
    void *handle;
    void *stream; /* the one that the handle is set to */
    bool is_busy; /* a thread is in a call, without the GIL */
} Cublas;

typedef struct {
    unsigned long long address, nbytes;
} Workspace;

/* Returns cuBLAS's status. The context is current. */
int multiply_on(Cublas *self, void *stream, Workspace workspace, const void *arguments);
