/* The warm path of an array program: add a node, walk the graph for a key, replay its plan.
 *
 * This is here because in Python it cost several times the launch itself. It makes no decisions and
 * raises no errors of its own: anything unusual goes to a Python function of the state that it was given.
 * The GIL guards all of it. The graph has no cycles, so the garbage collector never sees it. */
#pragma once

#include "../runtime/core.h"
#include "cases.h"

#include <math.h>

typedef struct Node Node;

/* How all four kinds of operand begin. */
#define OPERAND_HEAD                                                             \
    PyObject_HEAD                                                                \
    PyObject *dtype, *shape;                                                     \
    Node *base;        /* of a view or a table */                                \
    uint64_t visit;    /* the last walk that came by */                          \
    Py_ssize_t number; /* and what it was numbered there */

typedef struct {
    OPERAND_HEAD
} Operand, Table;

/* A place in a list of nodes. Each operand of a pending node has one among the readers of the node behind it. */
typedef struct Link {
    struct Link *next, **previous;
    Node *reader;
} Link;

static inline void attach(Link *link, Link **list, Node *node) {
    *link = (Link){*list, list, node};
    if (link->next) link->next->previous = &link->next;
    *list = link;
}

static inline void detach(Link *link) {
    *link->previous = link->next;
    if (link->next) link->next->previous = link->previous;
    link->previous = NULL;
}

#define INLINE_LINKS 3

struct Node {
    OPERAND_HEAD
    PyObject *engine, *op, *args, *memory, *weak_references;
    PyObject *owner; /* the user's array, borrowed; it clears this when it goes. None while a recipe holds it */
    PyObject *batches, *whole; /* NULL unless it is a member: see `members.py` */
    Link *readers, *links, inline_links[INLINE_LINKS];
    Link as_orphan, as_written; /* among all orphans, and all nodes that have been written in place */
    PyObject *first_mark;       /* that of its memory before those writes */
    double credit;              /* see `orphans.c` */
    Py_ssize_t author;          /* the task whose checks it would run: 0 if it has none, -1 for several tasks */
    uint64_t birth;             /* a later node has a higher one */
    Py_ssize_t link_count;
    Py_ssize_t weight; /* the items below it, counting shared ones many times, and the bytes that they hold */
    Py_ssize_t nbytes; /* once it is stored */
    int uncounted;     /* the longest chain below it that no exact count has met; HEAVY if one cannot wait */
    unsigned seen;     /* the epoch in which a kernel last computed it without storing it */
    unsigned writes;   /* how often it has been written in place */
    char seen_again;   /* that was not the first time */
    char picks;        /* how many single elements have been read, up to a few */
    char is_element;   /* it is still as `elements.c` made it, for one element */
    char exposed;      /* foreign code can write its memory */
    char recorded;     /* it was made within a recording that has not run yet */
};

typedef struct {
    OPERAND_HEAD
    PyObject *strides, *offset;
} View;

typedef struct {
    OPERAND_HEAD
    PyObject *real, *imag; /* imag is NULL unless the dtype is complex */
} Constant;

/* The base of `Array`. */
typedef struct Handle {
    PyObject_HEAD
    PyObject *value;     /* a node or a view */
    struct Handle *base; /* the array that owns a view's node */
    PyObject *mode, *variable, *weak_references;
} Handle;

/* One version of an array's contents, as autodiff knows it. */
typedef struct {
    PyObject_HEAD
    PyObject *dtype, *shape, *tapes, *batches;
} Variable;

/* A graph as a key, and the arguments that a plan for that key takes. */
typedef struct {
    PyObject_HEAD
    PyObject *engine, *key, *items, *values;
} Flat;

extern PyTypeObject NodeType, ViewType, TableType, ConstantType, FlatType, HandleType, ShortcutType, VariableType,
    SlopesType, RepeatedType;

/* It moves on when a plan fails, which forgets what that plan was to compute. */
extern unsigned epoch;

/* A weight above this prompts an exact count of the graph. */
#define HEAVY 320

/* This many bytes weigh as much as one item. */
#define WEIGHT_BYTES (1 << 19)

/* As in `operations.py`. */
#define FOLD_LIMIT 16

/* Pending work runs early to free orphans only past this many bytes, and this many times what it will take. */
#define MOST_ORPHAN_BYTES (64 << 20)
#define ORPHAN_RATIO 3

#define ARRAY_TYPE ((PyTypeObject *)settings.Array)

