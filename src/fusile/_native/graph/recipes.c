/* Repeats what a function did to the graph, with no Python. `_core/recipes.py` says what a recipe is. */
#include "warm.h"

/* The fields of `Repeated`, `Recipe`, `Script`, `Output` and `Backward` in `recipes.py` and `scripts.py`. */
enum { PLAIN_FUNCTION, CASES, LOCATES };
enum { SCRIPT, FORM, BACKWARD };
enum { SLOTS, INSTRUCTIONS, OUTPUTS };
enum { VALUE, OPERAND, MODE, IS_OPERAND };
enum { BACKWARD_SCRIPT, RESULT, CONTRIBUTIONS, RESIDUALS };

/* `scripts.Kind`. An instruction is its kind, the slot that it fills, and then these fields. */
enum {
    FILL,   /* a pattern of numbers and registers */
    NUMBER, /* register, dtype */
    VIEW,   /* slots of base, shape, strides, offset */
    TABLE,  /* slot of base */
    NODE,   /* op, dtype, slot of shape, slots of operands, whether it can fault */
    CALL,   /* dead slots, held slots, slots of operands, function, first arguments */
    LAUNCH, /* dead slots, held slots, slots of nodes, whether to look through copies */
    EFFECT, /* as CALL */
};

#define MOST_ARRAYS 64
#define LONGEST_STRING 64
#define MOST_WORDS 1024 /* of a key, which ends the walk through a list that holds itself */

/* ---- Describing a call ---- */

typedef struct {
    Handle *arrays[MOST_ARRAYS];
    Py_ssize_t count;
} Operands;

/* Whether an object never changes, so that its address says all about it. */
static bool is_constant(PyObject *x) {
    if (x == Py_None || x == Py_Ellipsis || PyBool_Check(x)) return true;
    if (PyType_Check(x)) return PyType_HasFeature((PyTypeObject *)x, Py_TPFLAGS_IMMUTABLETYPE);
    return PySet_Contains(settings.constant_types, (PyObject *)Py_TYPE(x)) > 0;
}

/* Adds an argument to the key, and its arrays to `found`. False for one that no recipe can stand for. */
static bool put_argument(Operands *found, PyObject *x) {
    put_address(Py_TYPE(x));
    if (is_array(x)) {
        if (found->count == MOST_ARRAYS) return false;
        found->arrays[found->count++] = (Handle *)x;
    } else if (PyLong_CheckExact(x)) {
        int overflow;
        put_word(PyLong_AsLongAndOverflow(x, &overflow));
        return !overflow;
    } else if (PyFloat_CheckExact(x)) {
        Py_ssize_t bits;
        memcpy(&bits, &((PyFloatObject *)x)->ob_fval, sizeof bits);
        put_word(bits);
    } else if (PyUnicode_CheckExact(x)) {
        Py_ssize_t length = PyUnicode_GET_LENGTH(x);
        if (length > LONGEST_STRING) return false;
        put_word(length);
        for (Py_ssize_t i = 0; i < length; i++) put_word(PyUnicode_READ_CHAR(x, i));
    } else if (PySlice_Check(x)) {
        return is_whole_slice((PySliceObject *)x);
    } else if (PyTuple_CheckExact(x) || PyList_CheckExact(x)) {
        put_word(PySequence_Fast_GET_SIZE(x));
        bool fits = PySequence_Fast_GET_SIZE(x) <= MOST_ARRAYS && key.structure.count < MOST_WORDS;
        EACH(i, x) fits = fits && put_argument(found, AT(x, i));
        return fits;
    } else {
        put_address(x);
        return is_constant(x);
    }
    return true;
}

static void put_layout(PyObject *value) {
    View *view = Py_IS_TYPE(value, &ViewType) ? (View *)value : NULL;
    put_word(view ? PyTuple_GET_SIZE(view->base->shape) : -1);
    if (view) put_numbers(view->strides), put_number(view->offset), put_numbers(view->base->shape);
}

