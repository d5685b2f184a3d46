/* Nodes, views, tables and constants. `graph.py` says what they mean. */
#include "warm.h"

#define MOST_OPS 8192

static Link *written;
static Spares spare_nodes, spare_views, spare_constants;
uint64_t births;

static inline void *zeroed(Spares *spares, PyTypeObject *type, size_t size) {
    PyObject *self = spares->count ? take_spare(spares) : PyObject_Malloc(size);
    return self ? PyObject_Init(memset(self, 0, size), type) : PyErr_NoMemory();
}

static inline void free_operand(Spares *spares, Operand *self) {
    Py_XDECREF(self->base);
    Py_DECREF(self->dtype);
    Py_DECREF(self->shape);
    if (!keep_spare(spares, self)) PyObject_Free(self);
}

static void forget_operands(Node *node) {
    for (Link *link = node->links; link < node->links + node->link_count; link++) detach(link);
    if (node->links != node->inline_links) PyMem_Free(node->links);
    node->links = node->inline_links;
    node->link_count = 0;
}

bool is_operand(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    return type == &ViewType || type == &ConstantType || type == &TableType || has_type(object, &NodeType);
}

static bool are_operands(PyObject *args) {
    if (!has_type(args, &PyTuple_Type)) return false;
    EACH(i, args) if (!is_operand(PyTuple_GET_ITEM(args, i))) return false;
    return true;
}

/* Unless it `reads`, the node is unknown to its operands, so that no write will run it. */
int define(Node *node, PyObject *op, PyObject *args, bool reads) {
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    Link *links = count > INLINE_LINKS ? PyMem_New(Link, (size_t)count) : node->inline_links;
    if (!links) return PyErr_NoMemory(), -1;

    forget_operands(node);
    node->links = links;
    node->weight = is_reduction(op) ? 2 * FOLD_LIMIT : steps_of(op);
    node->author = node->is_element = 0;
    node->uncounted = is_reduction(op) ? HEAVY : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Node *source = source_of(PyTuple_GET_ITEM(args, i));
        node->weight += !source ? 1 : source->exposed ? HEAVY : source->weight;
        int uncounted = !source ? 0 : source->exposed ? HEAVY : Py_MIN(source->uncounted + (int)steps_of(op), HEAVY);
        node->uncounted = Py_MAX(node->uncounted, uncounted);
        if (source && source->author && source->author != node->author)
            node->author = node->author ? -1 : source->author;
        if (!source || !reads) continue;
        attach(&links[node->link_count++], &source->readers, node);
    }
    node->weight = Py_MIN(node->weight, 2 * HEAVY);
    Py_XSETREF(node->op, Py_NewRef(op));
    Py_XSETREF(node->args, Py_NewRef(args)); /* last, since it may run finalizers */
    return 0;
}

int settle(Node *node, PyObject *memory) {
    bool is_real = Py_IS_TYPE(memory, &MemoryType); /* in a recording, it is not */
    OWNED PyObject *size = is_real ? NULL : PyObject_GetAttr(memory, names.nbytes);
    if (!is_real && !size) return -1;
    forget_orphan(node);
    node->nbytes = is_real ? ((Memory *)memory)->nbytes : index_of(size);
    Py_SETREF(node->memory, Py_NewRef(memory));
    OWNED PyObject *nothing = PyTuple_New(0);
    int status = define(node, settings.STORED, nothing, false);
    node->weight = 1 + node->nbytes / WEIGHT_BYTES;
    node->uncounted = node->weight > 1 ? HEAVY : 0;
    note_orphan(node);
    return status;
}

/* Keys hold the addresses of ops, so equal ones must be one object. */
PyObject *interned(PyObject *op) {
    static PyObject *ops;
    if (Py_TYPE(op)->tp_hash == PyBaseObject_Type.tp_hash) return Py_NewRef(op);
    if (!ops || PyDict_GET_SIZE(ops) >= MOST_OPS) Py_XSETREF(ops, PyDict_New());
    OWNED PyObject *table = Py_XNewRef(ops);
    return table ? Py_XNewRef(PyDict_SetDefault(table, op, op)) : NULL;
}

static bool reads_member(PyObject *args) {
    EACH(i, args) if (is_member(PyTuple_GET_ITEM(args, i))) return true;
    return false;
}