static inline bool is_array(PyObject *object) { return Py_IS_TYPE(object, ARRAY_TYPE); }

static inline bool is_pending(const Node *node) { return node->memory == Py_None; }

static inline bool is_reduction(PyObject *op) { return (PyObject *)Py_TYPE(op) == settings.Reduction; }

/* How many nodes an op stands for. */
static inline Py_ssize_t steps_of(PyObject *op) {
    return (PyObject *)Py_TYPE(op) == settings.Merged ? PyTuple_GET_SIZE(op) : 1;
}

/* Whether some thread is recording a function for `fs.jit`. */
static inline bool is_recording(void) { return PyDict_GET_SIZE(settings.boundaries); }

/* Whether some thread is within `fs.checkpoint`. */
static inline bool is_twinning(void) { return PyDict_GET_SIZE(settings.twins); }

/* The list that the nodes of a stand-in engine are added to. NULL for a device. */
static inline PyObject *log_of(PyObject *engine) { return ((Core *)engine)->log; }

/* The node that holds an operand's elements. A constant has none. */
static inline Node *source_of(PyObject *operand) {
    return Py_IS_TYPE(operand, &NodeType) ? (Node *)operand : ((Operand *)operand)->base;
}

static inline bool is_member(PyObject *operand) { return source_of(operand) && source_of(operand)->whole; }

static inline PyObject *shape_of(const Handle *x) { return ((Operand *)x->value)->shape; }

static inline PyObject *dtype_of(const Handle *x) { return ((Operand *)x->value)->dtype; }

static inline PyObject *engine_of(const Handle *x) { return source_of(x->value)->engine; }

static inline bool stands_for_scalar(const Handle *x) { return x->mode == settings.SCALAR || x->mode == settings.WEAK; }

static inline Handle *owner_of(Handle *x) { return x->base ? x->base : x; }

/* False is sure. */
static inline bool may_be_tracked(Handle *x) {
    PyObject *variable = owner_of(x)->variable;
    return PyList_GET_SIZE(settings.tapes) && variable && Py_IS_TYPE(variable, &VariableType);
}

