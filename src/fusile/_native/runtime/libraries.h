/* Calls of NVIDIA's libraries that a CUDA queue launches as if they were kernels. */
#pragma once

#include "core.h"

#define IS_LIBRARY 2 /* a flag in an entry, which is then the address of a `Library` */

typedef struct {
    unsigned long long address, nbytes;
} Workspace;

typedef struct Library {
    Code base;
    /* Returns whether it has queued the work. If not, Python tries again and reports any failure. The arguments are
     * the buffers, results first, and then numbers of 64 bits. The context is current, and the GIL is held. */
    bool (*queue)(struct Library *self, void *stream, Workspace workspace, const void *arguments);
} Library;

typedef struct {
    Library base;
    void *handle;
    void *stream; /* the one that the handle is set to */
    bool is_busy; /* a thread is in a call, without the GIL */
} Cublas;

/* Returns cuBLAS's status. The context is current. */
int multiply_on(Cublas *self, void *stream, Workspace workspace, const void *arguments);