/* A member is never a reader, so that no plan can meet one. */
static int define_new(Node *node, PyObject *op, PyObject *args) {
    if (!are_operands(args)) return -1;
    if (reads_member(args)) {
        OWNED PyObject *nothing = PyTuple_New(0);
        if (define(node, settings.MEMBER, nothing, false) < 0) return -1;
        if (is_empty(node->shape)) return 0; /* it is about to be settled */
        return make_member(node, op, args);
    }
    if (define(node, op, args, true) < 0) return -1;
    bool may_need_twin = is_twinning() && !log_of(node->engine);
    return may_need_twin ? status_of(PyObject_CallOneArg(settings.make_twin, (PyObject *)node)) : 0;
}

Node *new_node(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape) {
    if (!has_type(engine, &CoreType) || !has_type(shape, &PyTuple_Type)) return NULL;
    Node *node = zeroed(&spare_nodes, &NodeType, sizeof(Node));
    if (!node) return NULL;
    node->birth = ++births;
    node->engine = Py_NewRef(engine);
    node->dtype = Py_NewRef(dtype);
    node->shape = Py_NewRef(shape);
    node->memory = Py_NewRef(Py_None);
    node->links = node->inline_links;
    int status = log_of(engine)   ? PyList_Append(log_of(engine), (PyObject *)node)
                 : is_recording() ? status_of(PyObject_CallFunctionObjArgs(settings.note_birth, node, args, NULL))
                                  : 0;
    if (status < 0 || define_new(node, op, args) < 0) Py_CLEAR(node);
    return node;
}

int check_dtype(PyObject *engine, PyObject *dtype) {
    static PyObject *last_able; /* a device keeps its engine for ever */
    if (engine == last_able || (dtype != settings.float64 && dtype != settings.complex128)) return 0;
    OWNED PyObject *limits = PyObject_GetAttr(engine, names.limits);
    OWNED PyObject *able = limits ? PyObject_GetAttr(limits, names.float64) : NULL;
    if (!able) return -1;
    if (able == Py_True && !log_of(engine)) last_able = engine;
    return able == Py_True ? 0 : status_of(PyObject_CallFunctionObjArgs(settings.check_dtype, engine, dtype, NULL));
}

PyObject *finished(PyObject *made) {
    Node *node = (Node *)made;
    int status = 0;
    if (node && is_empty(node->shape)) {
        OWNED PyObject *memory = PyObject_CallMethod(node->engine, "allocate", "i", 0);
        status = memory ? settle(node, memory) : -1;
    } else if (node && !log_of(node->engine)) {
        status = bound(node);
    }
    return status < 0 ? Py_DECREF(made), NULL : made;
}

PyObject *new_pending(PyObject *engine, PyObject *op, PyObject *args, PyObject *dtype, PyObject *shape) {
    return check_dtype(engine, dtype) < 0 ? NULL : finished((PyObject *)new_node(engine, op, args, dtype, shape));
}

FUNCTION(pending) {
    OWNED PyObject *op = TAKES(&CoreType, ANYTHING, ANYTHING, ANYTHING, ANYTHING) ? interned(args[1]) : NULL;
    return op ? new_pending(args[0], op, args[2], args[3], args[4]) : NULL;
}

bool is_copy(const Node *node) {
    if ((PyObject *)Py_TYPE(node->op) != settings.Cast || PyTuple_GET_SIZE(node->args) != 1) return false;
    PyObject *arg = PyTuple_GET_ITEM(node->args, 0);
    return source_of(arg) && ((Operand *)arg)->dtype == node->dtype;
}

FUNCTION(is_copy) { return TAKES(&NodeType) ? PyBool_FromLong(is_copy((Node *)args[0])) : NULL; }

bool is_empty(PyObject *shape) {
    EACH(axis, shape) {
        PyObject *extent = AT(shape, axis);
        if (PyLong_CheckExact(extent) ? !index_of(extent) : PyObject_Not(extent) == 1) return true;
    }
    return false;
}

bool is_same_shape(PyObject *a, PyObject *b) { return PyObject_RichCompareBool(a, b, Py_EQ) == 1; }

Py_ssize_t element_count(PyObject *shape) {
    Py_ssize_t count = 1;
    EACH(axis, shape) count *= value_of(AT(shape, axis));
    return count;
}

