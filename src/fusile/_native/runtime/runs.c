/* Finds runs of launches that recur exactly, arguments and all, and sends each as one graph.
 *
 * A launch that begins a known run is held back, and so is each that continues it. If the run is completed its
 * graph is launched. If anything else comes, what was held back is launched as it would have been. So the device
 * gets the very same work in the same order, whatever the program does. The GIL guards all of it.
 *
 * Runs may begin alike, as when a loop's state takes turns between two blocks of memory. So a run is filed under its
 * launches up to the first in which it differs from the run that was being followed. */
#include "runs.h"

#define SHORTEST_RUN 4
#define SIGHTED 4096
#define KNOWN 1024

/* Making a graph costs about as much as five launches for each of its own. A launch prompts one after this many
 * sightings, and once it is in one only after many more, which bounds what a program with no steady runs can lose. */
#define SIGHTINGS_NEEDED 12
#define SIGHTINGS_BETWEEN 256

/* A run gains a point each time that it is completed, and loses one when it is not. With none left it is cut short. */
#define MOST_POINTS 32

typedef struct {
    Launch *launches[LONGEST_RUN];
    int count, points;
    unsigned place; /* among the known */
    void *graph;
} Run;

struct Runs {
    Queue *queue;
    const Sender *sender;
    Run growing; /* the latest launches, which have been sent */
    Run *followed;
    int held; /* of its launches */
    unsigned long long graphs_sent;
    Run *known[KNOWN];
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
static void keep(Runs *runs, Run *run) {
    Run **place = &runs->known[run->place];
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
        (*place)->points = MOST_POINTS;
        run->count = 0;
    } else {
        PyMem_Free(*place);
        *place = NULL;
        cut(run, 0);
    }
}

void forget_runs(Runs *runs, const void *function) {
    for (Run **place = runs->known; place < runs->known + KNOWN; place++) {
        for (int i = 0; *place && i < (*place)->count; i++) {
            if ((*place)->launches[i]->function != function) continue;
            runs->sender->free_graph(runs->queue, (*place)->graph);
            cut(*place, 0);
            PyMem_Free(*place);
            *place = NULL;
        }
    }
}

static int send_held(Runs *runs, Run *run) {
    int status = 0;
    for (int i = 0; !status && i < runs->held; i++) status = runs->sender->launch(runs->queue, run->launches[i]);
    return status;
}

int end_run(Runs *runs) {
    Run *growing = &runs->growing, *run = runs->followed;
    if (growing->count >= SHORTEST_RUN && may_take_time()) keep(runs, growing);
    cut(growing, 0);
    if (!run) return 0;

    runs->followed = NULL;
    int status = send_held(runs, run);
    run->points = Py_MAX(run->points - 1, -1);
    if (run->points < 0 && may_take_time()) {
        Run shorter = *run;
        run->count = 0;
        cut(&shorter, runs->held);
        keep(runs, &shorter);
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

/* Its count of sightings, which is negative while it has lately joined a run. */
static int sight(Runs *runs, uint64_t digest) {
    __auto_type sighted = &runs->sightings[digest % SIGHTED];
    if (sighted->digest != digest) sighted->digest = digest, sighted->count = 0;
    return sighted->count = Py_MIN(sighted->count + 1, SIGHTINGS_NEEDED);
}

/* Where a run is filed that begins with those that are held back, and goes on with this launch. */
static unsigned place_after_held(const Runs *runs, const Launch *launch) {
    uint64_t digest = launch->digest;
    for (int i = 0; runs->followed && i < runs->held; i++) digest = 3 * digest + runs->followed->launches[i]->digest;
    return digest % KNOWN;
}

/* Whether there is such a run, which is then followed. */
static bool switch_to_known(Runs *runs, const Launch *launch) {
    Run *run = runs->known[place_after_held(runs, launch)];
    int held = runs->followed ? runs->held : 0;
    bool fits = run && run->count > held && is_same_launch(run->launches[held], launch);
    for (int i = 0; fits && i < held; i++) fits = is_same_launch(run->launches[i], runs->followed->launches[i]);
    if (fits) runs->followed = run, runs->held = held;
    return fits;
}

static bool grow(Run *run, const Launch *launch) {
    Launch *copy = PyMem_Malloc(sizeof *launch + launch->size);
    if (copy) run->launches[run->count++] = memcpy(copy, launch, sizeof *launch + launch->size);
    return copy && run->count < LONGEST_RUN;
}

int send_in_run(Runs *runs, Launch *launch) {
    launch->digest = digest_of(launch);
    Run *growing = &runs->growing, *left = runs->followed;
    if (left && is_same_launch(left->launches[runs->held], launch)) return hold_back(runs);
    if (!growing->count && switch_to_known(runs, launch)) return hold_back(runs);

    /* A new run takes over what the one that is left had in common with it. */
    int sightings = sight(runs, launch->digest), status = 0;
    bool grows = sightings == SIGHTINGS_NEEDED || (growing->count && sightings < 0);
    if (grows && !growing->count) {
        growing->place = place_after_held(runs, launch);
        for (int i = 0; left && grows && i < runs->held; i++) grows = grow(growing, left->launches[i]);
        runs->followed = NULL;
        if (left) status = send_held(runs, left);
    }
    if (!grows && (left || growing->count)) {
        if ((status = end_run(runs))) return status;
        if (switch_to_known(runs, launch)) return hold_back(runs);
    }
    if (status || (status = runs->sender->launch(runs->queue, launch)) || !grows) return status;
    return grow(growing, launch) ? 0 : end_run(runs);
}
