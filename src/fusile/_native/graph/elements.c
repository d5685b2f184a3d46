/* Single elements that the host has at hand. `_core/scalars.py` says what they are for. */
#include "warm.h"

/* In the order of `scalars.DTYPES`. */
#define ELEMENTS(X)                                                                                          \
    X(FLOAT64, double) X(FLOAT32, float) X(BOOL, uint8_t) X(INT64, int64_t) X(INT32, int32_t) X(INT16, int16_t) \
    X(INT8, int8_t) X(UINT8, uint8_t) X(UINT16, uint16_t) X(UINT32, uint32_t) X(UINT64, uint64_t)

#define NAME(kind, type) kind,
typedef enum { NO_KIND = -1, ELEMENTS(NAME) } Kind;

#define SIZE(kind, type) sizeof(type),
static const size_t sizes[] = {ELEMENTS(SIZE)};

#define MEMBER(kind, type) type as_##kind;
typedef union {
    ELEMENTS(MEMBER)
    _Alignas(64) char aligned; /* as a kernel's buffers are */
} Cell;

/* An op gets a kernel of its own once it has been applied to 0-d operands this many times. */
#define OFTEN 24

/* An array of which this many elements have been picked is taken to be in a loop. */
#define LOOP_PICKS 4

/* Copying a vector of up to this many elements, such as the edge of a grid, takes less time than a launch. */
#define SHORT_RUN 512

static Kind place_in(PyObject *tuple, PyObject *object) {
    for (Kind kind = 0; kind <= UINT64; kind++) {
        if (PyTuple_GET_ITEM(tuple, kind) == object) return kind;
    }
    return NO_KIND;
}

static bool is_integer(Kind kind) { return kind > BOOL; }

static Kind kind_of(PyObject *operand) { return place_in(settings.element_dtypes, ((Operand *)operand)->dtype); }

static Integer integer_at(const void *address, Kind kind) {
#define LOAD(each, type) if (kind == each) return (Integer) * (const type *)address;
    ELEMENTS(LOAD)
    return 0;
}

static PyObject *number_in(const Cell *cell, Kind kind) {
    if (kind <= FLOAT32) return PyFloat_FromDouble(kind == FLOAT64 ? cell->as_FLOAT64 : cell->as_FLOAT32);
    if (kind == BOOL) return PyBool_FromLong(cell->as_BOOL);
    return kind == UINT64 ? PyLong_FromUnsignedLongLong(cell->as_UINT64)
                          : PyLong_FromLongLong((int64_t)integer_at(cell, kind));
}

static void put_in(Cell *cell, Kind kind, PyObject *number) {
    if (kind == FLOAT64 && PyFloat_CheckExact(number)) return (void)(cell->as_FLOAT64 = PyFloat_AS_DOUBLE(number));
#define STORE(each, type)                                                                  \
    if (kind == each && each <= FLOAT32) cell->as_##each = (type)PyFloat_AsDouble(number); \
    if (kind == each && each > FLOAT32) cell->as_##each = (type)PyLong_AsUnsignedLongLongMask(number);
    ELEMENTS(STORE)
}

bool holds_integer(PyObject *dtype, PyObject *number) {
    Kind kind = place_in(settings.element_dtypes, dtype);
    if (!is_integer(kind)) return kind == BOOL && PyBool_Check(number);
    int overflow = 1;
    long long whole = PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : 0;
    Cell cell;
    if (!overflow) put_in(&cell, kind, number);
    return !overflow && integer_at(&cell, kind) == whole;
}

PyObject *dtype_of_scalar(PyObject *x) {
    Kind kind = PyBool_Check(x) ? BOOL : place_in(settings.element_types, (PyObject *)Py_TYPE(x));
    return kind == NO_KIND ? NULL : PyTuple_GET_ITEM(settings.element_dtypes, kind);
}

bool is_numpy_integer(PyObject *x) { return place_in(settings.element_types, (PyObject *)Py_TYPE(x)) > BOOL; }

PyObject *constant_from_scalar(PyObject *x, PyObject *dtype) {
    Kind kind = place_in(settings.element_dtypes, dtype_of_scalar(x));
    OWNED PyObject *number = kind <= FLOAT32 ? PyNumber_Float(x)
                             : kind == BOOL  ? PyBool_FromLong(PyObject_IsTrue(x))
                                             : PyNumber_Index(x);
    return number ? new_constant(number, dtype) : NULL;
}

/* ---- Finding elements ---- */