/* Does the work of a `Shortcut`. It gives NULL with no error set where Python should take over. */
typedef PyObject *Way(PyObject *detail, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
#define WAY(name) PyObject *way_##name(PyObject *detail, PyObject *const *args, Py_ssize_t count, PyObject *keywords)

PyObject *call_shortcut(PyObject *shortcut, PyObject *const *args, size_t flags, PyObject *keywords);

/* Dead objects of one kind. Using one again is several times quicker than Python's allocator. */
typedef struct {
    size_t count;
    void *at[64];
} Spares;

static inline void *take_spare(Spares *spares) { return spares->count ? spares->at[--spares->count] : NULL; }

static inline bool keep_spare(Spares *spares, void *object) {
    return spares->count < Py_ARRAY_LENGTH(spares->at) && (spares->at[spares->count++] = object);
}

/* Of an `int` or a `Size`. */
static inline Py_ssize_t value_of(PyObject *number) {
    return PyLong_CheckExact(number) ? index_of(number) : PyNumber_AsSsize_t(number, NULL);
}

/* ---- Nodes and views ---- */

extern uint64_t births;

Node *new_node(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape);
int check_dtype(PyObject *engine, PyObject *dtype);
int bound(Node *node);              /* runs its graph if that has grown too large */
PyObject *finished(PyObject *node); /* steals a new node, which may be NULL, and bounds it */
PyObject *new_pending(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape);
int become_member(Node *node, PyObject *batches, PyObject *whole);
int make_member(Node *node, PyObject *op, PyObject *args); /* in members.c */
PyObject *new_view(Node *base, PyObject *shape, PyObject *strides, PyObject *offset);
PyObject *new_constant(PyObject *value, PyObject *dtype);
PyObject *interned(PyObject *op);
PyObject *copying(PyObject *dtype);
PyObject *copy_of(PyObject *value);
PyObject *unbounded_copy_of(PyObject *value);
PyObject *as_view(PyObject *value);
PyObject *origin(PyObject *value); /* the same elements, in the node that pending copies take them from */
FUNCTION(as_view);
FUNCTION(behind_copies);
int append_origin(PyObject *nodes, PyObject *value);
int define(Node *node, PyObject *op, PyObject *args, bool reads);
int settle(Node *node, PyObject *memory);
int note_write(Node *node);
void note_orphan(Node *node); /* if it is one */
void forget_orphan(Node *node);
int bound_orphans(void);
bool is_operand(PyObject *object); /* raises if not */
bool is_copy(const Node *node);
bool is_contiguous(const View *view);

/* ---- Shapes ---- */

#define MOST_AXES 64

static inline bool is_whole_slice(const PySliceObject *slice) {
    return slice->start == Py_None && slice->stop == Py_None && slice->step == Py_None;
}

Py_ssize_t element_count(PyObject *shape);
bool is_empty(PyObject *shape);
bool is_same_shape(PyObject *a, PyObject *b);
bool broadcasts_to(PyObject *shape, PyObject *target);

/* ---- Arrays. These steal the node or the view, which may be NULL after an error. ---- */

PyObject *new_array(PyObject *value, Handle *base, PyObject *mode);
PyObject *own(PyObject *node, bool scalar);
void array_dealloc(PyObject *self);
PyObject *shown_by(Handle *x, PyObject *view, PyObject *mode); /* with NULL, in the mode that views of `x` have */

/* ---- Single elements. What is not at hand gives NULL with no error set. ---- */

#define MOST_OPERANDS 3

typedef struct {
    Entry entry;
    unsigned uses; /* while there is no entry */
} ScalarKernel;

bool is_host(PyObject *engine);
bool holds_integer(PyObject *dtype, PyObject *number);
PyObject *dtype_of_scalar(PyObject *x); /* borrowed. NULL unless it is a bool, or a NumPy scalar of an everyday dtype */
bool is_numpy_integer(PyObject *x);
PyObject *constant_from_scalar(PyObject *x, PyObject *dtype); /* a dtype that its own promotes to */
PyObject *filling_of(PyObject *value); /* borrowed: the constant that all its elements are, or NULL */
bool keep_element(Node *node); /* whether it has taken the last reference, to use it again */
PyObject *element_at_hand(PyObject *value, PyObject *index);  /* for an index of one integer for each axis */
int store_element(PyObject *target, PyObject *index, PyObject *x); /* likewise. It returns as `store_at_hand` does. */
PyObject *snapshot_at_hand(PyObject *value);
PyObject *integer_at_hand(PyObject *value);
PyObject *computed_at_hand(PyObject *engine, PyObject *typed, PyObject *operands, PyObject *output,
                           ScalarKernel *kernel);
PyObject *computed_from(PyObject *engine, PyObject *const *args, PyObject *inputs, PyObject *output, Entry entry);
int store_at_hand(View *target, PyObject *value); /* 1 if it has, 0 if a launch must, and -1 on an error */
bool may_read_back(void);

/* ---- Launching ---- */

/* The graph of the first pending nodes that share a device, or None if no node is pending. It begins the key. */
typedef enum { FOR_VALUES, FOR_EFFECT, FOR_ROOM } Purpose; /* see `flat.py` */

PyObject *flatten(PyObject *const *nodes, Py_ssize_t count, Purpose purpose);
PyObject *key_of(Flat *flat);
int run_graph(Flat *flat); /* straight after `flatten`, with the lock held */
int evaluate(PyObject *nodes);
int evaluate_one(Node *node);
bool is_plain_write(Handle *target, PyObject *value); /* it needs no check but of shapes, and no record */
int save_readers(Node *node, Node *spare);
int write_window(View *target, PyObject *value);
int lock_graph(void);
int unlock_graph(int status); /* which it passes on */

/* Work that must wait for memory lets go of the lock and begins again, unless it has called `commit`. */
PyObject *with_graph_locked(Work *work, void *context);
void commit(void);
PyObject *call_unwatched(PyObject *function, PyObject *const *args, size_t count);

/* ---- Gradients ---- */

typedef struct Pass Pass;

PyObject *detached(Handle *x);
PyObject *save(PyObject *x);
bool is_tracked(PyObject *x);
PyObject *only_tape(Handle *x); /* borrowed. None if there is none; NULL if there are several, or it takes no recipes */
PyObject *record(PyObject *outputs, PyObject *inputs, PyObject *pullback, PyObject *need);
int append_record(PyObject *tapes, PyObject *outputs, PyObject *edges, PyObject *pullback, PyObject *need);
int record_slopes(PyObject *typed, PyObject *result, PyObject *const *operands, Py_ssize_t count);
PyObject *wanted_by(PyObject *tape, PyObject *edges);
PyObject *pull_repeated(PyObject *pullback, PyObject *g, Pass *pass, PyObject **contributions);
int append_waiting(Pass *pass, PyObject *nodes); /* the sums that go along with the next launch */
