/* Flattens a graph into a key and its arguments. `flat.py` has the format. */
#include "warm.h"

static uint64_t visit;

static void put_item(Flat *flat, PyObject *item) {
    Operand *operand = (Operand *)item;
    if (operand->visit != visit) {
        operand->visit = visit;
        operand->number = PyList_GET_SIZE(flat->items);
        key.failed |= PyList_Append(flat->items, item) < 0;
    }
}

static void put_operands(Flat *flat, PyObject *const *operands, Py_ssize_t count) {
    put_word(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        put_item(flat, operands[i]);
        put_word(((Operand *)operands[i])->number);
    }
}

static bool is_procedure(Node *node) { return (PyObject *)Py_TYPE(node->op) == settings.Procedure; }

/* A procedure runs once, so its other results join the graph, wanted or not. */
static void add_siblings(Flat *flat, Node *procedure) {
    for (Link *link = procedure->readers; link; link = link->next) {
        if ((PyObject *)Py_TYPE(link->reader->op) == settings.Sibling) put_item(flat, (PyObject *)link->reader);
    }
}

static PyObject *op_of(PyObject *item) {
    if (Py_IS_TYPE(item, &NodeType)) return ((Node *)item)->op;
    if (Py_IS_TYPE(item, &ViewType)) return settings.VIEW;
    return Py_IS_TYPE(item, &TableType) ? settings.TABLE : settings.CONSTANT;
}

static void describe(Flat *flat, PyObject *item) {
    Operand *operand = (Operand *)item;
    put_address(op_of(item));
    put_address(operand->dtype);
    put_word(PyTuple_GET_SIZE(operand->shape));
    put_numbers(operand->shape);
    if (Py_IS_TYPE(item, &NodeType)) {
        Node *node = (Node *)item;
        if (is_procedure(node)) add_siblings(flat, node);
        put_operands(flat, PySequence_Fast_ITEMS(node->args), PyTuple_GET_SIZE(node->args));
    } else if (Py_IS_TYPE(item, &ConstantType)) {
        Constant *constant = (Constant *)item;
        key.failed |= PyList_Append(flat->values, constant->real) < 0;
        key.failed |= constant->imag && PyList_Append(flat->values, constant->imag) < 0;
        put_operands(flat, NULL, 0);
    } else {
        if (Py_IS_TYPE(item, &ViewType)) put_numbers(((View *)item)->strides), put_number(((View *)item)->offset);
        put_operands(flat, (PyObject *[]){(PyObject *)operand->base}, 1);
    }
}

/* Whether a node that was computed before, or is a reduction, may be wanted again outside this graph.
 * One that is computed for the third time lives on in its newer readers, as the start of a running sum does. */
static bool is_worth_storing(Node *node) {
    if (!is_pending(node) || (node->seen != epoch && !is_reduction(node->op)) || is_copy(node)) return false;
    bool wanted = node->owner != NULL, is_old = node->seen == epoch && node->seen_again;
    for (Link *link = node->readers; link && !wanted; link = link->next)
        wanted = link->reader->visit != visit || (is_old && !link->reader->seen_again);
    return wanted;
}

/* Fields of `Procedure` in `operations.py`. */
enum { ABSORBS_READER = 4, ABSORBS_SOURCE };

static bool has_field(Node *node, int field) { return is_procedure(node) && AT(node->op, field) != Py_None; }

static bool is_sure_to_be_stored(Node *node, Py_ssize_t roots) {
    if (node->number < roots || is_procedure(node)) return true;
    if (!is_reduction(node->op)) return false;
    return element_count(((Operand *)AT(node->args, 0))->shape) > FOLD_LIMIT * element_count(node->shape);
}

