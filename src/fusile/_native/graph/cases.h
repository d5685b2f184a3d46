/* Looking up what has been worked out for a structure and a class of sizes. `_sizes` fills the tables. */
#pragma once

#include "../common.h"

typedef struct {
    Py_ssize_t *at, count, room;
} Words;

/* There is one key, so no Python may run between beginning it and looking it up. */
extern struct Key {
    Words structure, numbers;
    bool failed; /* an exception is set */
} key;

bool make_room(Words *words);

static inline void put(Words *words, Py_ssize_t word) {
    if (words->count < words->room || make_room(words)) words->at[words->count++] = word;
}

static inline void put_word(Py_ssize_t word) { put(&key.structure, word); }
static inline void put_address(const void *address) { put_word((Py_ssize_t)address); }

static inline void put_number(PyObject *integer) {
    Py_ssize_t number = PyLong_CheckExact(integer) ? index_of(integer) : PyNumber_AsSsize_t(integer, NULL);
    key.failed |= number == -1 && PyErr_Occurred();
    put(&key.numbers, number);
}

static inline void put_numbers(PyObject *tuple) { EACH(i, tuple) put_number(PyTuple_GET_ITEM(tuple, i)); }

static inline void begin_key(void) { key.structure.count = key.numbers.count = key.failed = 0; }

/* What a case has worked out, and the registers that its arithmetic has filled. The caller owns both. */
typedef struct {
    PyObject *result, *registers;
} Found;

/* Returns 1 if a case fits the key, 0 if none does, and -1 on an error. */
int find_case(PyObject *table, Found *found);

/* The key as a `cases.Key`, which keeps `named` alive. */
PyObject *export_key(PyObject *named);

/* Applies a case to the exported key that it was made for. */
int open_case(PyObject *made, PyObject *exported, Found *found);

static inline bool is_size(PyObject *object) { return (PyObject *)Py_TYPE(object) == settings.Size; }

typedef __int128 Integer __attribute__((aligned(1)));

/* The value of an `int` or of a `Register`. */
static inline Integer value_in(PyObject *registers, PyObject *number) {
    Py_ssize_t plain = index_of(number);
    if (plain == -1 && PyErr_Occurred()) return PyErr_Clear(), (Integer)1 << 64; /* too large to allocate */
    return (PyObject *)Py_TYPE(number) == settings.Register ? ((Integer *)PyBytes_AS_STRING(registers))[plain] : plain;
}

/* A number, or nested tuples of them, with the value of each register in its place. */
PyObject *filled_in(PyObject *registers, PyObject *pattern);