PyObject *copying(PyObject *dtype) {
    static PyObject *last_dtype, *last; /* both live for ever */
    PyObject *op = dtype == last_dtype ? Py_NewRef(last) : PyObject_CallOneArg(settings.cast, dtype);
    if (op) last_dtype = dtype, last = op;
    return op;
}

bool is_contiguous(const View *view) {
    Py_ssize_t step = 1;
    for (Py_ssize_t axis = PyTuple_GET_SIZE(view->shape); axis--; step *= INDEX_AT(view->shape, axis)) {
        if (INDEX_AT(view->shape, axis) != 1 && INDEX_AT(view->strides, axis) != step) return false;
    }
    return true;
}

/* ---- The types ---- */

static void node_dealloc(Node *self) {
    forget_orphan(self);
    forget_operands(self);
    if (self->as_written.previous) detach(&self->as_written); /* before anything that runs Python */
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->engine);
    Py_XDECREF(self->op);
    Py_XDECREF(self->args);
    Py_DECREF(self->memory);
    Py_XDECREF(self->first_mark);
    Py_XDECREF(self->batches);
    Py_XDECREF(self->whole);
    free_operand(&spare_nodes, (Operand *)self);
}

static PyObject *node_call(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    OWNED PyObject *op = TAKES(ANYTHING, ANYTHING, ANYTHING, ANYTHING, ANYTHING) ? interned(args[1]) : NULL;
    return op ? (PyObject *)new_node(args[0], op, args[2], args[3], args[4]) : NULL;
}