/* The one tape that tracks any of the operands, None if there is none, or NULL if recipes cannot serve it. */
static PyObject *put_tracking(const Operands *operands) {
    PyObject *found = Py_None;
    for (Py_ssize_t i = 0; i < operands->count; i++) {
        PyObject *tape = only_tape(operands->arrays[i]);
        if (!tape || (tape != Py_None && found != Py_None && tape != found)) return NULL;
        put_word(tape != Py_None);
        if (tape != Py_None) found = tape;
    }
    /* A tape that lies outside a batch is better told of its wholes, which `bind` does. */
    for (Py_ssize_t i = 0; found != Py_None && i < operands->count; i++) {
        PyObject *batches = source_of(operands->arrays[i]->value)->batches;
        OWNED PyObject *around = batches ? PyObject_GetAttr(found, names.batches) : NULL;
        if (batches && (!around || PyObject_RichCompareBool(batches, around, Py_LE) != 1)) return NULL;
    }
    return found;
}

/* ---- Following a script ---- */

typedef struct {
    PyObject *engine, *registers, *slots; /* the last is a list */
    Pass *pass;                           /* if it is a pullback's */
} Following;

#define SLOT(number) PyList_GET_ITEM(following->slots, index_of(number))

static PyObject *gathered(Following *following, PyObject *numbers) {
    PyObject *values = PyTuple_New(PyTuple_GET_SIZE(numbers));
    if (!values) return NULL;
    EACH(i, numbers) PyTuple_SET_ITEM(values, i, Py_NewRef(SLOT(PyTuple_GET_ITEM(numbers, i))));
    PyObject_GC_UnTrack(values);
    return values;
}

static PyObject *make_node(Following *following, PyObject **field) {
    OWNED PyObject *args = gathered(following, field[3]);
    Node *node = args ? new_node(following->engine, field[0], args, field[1], SLOT(field[2])) : NULL;
    if (!node || field[4] != Py_True) return (PyObject *)node;
    OWNED PyObject *author = PyObject_CallNoArgs(settings.task_number);
    if (!author) return Py_DECREF(node), NULL;
    node->author = PyLong_AsSsize_t(author);
    return (PyObject *)node;
}

/* An array's node, or for a view that of a copy. */
static PyObject *node_of(PyObject *array) {
    PyObject *value = ((Handle *)array)->value;
    return Py_IS_TYPE(value, &NodeType) ? Py_NewRef(value) : copy_of(value);
}

/* It gets pending copies of its operands, which cost nothing, and which no tape tracks. */
static int call(Following *following, Py_ssize_t target, PyObject **field) {
    PyObject *operands = field[0], *first = field[2];
    OWNED PyObject *args = PyTuple_New(PyTuple_GET_SIZE(first) + PyTuple_GET_SIZE(operands));
    if (!args) return -1;
    EACH(i, args) {
        Py_ssize_t place = i - PyTuple_GET_SIZE(first);
        PyObject *arg = place < 0 ? Py_NewRef(AT(first, i)) : own(unbounded_copy_of(SLOT(AT(operands, place))), false);
        if (!arg) return -1;
        PyTuple_SET_ITEM(args, i, arg);
    }
    OWNED PyObject *made = PyObject_Call(field[1], args, NULL);
    if (!made) return -1;
    for (Py_ssize_t i = 0; i < (is_array(made) ? 1 : PyList_GET_SIZE(made)); i++) {
        PyObject *node = node_of(is_array(made) ? made : PyList_GET_ITEM(made, i));
        if (!node || PyList_SetItem(following->slots, target + i, node) < 0) return -1;
        if (((Node *)node)->engine != following->engine)
            return PyErr_Format(PyExc_AssertionError, "%R kept a stand-in", first), -1;
    }
    return 0;
}

static int perform(Following *following, PyObject **field) {
    commit();
    OWNED PyObject *operands = gathered(following, field[0]);
    OWNED PyObject *args = operands ? PySequence_Concat(field[2], operands) : NULL;
    return args ? status_of(PyObject_Call(field[1], args, NULL)) : -1;
}

static int launch(Following *following, PyObject **field) {
    OWNED PyObject *nodes = PyList_New(0);
    if (!nodes) return -1;
    EACH(i, field[0]) {
        PyObject *node = SLOT(AT(field[0], i));
        if ((field[1] == Py_True ? append_origin(nodes, node) : PyList_Append(nodes, node)) < 0) return -1;
    }
    return following->pass && append_waiting(following->pass, nodes) < 0 ? -1 : evaluate(nodes);
}