PyObject *filling_of(PyObject *value) {
    Node *node = source_of(value);
    if ((PyObject *)Py_TYPE(node->op) != settings.Cast || is_recording() || log_of(node->engine)) return NULL;
    PyObject *arg = PyTuple_GET_ITEM(node->args, 0);
    return Py_IS_TYPE(arg, &ConstantType) && ((Operand *)arg)->dtype == node->dtype ? arg : NULL;
}

/* Whether the host may do this engine's work itself: they share their memory, and nobody is counting launches. */
bool is_host(PyObject *engine) {
    Core *core = (Core *)engine;
    return core->lane_count && core->lanes[0]->queue->has_run_all && !diversions && !is_recording() && !is_twinning();
}

/* Where a stored value begins, if the host can use it now. It is good until any Python runs. */
static char *address_of(PyObject *value, Kind kind, bool writes) {
    Node *node = source_of(value);
    if (node->exposed || !is_at_rest(node->memory, writes)) return NULL;
    Py_ssize_t offset = Py_IS_TYPE(value, &ViewType) ? index_of(((View *)value)->offset) : 0;
    return (char *)((Memory *)node->memory)->block->address + (size_t)offset * sizes[kind];
}

static bool load_in_place(PyObject *operand, Kind kind, Cell *cell) {
    PyObject *constant = Py_IS_TYPE(operand, &ConstantType) ? operand : filling_of(operand);
    char *address = constant ? NULL : address_of(operand, kind, false);
    if (constant) put_in(cell, kind, ((Constant *)constant)->real);
    if (address) memcpy(cell, address, sizes[kind]);
    return constant || address;
}

/* Returns 1 if the 0-d operand is at hand, 0 if not, and -1 on an error. */
static int load(PyObject *operand, Kind kind, Cell *cell) {
    if (kind == NO_KIND) return 0;
    if (load_in_place(operand, kind, cell)) return 1;
    if (!is_copy(source_of(operand))) return 0;
    if (lock_graph() < 0) return -1; /* nobody may write to the source of the copy meanwhile */
    OWNED PyObject *source = origin(operand);
    bool found = source && load_in_place(source, kind, cell);
    return unlock_graph(source ? 0 : -1) < 0 ? -1 : found;
}

/* It waits for an element that is held up by a compilation. Left pending, that would make its reader a new
 * kernel, whose compilation would hold up the next element. */
static int load_in_loop(PyObject *operand, Kind kind, Cell *cell) {
    int status = load(operand, kind, cell);
    Node *node = source_of(operand);
    if (status || kind == NO_KIND || is_pending(node) || !((Core *)node->engine)->diverted) return status;
    return status_of(PyObject_CallOneArg(settings.catch_up, node->engine)) < 0 ? -1 : load(operand, kind, cell);
}

/* Nodes that nothing holds any more, each with its constant. */
static Spares spare_elements[UINT64 + 1];

bool keep_element(Node *node) {
    bool is_alone =
        node->is_element && Py_REFCNT(node) == 1 && Py_REFCNT(node->args) == 1 && Py_REFCNT(AT(node->args, 0)) == 1;
    bool is_known =
        node->weak_references || node->as_written.previous || node->recorded || node->exposed || node->author;
    return is_alone && !is_known && !PyTuple_GET_SIZE(node->shape) &&
           keep_spare(&spare_elements[kind_of((PyObject *)node)], node);
}

static PyObject *refilled(Node *node, PyObject *engine, const Cell *cell, Kind kind) {
    Constant *constant = (Constant *)PyTuple_GET_ITEM(node->args, 0);
    if (kind == FLOAT64 && Py_REFCNT(constant->real) == 1)
        ((PyFloatObject *)constant->real)->ob_fval = cell->as_FLOAT64;
    else Py_SETREF(constant->real, number_in(cell, kind));
    Py_SETREF(node->engine, Py_NewRef(engine));
    node->birth = ++births;
    node->seen = node->seen_again = node->picks = 0;
    return constant->real ? (PyObject *)node : (Py_DECREF(node), NULL);
}

/* A node that is filled with the element. A float32 NaN gets none, since a Python float may change its bits. */
static PyObject *node_with(PyObject *engine, const Cell *cell, Kind kind) {
    if (kind == FLOAT32 && isnan(cell->as_FLOAT32)) return NULL;
    Node *node = take_spare(&spare_elements[kind]);
    if (node) return refilled(node, engine, cell, kind);
    PyObject *dtype = PyTuple_GET_ITEM(settings.element_dtypes, kind);
    OWNED PyObject *number = number_in(cell, kind), *constant = number ? new_constant(number, dtype) : NULL;
    OWNED PyObject *args = constant ? PyTuple_Pack(1, constant) : NULL, *copy = args ? copying(dtype) : NULL;
    node = copy ? new_node(engine, copy, args, dtype, ((Operand *)constant)->shape) : NULL;
    if (node) node->is_element = true;
    return (PyObject *)node;
}

