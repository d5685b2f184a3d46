/* Finds runs of launches that recur exactly, arguments and all, and sends each as one graph.
 *
 * A launch that begins a known run is held back, and so is each that continues it. If the run is completed its
 * graph is launched. If anything else comes, what was held back is launched as it would have been. So the device
 * gets the very same work in the same order, whatever the program does. The GIL guards all of it. */
#include "runs.h"

#define SHORTEST_RUN 4
#define SIGHTED 4096
#define KNOWN 512

/* Making a graph costs about as much as five launches for each of its own. A launch joins one after this many
 * sightings, and another only after many more, which bounds what a program with no steady runs can lose. */
#define SIGHTINGS_NEEDED 12
#define SIGHTINGS_BETWEEN 256

/* A run gains a point each time that it is completed, and is cut short when it has none left. */
#define MOST_POINTS 8
#define POINTS_FOR_A_BREAK 3

typedef struct {
    Launch *launches[LONGEST_RUN];
    int count, points;
    void *graph;
} Run;

struct Runs {
    Queue *queue;
    const Sender *sender;
    Run growing; /* the latest launches, which have been sent */
    Run *followed;
    int held; /* of its launches */
    unsigned long long graphs_sent;
    Run *known[KNOWN]; /* by the digest of the first launch */
    struct {
        uint64_t digest;
        int count;
    } sightings[SIGHTED];
};

FUNCTION(running_loop);

Runs *new_runs(Queue *queue, const Sender *sender) {
    Runs *runs = PyMem_Calloc(1, sizeof *runs);
    if (runs) runs->queue = queue, runs->sender = sender;
    return runs;
}

bool is_within_run(const Runs *runs) { return runs->followed || runs->growing.count; }

unsigned long long graphs_sent(const Runs *runs) { return runs->graphs_sent; }

static uint64_t digest_of(const Launch *launch) {
    const char *bytes = (const char *)&launch->function, *end = launch->arguments + launch->size;
    uint64_t digest = 0;
    for (uint32_t word; bytes + sizeof word <= end; bytes += sizeof word) {
        memcpy(&word, bytes, sizeof word);
        digest = (digest ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    }
    return digest ^ digest >> 32;
}

static bool is_same_launch(const Launch *a, const Launch *b) {
    return a->digest == b->digest && a->size == b->size && !memcmp(a, b, sizeof *a + a->size);
}

static void cut(Run *run, int count) {
    while (run->count > count) PyMem_Free(run->launches[--run->count]);
}

/* The driver may take long over making or freeing a graph, which an event loop must not wait for. */
static bool may_take_time(void) {
    OWNED PyObject *loop = py_running_loop(NULL, NULL, 0);
    return loop == Py_None;
}

/* Puts the run's launches in the place of a known one. If there is no graph to be had, they go one by one. */
static void keep(Runs *runs, Run *run, Run **place) {
    if (*place) {
        runs->sender->free_graph(runs->queue, (*place)->graph);
        cut(*place, 0);
    } else {
        *place = PyMem_Malloc(sizeof(Run));
    }
    for (int i = 0; i < run->count; i++) runs->sightings[run->launches[i]->digest % SIGHTED].count = -SIGHTINGS_BETWEEN;
    if (*place && run->count >= SHORTEST_RUN &&
        !runs->sender->make_graph(runs->queue, run->launches, run->count, &run->graph)) {
        **place = *run;
        (*place)->points = POINTS_FOR_A_BREAK;
        run->count = 0;
    } else {
        PyMem_Free(*place);
        *place = NULL;
        cut(run, 0);
    }
}

static int send_held(Runs *runs, Run *run) {
    int status = 0;
    for (int i = 0; !status && i < runs->held; i++) status = runs->sender->launch(runs->queue, run->launches[i]);
    return status;
}

int end_run(Runs *runs) {
    Run *growing = &runs->growing, *run = runs->followed;
    if (growing->count >= SHORTEST_RUN && may_take_time())
        keep(runs, growing, &runs->known[growing->launches[0]->digest % KNOWN]);
    cut(growing, 0);
    if (!run) return 0;

    runs->followed = NULL;
    int status = send_held(runs, run);
    run->points = Py_MAX(run->points - POINTS_FOR_A_BREAK, -1);
    if (run->points < 0 && may_take_time()) {
        Run shorter = *run, **place = &runs->known[run->launches[0]->digest % KNOWN];
        run->count = 0;
        cut(&shorter, runs->held);
        keep(runs, &shorter, place);
    }
    return status;
}

static int hold_back(Runs *runs) {
    Run *run = runs->followed;
    if (++runs->held < run->count) return 0;
    runs->followed = NULL;
    /* A graph can fail where its launches would not, as for want of memory. Their callers count on them. */
    if (runs->sender->launch_graph(runs->queue, run->graph)) return send_held(runs, run);
    runs->graphs_sent++;
    run->points = Py_MIN(run->points + 1, MOST_POINTS);
    return 0;
}

static bool is_frequent(Runs *runs, uint64_t digest) {
    __auto_type sighted = &runs->sightings[digest % SIGHTED];
    if (sighted->digest != digest) sighted->digest = digest, sighted->count = 0;
    sighted->count = Py_MIN(sighted->count + 1, SIGHTINGS_NEEDED);
    return sighted->count == SIGHTINGS_NEEDED;
}

int send_in_run(Runs *runs, Launch *launch) {
    launch->digest = digest_of(launch);
    if (runs->followed && is_same_launch(runs->followed->launches[runs->held], launch)) return hold_back(runs);

    Run **place = &runs->known[launch->digest % KNOWN];
    bool begins = *place && is_same_launch((*place)->launches[0], launch);
    bool grows = !begins && is_frequent(runs, launch->digest);
    int status = runs->followed || !grows ? end_run(runs) : 0;
    if (status) return status;
    if (begins && *place && is_same_launch((*place)->launches[0], launch)) { /* ending a run may have replaced it */
        runs->followed = *place;
        runs->held = 0;
        return hold_back(runs);
    }
    if ((status = runs->sender->launch(runs->queue, launch)) || !grows) return status;

    Launch *copy = PyMem_Malloc(sizeof *launch + launch->size);
    if (copy) runs->growing.launches[runs->growing.count++] = memcpy(copy, launch, sizeof *launch + launch->size);
    return !copy || runs->growing.count == LONGEST_RUN ? end_run(runs) : 0;
}
