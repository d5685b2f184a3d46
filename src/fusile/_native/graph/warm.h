/* The warm path of an array program: add a node, walk the graph for a key, replay its plan.
 *
 * This is here because in Python it cost several times the launch itself. It makes no decisions and
 * raises no errors of its own: anything unusual goes to a Python function of the state that it was given.
 * The GIL guards all of it. The graph has no cycles, so the garbage collector never sees it. */
#pragma once

#include "../runtime/core.h"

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
    PyObject *owner; /* the user's array, borrowed; it clears this when it goes */
    Link *readers, *links, inline_links[INLINE_LINKS];
    Link as_orphan, as_written; /* among all orphans, and all nodes that have been written in place */
    PyObject *first_mark;       /* that of its memory before those writes */
    double credit;              /* see `orphans.c` */
    Py_ssize_t author;          /* the task whose checks it would run: 0 if it has none, -1 for several tasks */
    Py_ssize_t link_count;
    Py_ssize_t weight; /* the items below it, counting shared ones many times, and the bytes that they hold */
    Py_ssize_t nbytes; /* once it is stored */
    unsigned seen;     /* the epoch in which a kernel last computed it without storing it */
    char slicings;     /* how many graphs have read it from an offset, while it was pending */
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
    PyObject *dtype, *shape, *tapes;
} Variable;

/* A graph as a key, and the arguments that a plan for that key takes. */
typedef struct {
    PyObject_HEAD
    PyObject *engine, *key, *items, *values;
    char launched; /* every step of a plan has been */
} Flat;

extern PyTypeObject NodeType, ViewType, TableType, ConstantType, FlatType, HandleType, ApplyType, VariableType,
    SlopesType;

/* It moves on when a plan fails, which forgets what that plan was to compute. */
extern unsigned epoch;

/* A weight above this prompts an exact count of the graph. */
#define HEAVY 320

/* Pending work runs early to free orphans only past this many bytes, and this many times what it will take. */
#define MOST_ORPHAN_BYTES (64 << 20)
#define ORPHAN_RATIO 3

/* The low bits of a view's offset decide alignment and stay in a key. The rest is an argument. */
#define ALIGNMENT_BITS 15

#define ARRAY_TYPE ((PyTypeObject *)settings.Array)

static inline bool is_array(PyObject *object) { return Py_IS_TYPE(object, ARRAY_TYPE); }

static inline bool is_pending(const Node *node) { return node->memory == Py_None; }

/* The node that holds an operand's elements. A constant has none. */
static inline Node *source_of(PyObject *operand) {
    return Py_IS_TYPE(operand, &NodeType) ? (Node *)operand : ((Operand *)operand)->base;
}

Node *new_node(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape);
PyObject *new_pending(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape);
PyObject *new_view(Node *base, PyObject *shape, PyObject *strides, PyObject *offset);
PyObject *new_constant(PyObject *value, PyObject *dtype);
PyObject *own(PyObject *node, bool scalar);
PyObject *detached(Handle *x);
PyObject *save(PyObject *x);
PyObject *flatten(PyObject *nodes);
PyObject *replay(Flat *flat, PyObject *plan);
PyObject *record(PyObject *outputs, PyObject *inputs, PyObject *pullback, PyObject *need);
PyObject *wanted_by(PyObject *tape, PyObject *edges);
int record_slopes(PyObject *typed, PyObject *result, PyObject *const *operands, Py_ssize_t count);
int settle(Node *node, PyObject *memory);
void note_orphan(Node *node); /* if it is one */
void forget_orphan(Node *node);
int bound_orphans(void);
bool is_copy(const Node *node);
bool is_empty(PyObject *shape);
bool is_contiguous(const View *view);
FUNCTION(evaluate);
FUNCTION(window);
