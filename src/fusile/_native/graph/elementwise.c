/* Elementwise ops on operands that need no preparing. */
#include "warm.h"

#define REMEMBERED 2048
#define SET_SIZE 4

/* What `elementwise.typed_for` has said of an op and its operands' types. The words are compared whole. */
typedef struct {
    struct Call {
        PyObject *op, *types[MOST_OPERANDS];
        double number; /* an operand that may simplify the op */
    } call;
    PyObject *typed, *inputs, *output; /* `typed` is None if Python must apply it */
    ScalarKernel kernel;
} Resolved;

static bool is_real(PyObject *x) { return PyFloat_CheckExact(x) || PyLong_CheckExact(x); }

static bool is_number(PyObject *x) { return is_real(x) || PyComplex_CheckExact(x); }

static bool is_weak(PyObject *x) { return is_array(x) ? ((Handle *)x)->mode == settings.WEAK : is_real(x); }

/* A small integer may simplify an op by its value, and any other only by the dtypes that hold it. */
static double class_of(long long number) {
    unsigned long long size = (unsigned long long)(number < 0 ? ~number : number);
    return size < 8 ? (double)number : copysign(80 - __builtin_clzll(size), (double)number);
}

static Resolved *remembered(const struct Call *call, PyObject *const *operands, Py_ssize_t count) {
    static Resolved table[REMEMBERED];
    uint64_t words[sizeof *call / 8], hash = 0;
    memcpy(words, call, sizeof words);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(words); i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * UINT64_C(0x9E3779B97F4A7C15);
    static unsigned misses; /* which take the places of a set in turn */
    uint64_t top = hash >> 32; /* only these bits depend on all the words */
    Resolved *set = &table[(top * (REMEMBERED / SET_SIZE) >> 32) * SET_SIZE];
    for (Resolved *entry = set; entry < set + SET_SIZE; entry++) {
        if (!memcmp(&entry->call, call, sizeof *call)) return entry;
    }

    PyObject *args[1 + MOST_OPERANDS] = {call->op};
    memcpy(args + 1, operands, (size_t)count * sizeof *args);
    OWNED PyObject *typed = call_unwatched(settings.typed_for, args, 1 + (size_t)count);
    OWNED PyObject *inputs = typed && typed != Py_None ? PyObject_GetAttr(typed, names.inputs) : NULL;
    OWNED PyObject *output = inputs ? PyObject_GetAttr(typed, names.output) : NULL;
    if (PyErr_Occurred()) return NULL;
    Resolved *entry = set;
    while (entry < set + SET_SIZE && entry->typed) entry++;
    if (entry == set + SET_SIZE) entry = set + misses++ % SET_SIZE;
    *entry = (Resolved){*call, typed, inputs, output}; /* ops, their typed forms and dtypes all live for ever */
    return entry;
}

/* Borrowed, since an op lives for ever. */
static PyObject *simplifying_types(PyObject *op) {
    static struct { PyObject *op, *types; } table[61];
    size_t place = (uintptr_t)op % Py_ARRAY_LENGTH(table);
    if (table[place].op == op) return table[place].types;
    OWNED PyObject *types = PyObject_GetAttr(op, names.simplifies);
    if (types) table[place].op = op, table[place].types = types;
    return types;
}

/* What tells arrays apart for promotion. Any two objects that are no dtypes serve for the weak ones. */
static PyObject *type_of(Handle *x) {
    return x->mode != settings.WEAK ? dtype_of(x) : dtype_of(x) == settings.float64 ? settings.WEAK : settings.SCALAR;
}