/* None stands for the array that the function would have had for each of these nodes. */
static void swap_owners(Following *following, PyObject *slots, PyObject *from, PyObject *to) {
    EACH(i, slots) {
        Node *node = (Node *)SLOT(AT(slots, i));
        if (node->owner == from) node->owner = to;
    }
}

/* An instruction that may launch. It must find the graph as the function would have left it: holding what it has
 * a use for, and no more. */
static int obey_launching(Following *following, long kind, Py_ssize_t target, PyObject **field) {
    EACH(i, field[0]) PyList_SetItem(following->slots, INDEX_AT(field[0], i), Py_NewRef(Py_None));
    swap_owners(following, field[1], NULL, Py_None);
    int status = kind == CALL     ? call(following, target, field + 2)
                 : kind == LAUNCH ? launch(following, field + 2)
                                  : perform(following, field + 2);
    swap_owners(following, field[1], Py_None, NULL);
    return status;
}

static int obey(Following *following, PyObject *instruction) {
    PyObject **field = &PyTuple_GET_ITEM(instruction, 2), *made;
    Py_ssize_t kind = INDEX_AT(instruction, 0), target = INDEX_AT(instruction, 1);
    if (kind == NODE) {
        made = make_node(following, field);
    } else if (kind == VIEW) {
        made = new_view((Node *)SLOT(field[0]), SLOT(field[1]), SLOT(field[2]), SLOT(field[3]));
    } else if (kind == TABLE) {
        if (evaluate_one((Node *)SLOT(field[0])) < 0) return -1;
        made = PyObject_CallOneArg((PyObject *)&TableType, SLOT(field[0]));
    } else if (kind == FILL || kind == NUMBER) {
        made = filled_in(following->registers, field[0]);
        if (made && kind == NUMBER) Py_SETREF(made, new_constant(made, field[1]));
    } else {
        return obey_launching(following, kind, target, field);
    }
    return made ? PyList_SetItem(following->slots, target, made) : -1;
}

static PyObject *array_for(Following *following, PyObject *output, const Operands *operands) {
    PyObject *value = SLOT(AT(output, VALUE)), *mode = AT(output, MODE);
    Handle *operand = AT(output, OPERAND) == Py_None ? NULL : operands->arrays[INDEX_AT(output, OPERAND)];
    if (operand && AT(output, IS_OPERAND) == Py_True) return Py_NewRef(operand);
    if (operand) return shown_by(operand, Py_NewRef(value), mode);
    Node *node = source_of(value);
    bool is_view = (PyObject *)node != value;
    OWNED PyObject *owner = Py_XNewRef(node->owner);
    if (!owner && !(owner = new_array(Py_NewRef(node), NULL, is_view ? settings.WRITABLE : mode))) return NULL;
    return is_view ? shown_by((Handle *)owner, Py_NewRef(value), mode) : Py_NewRef(owner);
}

/* Gives the outputs as a list. The first slots have been filled. */
static PyObject *follow(Following *following, PyObject *script, const Operands *operands) {
    PyObject *outputs = AT(script, OUTPUTS);
    EACH(i, AT(script, INSTRUCTIONS)) if (obey(following, AT(AT(script, INSTRUCTIONS), i)) < 0) return NULL;
    PyObject *arrays = PyList_New(PyTuple_GET_SIZE(outputs));
    for (Py_ssize_t i = 0; arrays && i < PyTuple_GET_SIZE(outputs); i++) {
        PyList_SET_ITEM(arrays, i, array_for(following, AT(outputs, i), operands));
        if (!PyList_GET_ITEM(arrays, i)) Py_CLEAR(arrays);
    }
    return arrays;
}

/* A graph is cut only where a recipe ends, so each layer of a model is cut in the same places. */
static int bound_all(PyObject *values) {
    EACH(i, values) {
        Node *node = source_of(is_array(AT(values, i)) ? ((Handle *)AT(values, i))->value : AT(values, i));
        if (is_pending(node) && bound(node) < 0) return -1;
    }
    return 0;
}

static PyObject *fresh_slots(PyObject *script) { return PyList_GetSlice(AT(script, SLOTS), 0, PY_SSIZE_T_MAX); }

/* ---- The pullback of a whole recipe ---- */

typedef struct {
    PyObject_HEAD
    PyObject *backward, *registers, *residuals;
} Repeated;