/* Whether anything will still lead to the node once the graph has run. It looks at so many `readers` at most. */
static bool outlives_graph(Node *node, Py_ssize_t roots, int *readers) {
    bool outlives = node->owner != NULL;
    for (Link *link = node->readers; link && !outlives; link = link->next) {
        Node *reader = link->reader;
        outlives = reader->visit != visit || --*readers < 0 ||
                   (!is_sure_to_be_stored(reader, roots) && outlives_graph(reader, roots, readers));
    }
    return outlives;
}

/* What lies between a procedure and a kernel that it absorbs is not stored unasked. If it were needed again,
 * the procedure would run twice, or in another way than before. */
static bool is_wanted(Node *node, Py_ssize_t roots) {
    int readers = 1024;
    bool is_between = has_field(node, ABSORBS_READER);
    for (Link *link = is_pending(node) ? node->readers : NULL; link && !is_between; link = link->next)
        is_between = link->reader->visit == visit && has_field(link->reader, ABSORBS_SOURCE);
    return is_between ? outlives_graph(node, roots, &readers) : is_worth_storing(node);
}

static void walk(Flat *flat, PyObject *const *nodes, Py_ssize_t count, Purpose purpose) {
    visit++;
    begin_key();
    put_address(flat->engine);
    put_word(purpose);
    Py_ssize_t most = index_of(settings.most_roots);
    for (Py_ssize_t i = 0; i < count && PyList_GET_SIZE(flat->items) < most; i++) {
        Node *node = (Node *)nodes[i];
        if (is_pending(node) && node->engine == flat->engine) put_item(flat, nodes[i]);
    }
    Py_ssize_t roots = PyList_GET_SIZE(flat->items);
    EACH(i, flat->items) describe(flat, PyList_GET_ITEM(flat->items, i)); /* it grows meanwhile */
    put_word(roots);
    EACH(i, flat->items) {
        PyObject *item = PyList_GET_ITEM(flat->items, i);
        if (i >= roots && Py_IS_TYPE(item, &NodeType) && is_wanted((Node *)item, roots)) put_word(i);
    }
}

PyObject *flatten(PyObject *const *nodes, Py_ssize_t count, Purpose purpose) {
    Node *first = NULL;
    for (Py_ssize_t i = count; i--;) {
        if (!has_type(nodes[i], &NodeType)) return NULL;
        if (is_pending((Node *)nodes[i])) first = (Node *)nodes[i];
    }
    if (!first) Py_RETURN_NONE;

    int collecting = PyGC_Disable(); /* a finalizer could let another thread start a walk */
    Flat *flat = (Flat *)PyType_GenericAlloc(&FlatType, 0);
    if (flat) {
        flat->engine = Py_NewRef(first->engine);
        flat->items = PyList_New(0);
        flat->values = PyList_New(0);
        if (flat->items && flat->values) walk(flat, nodes, count, purpose);
        if (!flat->items || !flat->values || key.failed) Py_CLEAR(flat);
    }
    if (collecting) PyGC_Enable();
    return (PyObject *)flat;
}

PyObject *key_of(Flat *flat) {
    int collecting = PyGC_Disable();
    OWNED PyObject *named = Py_BuildValue("[O]", flat->engine);
    EACH(i, flat->items) if (named && PyList_Append(named, op_of(AT(flat->items, i))) < 0) Py_CLEAR(named);
    if (collecting) PyGC_Enable();
    return named ? export_key(named) : NULL;
}

FUNCTION(flatten) {
    if (!TAKES(&PyList_Type)) return NULL;
    PyObject *flat = flatten(PySequence_Fast_ITEMS(args[0]), PyList_GET_SIZE(args[0]), FOR_VALUES);
    if (flat && flat != Py_None && !(((Flat *)flat)->key = key_of((Flat *)flat))) Py_CLEAR(flat);
    return flat;
}

PyTypeObject FlatType = {
    TYPE_HEAD(Flat),
    .tp_dealloc = free_with_members,
    .tp_members = (PyMemberDef[]){
        READABLE(Flat, engine), READABLE(Flat, key), READABLE(Flat, items), READABLE(Flat, values), {0},
    },
};