static Resolved *resolved(PyObject *op, PyObject *const *operands, Py_ssize_t count) {
    struct Call call = {op};
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *x = operands[i];
        call.types[i] = !is_array(x) ? (PyObject *)Py_TYPE(x) : type_of((Handle *)x);
        if (!is_real(x)) continue;
        PyObject *simplifies = simplifying_types(op);
        if (!simplifies) return NULL;
        EACH(k, simplifies) {
            if (AT(simplifies, k) != call.types[i]) continue;
            int overflow = 0;
            call.number =
                PyFloat_CheckExact(x) ? PyFloat_AS_DOUBLE(x) : class_of(PyLong_AsLongLongAndOverflow(x, &overflow));
            if (overflow || isnan(call.number)) return NULL;
        }
    }
    return remembered(&call, operands, count);
}

/* The shape that two broadcast to. NULL, with no error set, if they do not or are very large, or hold a `Size`. */
static PyObject *broadcast(PyObject *a, PyObject *b) {
    Py_ssize_t rank_a = PyTuple_GET_SIZE(a), rank_b = PyTuple_GET_SIZE(b), rank = Py_MAX(rank_a, rank_b);
    if (a == b || !rank_b) return Py_NewRef(a);
    if (rank > MOST_AXES) return NULL;
    PyObject *extents[MOST_AXES];
    bool a_covers = rank_a == rank, b_covers = rank_b == rank;
    double size = 1;
    for (Py_ssize_t back = 1; back <= rank; back++) {
        PyObject *x = back <= rank_a ? AT(a, rank_a - back) : NULL, *y = back <= rank_b ? AT(b, rank_b - back) : NULL;
        if ((x && !PyLong_CheckExact(x)) || (y && !PyLong_CheckExact(y))) return NULL;
        Py_ssize_t m = x ? index_of(x) : 1, n = y ? index_of(y) : 1;
        if (m != n && m != 1 && n != 1) return NULL;
        a_covers &= m == n || n == 1;
        b_covers &= m == n || m == 1;
        extents[rank - back] = m == 1 && y ? y : x;
        size *= (double)Py_MAX(m, n);
    }
    if (a_covers || b_covers) return Py_NewRef(a_covers ? a : b);
    PyObject *shape = size < 1e15 ? PyTuple_New(rank) : NULL;
    if (shape) EACH(i, shape) PyTuple_SET_ITEM(shape, i, Py_NewRef(extents[i]));
    return shape;
}

bool broadcasts_to(PyObject *shape, PyObject *target) {
    OWNED PyObject *both = broadcast(target, shape);
    return both == target;
}

static PyObject *default_engine(void) {
    OWNED PyObject *engine = PyObject_CallOneArg(settings.default_engine, Py_None);
    return engine; /* a device keeps it for ever */
}

/* An untracked 0-d array that is filled with a number travels as that number does, and is never stored. */
static PyObject *as_operand(PyObject *x, PyObject *dtype, bool tracked) {
    if (!is_array(x)) return is_number(x) ? new_constant(x, dtype) : constant_from_scalar(x, dtype);
    Operand *value = (Operand *)((Handle *)x)->value;
    PyObject *constant =
        tracked || PyTuple_GET_SIZE(value->shape) || value->dtype != dtype ? NULL : filling_of((PyObject *)value);
    return Py_NewRef(constant ? constant : (PyObject *)value);
}

static PyObject *array_of(PyObject *node, bool stays_weak) {
    stays_weak &= node && (((Node *)node)->dtype == settings.float64 || ((Node *)node)->dtype == settings.int64);
    return stays_weak ? new_array(node, NULL, settings.WEAK) : own(node, true);
}