/* As `address_of`, for the element that one `int` in range for each axis names. */
static char *address_at(PyObject *value, PyObject *index, Kind kind, bool writes) {
    PyObject *shape = ((Operand *)value)->shape;
    PyObject *strides = Py_IS_TYPE(value, &ViewType) ? ((View *)value)->strides : NULL;
    bool is_tuple = PyTuple_CheckExact(index);
    if (PyTuple_GET_SIZE(shape) != (is_tuple ? PyTuple_GET_SIZE(index) : 1) || !is_host(source_of(value)->engine))
        return NULL;
    Py_ssize_t offset = 0;
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape); axis++) {
        PyObject *part = is_tuple ? PyTuple_GET_ITEM(index, axis) : index;
        if (!PyLong_CheckExact(part)) return NULL;
        Py_ssize_t position = index_of(part), extent = INDEX_AT(shape, axis);
        if (position == -1 && PyErr_Occurred()) return PyErr_Clear(), NULL;
        if (position < -extent || position >= extent) return NULL;
        if (position < 0) position += extent;
        offset = strides ? offset + position * INDEX_AT(strides, axis) : offset * extent + position;
    }
    char *start = kind == NO_KIND ? NULL : address_of(value, kind, writes);
    return start ? start + offset * (Py_ssize_t)sizes[kind] : NULL;
}

static inline void copy_element(void *to, const void *from, Kind kind) {
#define COPY_ONE(each, type) if (kind == each) memcpy(to, from, sizeof(type));
    ELEMENTS(COPY_ONE)
}

PyObject *element_at_hand(PyObject *value, PyObject *index) {
    Cell cell;
    Kind kind = kind_of(value);
    Node *node = source_of(value);
    char *address = address_at(value, index, kind, false);
    if (!address) return NULL;
    node->picks = Py_MIN(node->picks + 1, LOOP_PICKS);
    copy_element(&cell, address, kind);
    return node_with(node->engine, &cell, kind);
}

/* A 0-d array as it is, or a Python number that `dtype` holds exactly. It runs no Python. */
static bool load_given(PyObject *x, PyObject *dtype, Cell *cell) {
    Kind kind = is_array(x) ? kind_of(((Handle *)x)->value) : place_in(settings.element_dtypes, dtype);
    if (is_array(x)) return kind != NO_KIND && load_in_place(((Handle *)x)->value, kind, cell);
    bool is_exact = kind == FLOAT64 ? PyFloat_CheckExact(x) || holds_integer(AT(settings.element_dtypes, INT32), x)
                                    : holds_integer(dtype, x);
    if (is_exact) put_in(cell, kind, x);
    return is_exact;
}

PyObject *snapshot_at_hand(PyObject *value) {
    Cell cell;
    Kind kind = kind_of(value);
    Node *node = source_of(value);
    if (!is_host(node->engine)) return NULL;
    node->picks = Py_MIN(node->picks + 1, LOOP_PICKS);
    int status = (node->picks == LOOP_PICKS ? load_in_loop : load)(value, kind, &cell);
    return status > 0 ? node_with(node->engine, &cell, kind) : NULL;
}

PyObject *integer_at_hand(PyObject *value) {
    Cell cell;
    Kind kind = kind_of(value);
    Node *node = source_of(value);
    if (!is_integer(kind) || !is_host(node->engine)) return NULL;
    int status = load(value, kind, &cell);
    /* A launch for the number costs much less than one that must check it, and has often ended on returning. */
    if (status == 0 && is_pending(node) && !node->author && !node->whole)
        status = evaluate_one(node) < 0 ? -1 : load(value, kind, &cell);
    return status > 0 ? number_in(&cell, kind) : NULL;
}

/* ---- Writing and computing ---- */

/* The bytes from one element to the next, in a vector or in what broadcasts to one. */
static Py_ssize_t step_of(PyObject *value, Kind kind) {
    if (element_count(((Operand *)value)->shape) == 1) return 0;
    return (Py_IS_TYPE(value, &ViewType) ? INDEX_AT(((View *)value)->strides, 0) : 1) * (Py_ssize_t)sizes[kind];
}