PyTypeObject RepeatedType = {
    TYPE_HEAD(Repeated),
    .tp_dealloc = free_with_members,
    .tp_members = (PyMemberDef[]){
        READABLE(Repeated, backward), READABLE(Repeated, registers), READABLE(Repeated, residuals), {0},
    },
};

static PyObject *pull_locked(Repeated *self, PyObject *g, Pass *pass) {
    PyObject *script = AT(self->backward, BACKWARD_SCRIPT), *node = node_of(g);
    OWNED PyObject *slots = node ? fresh_slots(script) : NULL;
    if (!slots) return Py_XDECREF(node), NULL;
    PyList_SetItem(slots, 0, node);
    EACH(i, self->residuals) PyList_SetItem(slots, 1 + i, Py_NewRef(AT(self->residuals, i)));
    Py_CLEAR(self->residuals); /* so that each is freed after its last use */
    Following following = {((Node *)node)->engine, self->registers, slots, pass};
    PyObject *pulled = follow(&following, script, NULL);
    Py_CLEAR(slots);
    if (pulled && bound_all(pulled) < 0) Py_CLEAR(pulled);
    return pulled;
}

PyObject *pull_repeated(PyObject *pullback, PyObject *g, Pass *pass, PyObject **contributions) {
    Repeated *self = (Repeated *)pullback;
    if (!self->residuals) return PyErr_Format(PyExc_RuntimeError, "this tape can be walked only once");
    if (is_tracked(g))
        return PyErr_Format(PyExc_RuntimeError, "a gradient cannot be taken of one that another thread takes");
    if (lock_graph() < 0) return NULL;
    *contributions = AT(self->backward, CONTRIBUTIONS);
    OWNED PyObject *pulled = pull_locked(self, g, pass);
    return unlock_graph(pulled ? 0 : -1) < 0 ? NULL : Py_NewRef(pulled);
}

static PyObject *edges_of(Following *following, PyObject *patterns, const Operands *operands) {
    PyObject *edges = PyList_New(PyTuple_GET_SIZE(patterns));
    for (Py_ssize_t i = 0; edges && i < PyList_GET_SIZE(edges); i++) {
        PyObject *variable = owner_of(operands->arrays[INDEX_AT(AT(patterns, i), 0)])->variable;
        OWNED PyObject *place = filled_in(following->registers, AT(AT(patterns, i), 1));
        PyList_SET_ITEM(edges, i, place ? PyTuple_Pack(2, variable, place) : NULL);
        if (!PyList_GET_ITEM(edges, i)) Py_CLEAR(edges);
    }
    return edges;
}

/* Gives the residuals. */
static PyObject *record_repeated(Following *following, PyObject *backward, PyObject *arrays, const Operands *operands,
                                 PyObject *tape) {
    OWNED PyObject *pullback = PyType_GenericAlloc(&RepeatedType, 0);
    OWNED PyObject *edges = pullback ? edges_of(following, AT(backward, CONTRIBUTIONS), operands) : NULL;
    OWNED PyObject *tapes = edges ? Py_BuildValue("[O]", tape) : NULL;
    Repeated *self = (Repeated *)pullback;
    if (!tapes || !(self->residuals = gathered(following, AT(backward, RESIDUALS)))) return NULL;
    self->backward = Py_NewRef(backward);
    self->registers = Py_NewRef(following->registers);
    PyObject *result = (PyObject *)owner_of((Handle *)AT(arrays, INDEX_AT(backward, RESULT)));
    return append_record(tapes, result, edges, pullback, Py_None) < 0 ? NULL : Py_NewRef(self->residuals);
}

/* ---- A call ---- */

/* Each operand fills three slots: its value, the node behind that, and its shape. Then come their origins. */
static PyObject *repeat(Found found, const Operands *operands, PyObject *origins, PyObject *tape) {
    PyObject *script = AT(found.result, SCRIPT), *backward = AT(found.result, BACKWARD), *form = AT(found.result, FORM);
    OWNED PyObject *slots = fresh_slots(script);
    if (!slots) return NULL;
    for (Py_ssize_t i = 0; i < (origins ? 2 : 1) * operands->count; i++) {
        PyObject *value = i < operands->count ? operands->arrays[i]->value : AT(origins, i - operands->count);
        PyObject *parts[] = {value, (PyObject *)source_of(value), ((Operand *)value)->shape};
        for (int k = 0; k < 3; k++) PyList_SetItem(slots, 3 * i + k, Py_NewRef(parts[k]));
    }
    Following following = {engine_of(operands->arrays[0]), found.registers, slots};
    OWNED PyObject *arrays = follow(&following, script, operands);
    OWNED PyObject *residuals = NULL;
    if (backward != Py_None) commit();
    if (arrays && backward != Py_None) residuals = record_repeated(&following, backward, arrays, operands, tape);
    Py_CLEAR(slots);
    if (PyErr_Occurred() || bound_all(arrays) < 0 || (residuals && bound_all(residuals) < 0)) return NULL;
    return form == Py_None ? Py_NewRef(AT(arrays, 0)) : PyObject_CallOneArg(form, arrays);
}

