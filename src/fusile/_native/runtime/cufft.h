/* What a CUDA queue needs of `cufft.c`. */
#pragma once

#include "core.h"
#include "cublas.h"

#define IS_TRANSFORM 4 /* a flag in an entry, which is then the address of a `CufftPlan` */

typedef struct {
    Code base;
    int handle;
    unsigned long long workspace_bytes;
    char is_free; /* the handle exists, and no thread is using it without the GIL */
} CufftPlan;

/* Returns whether it has queued the transform. The context is current. */
bool transform_on(CufftPlan *self, void *stream, Workspace workspace, const void *arguments);