static PyObject *node_define(Node *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(ANYTHING, ANYTHING, ANYTHING) || !are_operands(args[1])) return NULL;
    return define(self, args[0], args[1], args[2] == Py_True) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *node_settle(Node *self, PyObject *memory) {
    return settle(self, memory) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *node_disown(Node *self, PyObject *unused) {
    self->owner = NULL;
    Py_RETURN_NONE;
}

/* This thread may not write to nodes that were born before. */
static _Thread_local uint64_t oldest_writable;

FUNCTION(protect_older) {
    if (!TAKES(&PyLong_Type)) return NULL;
    uint64_t before = oldest_writable;
    oldest_writable = PyLong_AsUnsignedLongLongMask(args[0]);
    return PyLong_FromUnsignedLongLong(before);
}

static int count_write(Node *node) {
    node->writes++;
    if (node->birth >= oldest_writable) return 0;
    PyErr_SetString(PyExc_ValueError, "under fs.vmap, the body of fs.while_loop also runs for members that have ended, "
                                      "so it cannot write to an array from outside. Put that in the loop's value.");
    return -1;
}

int note_write(Node *node) {
    OWNED PyObject *mark = is_pending(node)                         ? Py_NewRef(Py_None)
                           : Py_IS_TYPE(node->memory, &MemoryType) ? Py_NewRef(((Memory *)node->memory)->mark)
                                                                    : PyObject_GetAttr(node->memory, names.mark);
    if (!mark || count_write(node) < 0) return -1;
    bool is_first = !node->as_written.previous;
    if (is_first) attach(&node->as_written, &written, node);
    /* With no mark left, whatever spoiled it at first has been overwritten. */
    if (is_first || mark == Py_None) Py_XSETREF(node->first_mark, Py_NewRef(mark));
    return 0;
}

static PyObject *node_note_write(Node *self, PyObject *unused) {
    return note_write(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *node_forget_writes(Node *self, PyObject *unused) {
    if (self->as_written.previous) detach(&self->as_written);
    Py_CLEAR(self->first_mark);
    Py_RETURN_NONE;
}

/* The graphs of its readers have grown, so the next node to read one must count it. */
static void weigh_down_readers(Node *node) {
    for (Link *link = node->readers; link; link = link->next) {
        if (link->reader->weight > HEAVY && link->reader->uncounted == HEAVY) continue;
        link->reader->weight = 2 * HEAVY, link->reader->uncounted = HEAVY;
        weigh_down_readers(link->reader);
    }
}

/* Makes it pending again. */
static int unsettle(Node *node, PyObject *op, PyObject *args) {
    forget_orphan(node);
    if (define(node, op, args, true) < 0) return -1;
    node->nbytes = node->seen = 0;
    weigh_down_readers(node);
    Py_SETREF(node->memory, Py_NewRef(Py_None));
    return status_of(node_forget_writes(node, NULL));
}

static PyObject *node_unsettle(Node *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(ANYTHING, ANYTHING) || !are_operands(args[1])) return NULL;
    return unsettle(self, args[0], args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

int become_member(Node *node, PyObject *batches, PyObject *whole) {
    OWNED PyObject *nothing = PyTuple_New(0);
    if (!nothing || count_write(node) < 0) return -1;
    Py_XSETREF(node->batches, Py_NewRef(batches));
    Py_XSETREF(node->whole, Py_NewRef(whole));
    return unsettle(node, settings.MEMBER, nothing);
}

static PyObject *node_become_member(Node *self, PyObject *const *args, Py_ssize_t count) {
    if (!TAKES(&PyFrozenSet_Type, &HandleType) || become_member(self, args[0], args[1]) < 0) return NULL;
    return Py_NewRef(Py_None);
}

FUNCTION(next_birth) { return PyLong_FromUnsignedLongLong(++births); }

/* The nodes of a list, oldest first. */
static PyObject *listed(Link **links) {
    PyObject *list = PyList_New(0);
    for (Link *link = *links; list && link; link = link->next) {
        if (PyList_Append(list, (PyObject *)link->reader) < 0) Py_CLEAR(list);
    }
    if (list) PyList_Reverse(list);
    return list;
}

FUNCTION(written_nodes) { return listed(&written); }

static PyObject *node_held(Node *self, void *unused) { return PyBool_FromLong(self->owner != NULL); }

static PyObject *node_readers(Node *self, void *unused) { return listed(&self->readers); }

PyTypeObject NodeType = {
    TYPE_HEAD(Node),
    .tp_dealloc = (destructor)node_dealloc,
    .tp_vectorcall = node_call,
    .tp_weaklistoffset = offsetof(Node, weak_references),
    .tp_members = (PyMemberDef[]){
        READABLE(Node, engine), READABLE(Node, op), READABLE(Node, args), READABLE(Node, dtype),
        READABLE(Node, shape), READABLE(Node, memory), READABLE(Node, first_mark), READABLE(Node, batches),
        READABLE(Node, whole),
        {"birth", T_ULONGLONG, offsetof(Node, birth), READONLY, NULL},
        {"writes", T_UINT, offsetof(Node, writes), READONLY, NULL},
        {"author", T_PYSSIZET, offsetof(Node, author), 0, NULL},
        {"seen", T_UINT, offsetof(Node, seen), 0, NULL},
        {"exposed", T_BOOL, offsetof(Node, exposed), 0, NULL},
        {"recorded", T_BOOL, offsetof(Node, recorded), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"held", (getter)node_held}, {"readers", (getter)node_readers}, {0}},
    .tp_methods = (PyMethodDef[]){
        {"define", (PyCFunction)(void (*)(void))node_define, METH_FASTCALL},
        {"unsettle", (PyCFunction)(void (*)(void))node_unsettle, METH_FASTCALL},
        {"become_member", (PyCFunction)(void (*)(void))node_become_member, METH_FASTCALL},
        {"settle", (PyCFunction)node_settle, METH_O},
        {"note_write", (PyCFunction)node_note_write, METH_NOARGS},
        {"forget_writes", (PyCFunction)node_forget_writes, METH_NOARGS},
        {"disown", (PyCFunction)node_disown, METH_NOARGS},
        {0},
    },
};

/* Fills in a blank one, which may be NULL after an error. */
static Operand *new_operand(Operand *self, Node *base, PyObject *dtype, PyObject *shape) {
    if (!self) return NULL;
    self->base = (Node *)Py_XNewRef(base);
    self->dtype = Py_NewRef(dtype);
    self->shape = shape ? Py_NewRef(shape) : PyTuple_New(0);
    return self;
}

PyObject *new_view(Node *base, PyObject *shape, PyObject *strides, PyObject *offset) {
    if (!has_type(shape, &PyTuple_Type) || !has_type(strides, &PyTuple_Type)) return NULL;
    if (PyTuple_GET_SIZE(shape) != PyTuple_GET_SIZE(strides))
        return PyErr_Format(PyExc_ValueError, "a view of shape %R cannot have strides %R", shape, strides);
    View *self = (View *)new_operand(zeroed(&spare_views, &ViewType, sizeof(View)), base, base->dtype, shape);
    if (!self) return NULL;
    self->strides = Py_NewRef(strides);
    self->offset = PyLong_CheckExact(offset) || is_size(offset) ? Py_NewRef(offset) : PyNumber_Index(offset);
    if (!self->offset) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *view_call(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    if (!TAKES(&NodeType, ANYTHING, ANYTHING, ANYTHING)) return NULL;
    return new_view((Node *)args[0], args[1], args[2], args[3]);
}

static void view_dealloc(View *self) {
    Py_DECREF(self->strides);
    Py_XDECREF(self->offset);
    free_operand(&spare_views, (Operand *)self);
}

static PyObject *view_engine(View *self, void *unused) { return Py_NewRef(self->base->engine); }

PyTypeObject ViewType = {
    TYPE_HEAD(View),
    .tp_dealloc = (destructor)view_dealloc,
    .tp_vectorcall = view_call,
    .tp_members = (PyMemberDef[]){
        READABLE(View, base), READABLE(View, dtype), READABLE(View, shape), READABLE(View, strides),
        READABLE(View, offset), {0},
    },
    .tp_getset = (PyGetSetDef[]){{"engine", (getter)view_engine}, {0}},
};

static PyObject *table_call(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    if (!TAKES(&NodeType)) return NULL;
    Node *base = (Node *)args[0];
    if (is_pending(base) && !base->whole && !log_of(base->engine))
        return PyErr_Format(PyExc_ValueError, "a table's node must be stored");
    return (PyObject *)new_operand((Operand *)PyType_GenericAlloc(&TableType, 0), base, base->dtype, NULL);
}

PyTypeObject TableType = {
    TYPE_HEAD(Table),
    .tp_dealloc = free_with_members,
    .tp_vectorcall = table_call,
    .tp_members = (PyMemberDef[]){READABLE(Table, base), READABLE(Table, dtype), READABLE(Table, shape), {0}},
};

/* Packing an argument rounds it to float32, so a number in range needs no converting here. */
static PyObject *converted(PyObject *value, PyObject *dtype) {
    if (is_size(value)) return Py_NewRef(value); /* its recipe converts it */
    if (dtype == settings.float32 || dtype == settings.float64) {
        if (PyFloat_CheckExact(value) && fabs(PyFloat_AS_DOUBLE(value)) < 1e38) return Py_NewRef(value);
        int overflow = 1;
        long whole = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
        if (!overflow && whole > -(1 << 24) && whole < 1 << 24) return PyFloat_FromDouble((double)whole);
    }
    if (holds_integer(dtype, value)) return Py_NewRef(value);
    return PyObject_CallFunctionObjArgs(settings.convert, value, dtype, NULL);
}

PyObject *new_constant(PyObject *value, PyObject *dtype) {
    OWNED PyObject *number = converted(value, dtype);
    Operand *blank = number ? zeroed(&spare_constants, &ConstantType, sizeof(Constant)) : NULL;
    Constant *self = (Constant *)new_operand(blank, NULL, dtype, NULL);
    if (self && !PyFloat_CheckExact(number) && PyComplex_Check(number)) {
        self->real = PyFloat_FromDouble(PyComplex_RealAsDouble(number));
        self->imag = PyFloat_FromDouble(PyComplex_ImagAsDouble(number));
        if (!self->real || !self->imag) Py_CLEAR(self);
    } else if (self) {
        self->real = Py_NewRef(number);
    }
    return (PyObject *)self;
}

static PyObject *constant_call(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    return TAKES(ANYTHING, ANYTHING) ? new_constant(args[0], args[1]) : NULL;
}

static void constant_dealloc(Constant *self) {
    Py_XDECREF(self->real);
    Py_XDECREF(self->imag);
    free_operand(&spare_constants, (Operand *)self);
}

PyTypeObject ConstantType = {
    TYPE_HEAD(Constant),
    .tp_dealloc = (destructor)constant_dealloc,
    .tp_vectorcall = constant_call,
    .tp_members = (PyMemberDef[]){
        READABLE(Constant, base), READABLE(Constant, dtype), READABLE(Constant, shape), READABLE(Constant, real),
        READABLE(Constant, imag), {0},
    },
};
