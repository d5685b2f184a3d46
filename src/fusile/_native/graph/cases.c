/* Repeats the arithmetic that `_sizes/symbols.py` has noted, to find the case that fits some numbers. */
#include "warm.h"

/* The fields of `cases.Key`, `cases.Family` and `cases.Case`. */
enum { KEY_NUMBERS = 2 };
enum { STRUCTURE, CASES, USED };
enum { INPUTS, STEPS, RESULT };

typedef struct {
    int64_t like, value; /* the input that this one must equal, or else -1 and its value */
} Expected;

enum { INPUT, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, EQUAL };

typedef struct __attribute__((packed)) {
    int32_t operation, a, b;
    Integer low, high;
} Step;

struct Key key;

bool make_room(Words *words) {
    Py_ssize_t room = 2 * words->room + 256, *grown = PyMem_Realloc(words->at, (size_t)room * sizeof *grown);
    if (!grown) return PyErr_NoMemory(), key.failed = true, false;
    *words = (Words){grown, words->count, room};
    return true;
}

/* Rounds down, as Python does. Most divisions fit the processor's own, which is several times quicker. */
static Integer quotient(Integer a, Integer b) {
    Integer truncated = a == (int64_t)a && b == (int64_t)b && b > 0 ? (int64_t)a / (int64_t)b : a / b;
    return truncated - (truncated * b != a && (a < 0) != (b < 0));
}

/* Whether every result lies in its range. */
static bool compute(const Step *steps, size_t count, const Py_ssize_t *numbers, Integer *registers) {
    for (size_t i = 0; i < count; i++) {
        const Step *step = &steps[i];
        bool reads = step->operation > CONSTANT, fails = false;
        __int128 a = reads ? registers[step->a] : 0, b = reads ? registers[step->b] : 0, result = 0;
        switch (step->operation) {
        case INPUT: result = numbers[step->a]; break;
        case CONSTANT: result = step->low; break;
        case ADD: fails = __builtin_add_overflow(a, b, &result); break;
        case SUBTRACT: fails = __builtin_sub_overflow(a, b, &result); break;
        case MULTIPLY: fails = __builtin_mul_overflow(a, b, &result); break;
        case DIVIDE: if (!(fails = !b)) result = quotient(a, b); break;
        case REMAINDER: if (!(fails = !b)) result = a - b * quotient(a, b); break;
        case EQUAL: result = a == b; break;
        }
        if (fails || result < step->low || result > step->high) return false;
        registers[i] = result;
    }
    return true;
}

static int try_case(PyObject *tried, const Py_ssize_t *numbers, Found *found) {
    PyObject *inputs = PyTuple_GET_ITEM(tried, INPUTS), *steps = PyTuple_GET_ITEM(tried, STEPS);
    const Expected *expected = (Expected *)PyBytes_AS_STRING(inputs);
    for (size_t i = 0; i < (size_t)PyBytes_GET_SIZE(inputs) / sizeof *expected; i++) {
        if (numbers[i] != (expected[i].like < 0 ? expected[i].value : numbers[expected[i].like])) return 0;
    }
    size_t count = (size_t)PyBytes_GET_SIZE(steps) / sizeof(Step);
    OWNED PyObject *registers = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Integer)));
    if (!registers) return -1;
    if (!compute((Step *)PyBytes_AS_STRING(steps), count, numbers, (Integer *)PyBytes_AS_STRING(registers))) return 0;
    *found = (Found){Py_NewRef(PyTuple_GET_ITEM(tried, RESULT)), Py_NewRef(registers)};
    return 1;
}

static PyObject *digest(void) {
    const uint64_t *words = (uint64_t *)key.structure.at;
    Py_ssize_t count = key.structure.count;
    uint64_t folded = count & 1 ? words[count - 1] : 0;
    for (Py_ssize_t i = 0; i + 1 < count; i += 2) { /* one wide multiplication mixes two words */
        unsigned __int128 product = (unsigned __int128)(words[i] ^ UINT64_C(0x9E3779B97F4A7C15)) *
                                    (words[i + 1] ^ folded * 3 ^ UINT64_C(0xC2B2AE3D27D4EB4F));
        folded = (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    return PyLong_FromUnsignedLongLong(folded >> 4);
}

static size_t bytes_of(const Words *words) { return (size_t)words->count * sizeof *words->at; }

static PyObject *as_bytes(const Words *words) {
    return PyBytes_FromStringAndSize((char *)words->at, (Py_ssize_t)bytes_of(words));
}

static bool is_same_words(PyObject *bytes, const Words *words) {
    size_t size = bytes_of(words);
    return (size_t)PyBytes_GET_SIZE(bytes) == size && !memcmp(PyBytes_AS_STRING(bytes), words->at, size);
}

int find_case(PyObject *table, Found *found) {
    OWNED PyObject *hashed = key.failed ? NULL : digest();
    if (!hashed) return -1;
    PyObject *family = PyDict_GetItem(table, hashed);
    if (!family || !is_same_words(AT(family, STRUCTURE), &key.structure)) return 0;

    PyByteArray_AS_STRING(AT(family, USED))[0] = true;
    PyObject **cases = PySequence_Fast_ITEMS(AT(family, CASES));
    EACH(i, AT(family, CASES)) {
        PyObject *tried = cases[i];
        int status = try_case(tried, key.numbers.at, found);
        if (!status) continue;
        memmove(cases + 1, cases, (size_t)i * sizeof *cases);
        cases[0] = tried;
        return status;
    }
    return 0;
}

PyObject *export_key(PyObject *named) {
    /* These two are no containers, so making them starts no collection, in which a finalizer could begin a key. */
    OWNED PyObject *structure = as_bytes(&key.structure), *numbers = as_bytes(&key.numbers);
    OWNED PyObject *hashed = structure && numbers ? digest() : NULL;
    return hashed ? call_unwatched(settings.Key, (PyObject *[]){hashed, structure, numbers, named}, 4) : NULL;
}

int open_case(PyObject *made, PyObject *exported, Found *found) {
    if (!has_type(made, &PyTuple_Type)) return -1;
    int status = try_case(made, (Py_ssize_t *)PyBytes_AS_STRING(AT(exported, KEY_NUMBERS)), found);
    if (status == 0) PyErr_SetString(PyExc_OverflowError, "the sizes are too large to compute with");
    return status > 0 ? 0 : -1;
}

PyObject *filled_in(PyObject *registers, PyObject *pattern) {
    if ((PyObject *)Py_TYPE(pattern) == settings.Register)
        return PyLong_FromSsize_t((Py_ssize_t)value_in(registers, pattern));
    if (!PyTuple_CheckExact(pattern)) return Py_NewRef(pattern);
    PyObject *filled = PyTuple_New(PyTuple_GET_SIZE(pattern));
    for (Py_ssize_t i = 0; filled && i < PyTuple_GET_SIZE(pattern); i++) {
        PyTuple_SET_ITEM(filled, i, filled_in(registers, PyTuple_GET_ITEM(pattern, i)));
        if (!PyTuple_GET_ITEM(filled, i)) Py_CLEAR(filled);
    }
    return filled;
}