/* Python's operators make a weak number of weak operands. NumPy's functions do not. */
static PyObject *applied(PyObject *op, PyObject *const *args, Py_ssize_t count, bool is_operator) {
    PyObject *engine = NULL;
    OWNED PyObject *shape = NULL;
    bool tracked = false, has_scalars = false, stays_weak = is_operator;
    for (Py_ssize_t i = 0; i < count; i++) {
        stays_weak &= is_weak(args[i]);
        if (is_number(args[i])) continue;
        if (!is_array(args[i])) {
            if (!(has_scalars = dtype_of_scalar(args[i]))) return NULL;
            continue;
        }
        Handle *x = (Handle *)args[i];
        PyObject *place = engine_of(x), *own_shape = shape_of(x);
        Py_XSETREF(shape, shape ? broadcast(shape, own_shape) : Py_NewRef(own_shape));
        if ((engine && engine != place) || !shape) return NULL;
        engine = place;
        tracked |= may_be_tracked(x);
    }
    if (!count || count > MOST_OPERANDS || (tracked && has_scalars)) return NULL;
    if (!engine && !((engine = default_engine()) && (shape = PyTuple_New(0)))) return NULL;
    bool is_scalar = PyTuple_GET_SIZE(shape) == 0;
    if (is_scalar && count == 3) return NULL; /* `where` makes an array and not a scalar */
    Resolved *entry = resolved(op, args, count);
    if (!entry || entry->typed == Py_None) return NULL;

    bool is_computed = is_scalar && !tracked && entry->kernel.entry;
    Resolved found = *entry; /* any Python may put another op in its place */
    PyObject *node = is_computed ? computed_from(engine, args, found.inputs, found.output, found.kernel.entry) : NULL;
    if (node || (is_computed && PyErr_Occurred())) return array_of(node, stays_weak);
    OWNED PyObject *operands = PyTuple_New(PyTuple_GET_SIZE(found.inputs)); /* a simplified op takes the first alone */
    if (!operands) return NULL;
    EACH(i, operands) {
        PyTuple_SET_ITEM(operands, i, as_operand(args[i], AT(found.inputs, i), tracked));
        if (!PyTuple_GET_ITEM(operands, i)) return NULL;
    }
    if (is_scalar && !tracked) {
        node = computed_at_hand(engine, found.typed, operands, found.output, &found.kernel);
        if (!memcmp(&entry->call, &found.call, sizeof found.call)) entry->kernel = found.kernel;
        if (!node && PyErr_Occurred()) return NULL;
    }
    if (!node) node = new_pending(engine, found.typed, operands, found.output, shape);
    PyObject *result = array_of(node, stays_weak);
    if (result && tracked && record_slopes(found.typed, result, args, PyTuple_GET_SIZE(operands)) < 0) Py_CLEAR(result);
    return result;
}

WAY(apply) { return applied(detail, args, count, true); }

WAY(apply_named) { return applied(args[0], args + 1, count - 1, false); }

WAY(apply_own) {
    OWNED PyObject *op = PyObject_GetAttr(args[0], names._op);
    return op ? applied(op, args + 1, count - 1, false) : NULL;
}

WAY(apply_reflected) { return count == 2 ? way_apply(detail, (PyObject *[]){args[1], args[0]}, 2, NULL) : NULL; }

/* The context is an op, a target and an operand. */
static PyObject *apply_in_place_locked(void *context) {
    PyObject **args = context;
    Handle *target = (Handle *)args[1];
    OWNED PyObject *result = way_apply(args[0], args + 1, 2, NULL);
    Node *value = result ? (Node *)((Handle *)result)->value : NULL;
    if (!value || value->dtype != dtype_of(target)) return NULL;
    value->owner = NULL;
    OWNED PyObject *window = as_view(target->value);
    return window && write_window((View *)window, (PyObject *)value) == 0 ? Py_NewRef(target) : NULL;
}

/* Another thread's write between the reading and the writing would be lost, so the lock is held over both. */
WAY(apply_in_place) {
    Handle *target = (Handle *)args[0];
    if (count != 2 || !is_array(args[0])) return NULL;
    if (stands_for_scalar(target)) return way_apply(detail, args, count, NULL);
    bool is_wider = is_array(args[1]) && !broadcasts_to(shape_of((Handle *)args[1]), shape_of(target));
    if (is_wider || !is_plain_write(target, args[1])) return NULL;
    return with_graph_locked(apply_in_place_locked, (PyObject *[]){detail, args[0], args[1]});
}