static PyObject *origins_among(PyObject *const *args, Py_ssize_t count) {
    PyObject *origins = PyList_New(0);
    for (Py_ssize_t i = 0; origins && i < count; i++) {
        if (!is_array(args[i])) continue;
        OWNED PyObject *found = origin(((Handle *)args[i])->value);
        if (!found || PyList_Append(origins, found) < 0) Py_CLEAR(origins);
    }
    return origins;
}

static int learn(PyObject *detail, PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject *origins,
                 PyObject *tape, Found *found) {
    OWNED PyObject *missing = export_key(Py_None);
    OWNED PyObject *given = missing ? PyList_New(count + (keywords ? PyTuple_GET_SIZE(keywords) : 0)) : NULL;
    if (!given) return -1;
    EACH(i, given) PyList_SET_ITEM(given, i, Py_NewRef(args[i]));
    PyObject *lesson[] = {detail, missing, given, keywords ? keywords : Py_None, origins ? origins : Py_None, tape};
    OWNED PyObject *made = call_unwatched(settings.learn, lesson, Py_ARRAY_LENGTH(lesson));
    return made ? open_case(made, missing, found) : -1;
}

typedef struct {
    PyObject *detail, *const *args, *keywords;
    Py_ssize_t count;
} Call;

static PyObject *repeat_locked(void *context) {
    const Call *call = context;
    PyObject *detail = call->detail, *const *args = call->args, *keywords = call->keywords;
    Py_ssize_t count = call->count;
    bool locates = AT(detail, LOCATES) == Py_True;
    OWNED PyObject *origins = locates ? origins_among(args, count) : NULL, *tf32 = NULL;
    if ((locates && !origins) || PyContextVar_Get(settings.tf32, NULL, &tf32) < 0) return NULL;

    Operands operands;
    operands.count = 0;
    begin_key();
    put_word(count);
    put_address(tf32);
    for (Py_ssize_t i = 0; i < count + (keywords ? PyTuple_GET_SIZE(keywords) : 0); i++) {
        if (i >= count) put_address(AT(keywords, i - count));
        if (!put_argument(&operands, args[i])) return NULL;
    }
    PyObject *engine = operands.count ? engine_of(operands.arrays[0]) : NULL;
    if (!engine || log_of(engine) || (locates && PyList_GET_SIZE(origins) != operands.count)) return NULL;
    put_address(engine);
    for (Py_ssize_t i = 0; i < operands.count; i++) {
        Operand *value = (Operand *)operands.arrays[i]->value;
        if (source_of((PyObject *)value)->engine != engine || (locates && is_member((PyObject *)value))) return NULL;
        put_address(value->dtype);
        put_address(operands.arrays[i]->mode);
        put_word(PyTuple_GET_SIZE(value->shape));
        put_numbers(value->shape);
        put_layout((PyObject *)value);
        if (locates) put_layout(AT(origins, i));
    }
    OWNED PyObject *tape = Py_XNewRef(locates ? Py_None : put_tracking(&operands)); /* a lowering leaves no record */
    if (!tape) return NULL;

    Found found;
    int status = find_case(AT(detail, CASES), &found);
    if (status < 0 || (status == 0 && learn(detail, args, count, keywords, origins, tape, &found) < 0)) return NULL;
    OWNED PyObject *recipe = found.result, *registers = found.registers;
    return recipe == Py_None ? NULL : repeat(found, &operands, origins, tape);
}

/* The lock keeps writes from coming between finding an operand's origin and becoming its reader. */
WAY(repeat) { return with_graph_locked(repeat_locked, &(Call){detail, args, keywords, count}); }