static void copy_run(char *to, Py_ssize_t to_step, const char *from, Py_ssize_t from_step, Py_ssize_t count,
                     Kind kind) {
#define COPY(each, type)                                                                                               \
    if (kind == each)                                                                                                  \
        for (Py_ssize_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, sizeof(type));
    ELEMENTS(COPY)
}

static bool store_locked(View *target, PyObject *value, Kind kind, Py_ssize_t count) {
    OWNED PyObject *source = Py_IS_TYPE(value, &ConstantType) ? Py_NewRef(value) : origin(value);
    PyObject *constant = !source || Py_IS_TYPE(source, &ConstantType) ? source : filling_of(source);
    char *to = source && !target->base->readers ? address_of((PyObject *)target, kind, true) : NULL;
    char *from = to && !constant ? address_of(source, kind, false) : NULL;
    if (!to || !(constant || from)) return false;

    Cell cell;
    uint64_t run[SHORT_RUN]; /* the two windows may overlap */
    if (constant) put_in(&cell, kind, ((Constant *)constant)->real);
    else copy_run((char *)run, sizeof *run, from, step_of(source, kind), count, kind);
    from = constant ? (char *)&cell : (char *)run;
    copy_run(to, step_of((PyObject *)target, kind), from, constant ? 0 : sizeof *run, count, kind);
    return true;
}

int store_at_hand(View *target, PyObject *value) {
    Node *base = target->base;
    Kind kind = kind_of(value);
    if (PyTuple_GET_SIZE(target->shape) > 1 || ((Operand *)value)->dtype != target->dtype || kind == NO_KIND) return 0;
    Py_ssize_t count = is_host(base->engine) && !base->readers ? element_count(target->shape) : 0;
    if (count < 1 || count > SHORT_RUN) return 0;
    if (lock_graph() < 0) return -1; /* another thread may be between reading the array and writing it back */
    bool has_stored = store_locked(target, value, kind, count);
    return unlock_graph(has_stored ? note_write(base) : PyErr_Occurred() ? -1 : 0) < 0 ? -1 : has_stored;
}

/* No Python runs here, so a lock that is free need not be taken. */
int store_element(PyObject *target, PyObject *index, PyObject *x) {
    Cell cell;
    Kind kind = kind_of(target);
    Operand *value = is_array(x) ? (Operand *)((Handle *)x)->value : NULL;
    PyObject *dtype = ((Operand *)target)->dtype;
    if (source_of(target)->readers || is_held((Lock *)settings.lock)) return 0;
    if (value && (value->dtype != dtype || PyTuple_GET_SIZE(value->shape))) return 0;
    char *address = address_at(target, index, kind, true);
    if (!address || !load_given(x, dtype, &cell)) return 0;
    copy_element(address, &cell, kind);
    return note_write(source_of(target)) < 0 ? -1 : 1;
}

static PyObject *result_of(Entry entry, PyObject *engine, Cell *cells, Kind kind) {
    entry((void *[1 + MOST_OPERANDS]){cells, cells + 1, cells + 2, cells + 3}, (uint32_t[]){1, 1, 1, 1, 1, 1}, 0, 1);
    return node_with(engine, cells, kind);
}

PyObject *computed_from(PyObject *engine, PyObject *const *args, PyObject *inputs, PyObject *output, Entry entry) {
    Cell cells[1 + MOST_OPERANDS];
    if (!is_host(engine)) return NULL;
    EACH(i, inputs) if (!load_given(args[i], AT(inputs, i), &cells[1 + i])) return NULL;
    return result_of(entry, engine, cells, place_in(settings.element_dtypes, output));
}

/* A number that a kernel has computed in passing is a loop's state. Left pending, no later one would be at hand. */
static int store_if_seen(PyObject *operand) {
    Node *node = (Node *)operand;
    bool is_state = Py_IS_TYPE(operand, &NodeType) && node->seen == epoch && !node->author && !filling_of(operand);
    return is_state ? evaluate_one(node) : 0;
}

PyObject *computed_at_hand(PyObject *engine, PyObject *typed, PyObject *operands, PyObject *output,
                           ScalarKernel *kernel) {
    Cell cells[1 + MOST_OPERANDS];
    Kind kind = place_in(settings.element_dtypes, output);
    if (kind == NO_KIND || !is_host(engine) || (!kernel->entry && ++kernel->uses < OFTEN)) return NULL;
    EACH(i, operands) if (store_if_seen(AT(operands, i)) < 0) return NULL;
    EACH(i, operands) {
        if (load_in_loop(AT(operands, i), kind_of(AT(operands, i)), &cells[1 + i]) <= 0) return NULL;
    }
    if (!kernel->entry) {
        kernel->uses = 0;
        OWNED PyObject *address = PyObject_CallFunctionObjArgs(settings.scalar_entry, engine, typed, operands, NULL);
        if (!address || !(kernel->entry = (Entry)PyLong_AsVoidPtr(address))) return NULL;
    }
    return result_of(kernel->entry, engine, cells, kind);
}

