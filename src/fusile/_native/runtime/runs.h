/* Runs of brief launches that keep recurring, and are then sent as one graph. See `runs.c`. */
#pragma once

#include "native.h"

#define LONGEST_RUN 32

typedef struct {
    uint64_t digest;
    void *function;
    uint32_t shape[6];
    size_t size;
    char arguments[];
} Launch;

/* What a driver does for them. Each gives the driver's status, which is 0 for success. */
typedef struct {
    int (*launch)(Queue *, Launch *);
    int (*make_graph)(Queue *, Launch **, int count, void **graph);
    int (*launch_graph)(Queue *, void *graph);
    void (*free_graph)(Queue *, void *graph);
} Sender;

typedef struct Runs Runs;

Runs *new_runs(Queue *queue, const Sender *sender);

/* Sends the launch, or holds it back as part of a run. It has no digest yet. */
int send_in_run(Runs *runs, Launch *launch);

/* Sends what is held back. Anything else that goes on the stream must come after this. */
int end_run(Runs *runs);

/* Drops the runs that launch a function, whose address the next to be loaded may get. Nothing may be held back. */
void forget_runs(Runs *runs, const void *function);

bool is_within_run(const Runs *runs);
unsigned long long graphs_sent(const Runs *runs);