/* ---- Reading ---- */

bool may_read_back(void) {
    OWNED PyObject *is_refused = NULL, *is_plain = PyObject_GetAttr(settings.jit_state, names.runs_plain);
    return is_plain == Py_False && PyContextVar_Get(settings.forbidden, NULL, &is_refused) == 0 &&
           is_refused == Py_False;
}

/* Where the value lies once it has been launched, if a wait for it would have nothing to do. */
static PyObject *launched(PyObject *value) {
    OWNED PyObject *source = origin(value);
    if (!source || evaluate_one(source_of(source)) < 0) return NULL;
    return is_readable(source_of(source)->memory) > 0 ? Py_NewRef(source) : NULL;
}

static int read_element(PyObject *value, Kind kind, Cell *cell) {
    if (filling_of(value))
        return load_in_place(value, kind, cell) ? has_nothing_to_raise((Core *)source_of(value)->engine) : 0;
    if (lock_graph() < 0) return -1;
    OWNED PyObject *source = launched(value);
    bool found = source && load_in_place(source, kind, cell);
    return unlock_graph(PyErr_Occurred() ? -1 : 0) < 0 ? -1 : found;
}

/* A 0-d array as a Python number. The detail is a conversion or None, and whether it must be an integer. */
WAY(read) {
    Handle *x = (Handle *)args[0];
    if (count != 1 || !is_array(args[0]) || may_be_tracked(x) || PyTuple_GET_SIZE(shape_of(x))) return NULL;
    Cell cell;
    Kind kind = kind_of(x->value);
    bool fits = AT(detail, 1) == Py_True ? is_integer(kind) : kind != NO_KIND;
    if (!fits || !is_host(engine_of(x)) || !may_read_back()) return NULL;
    OWNED PyObject *number = read_element(x->value, kind, &cell) > 0 ? number_in(&cell, kind) : NULL;
    return !number || AT(detail, 0) == Py_None ? Py_XNewRef(number) : PyObject_CallOneArg(AT(detail, 0), number);
}

static bool is_dense(PyObject *value) { return !Py_IS_TYPE(value, &ViewType) || is_contiguous((View *)value); }

FUNCTION(bytes_at_hand) {
    if (!TAKES(ARRAY_TYPE)) return NULL;
    PyObject *value = ((Handle *)args[0])->value;
    Kind kind = kind_of(value);
    if (kind == NO_KIND || !is_host(source_of(value)->engine) || !may_read_back()) Py_RETURN_NONE;
    if (lock_graph() < 0) return NULL;
    OWNED PyObject *source = origin(value);
    char *address =
        source && is_dense(source) && evaluate_one(source_of(source)) == 0 ? address_of(source, kind, false) : NULL;
    Py_ssize_t nbytes = element_count(((Operand *)value)->shape) * (Py_ssize_t)sizes[kind];
    OWNED PyObject *bytes = address ? PyBytes_FromStringAndSize(address, nbytes) : Py_NewRef(Py_None);
    return unlock_graph(PyErr_Occurred() ? -1 : 0) < 0 ? NULL : Py_NewRef(bytes);
}

static bool lie_within(PyObject *source, Kind kind, Py_ssize_t extent) {
    char *address = is_dense(source) ? address_of(source, kind, false) : NULL;
    for (Py_ssize_t left = element_count(((Operand *)source)->shape); address && left--; address += sizes[kind]) {
        Integer position = integer_at(address, kind);
        if (position < -extent || position >= extent) return false;
    }
    return address != NULL;
}

FUNCTION(checked_at_hand) {
    if (!TAKES(ARRAY_TYPE, ANYTHING)) return NULL;
    Handle *x = (Handle *)args[0];
    Kind kind = kind_of(x->value);
    if (!is_integer(kind) || !is_host(engine_of(x)) || !PyLong_CheckExact(args[1])) Py_RETURN_NONE;
    if (lock_graph() < 0) return NULL;
    OWNED PyObject *source = origin(x->value);
    OWNED PyObject *copy =
        source && lie_within(source, kind, PyLong_AsSsize_t(args[1])) ? detached(x) : Py_NewRef(Py_None);
    return unlock_graph(PyErr_Occurred() ? -1 : 0) < 0 ? NULL : Py_NewRef(copy);
}
