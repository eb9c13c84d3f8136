/* The part of Python's C interface that the shim uses. Its headers need not be installed. */
#pragma once

#include <c10/util/python_stub.h>
#include <sys/types.h>

#include <memory>

extern "C" {
struct PyMethodDef {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *const *args, ssize_t count);
    int flags;
    const char *doc;
};

extern PyObject PyBool_Type, PyLong_Type, PyFloat_Type, PyUnicode_Type;
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern PyObject _Py_NoneStruct, _Py_TrueStruct;

int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int state);
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *thread);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);
PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
PyObject *PyCapsule_New(void *pointer, const char *name, void (*destroy)(PyObject *capsule));
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
PyObject *PyObject_Call(PyObject *function, PyObject *args, PyObject *kwargs);
PyObject *PyObject_CallFunction(PyObject *function, const char *format, ...);
PyObject *PyObject_CallMethod(PyObject *object, const char *name, const char *format, ...);
PyObject *PyMethod_New(PyObject *function, PyObject *self);
PyObject *PyObject_Vectorcall(PyObject *function, PyObject *const *args, size_t count,
                              PyObject *names);
PyObject *PyObject_GenericGetAttr(PyObject *object, PyObject *name);
int PyObject_RichCompareBool(PyObject *left, PyObject *right, int comparison);
ssize_t PyObject_Size(PyObject *object);
PyObject *PyObject_Repr(PyObject *object);
PyObject *PyObject_Type(PyObject *object);
ssize_t PyObject_Hash(PyObject *object);
unsigned long PyType_GetFlags(PyObject *type);
PyObject *PyTuple_New(ssize_t size);
int PyTuple_SetItem(PyObject *tuple, ssize_t index, PyObject *item);
ssize_t PyList_Size(PyObject *list);
PyObject *PyList_GetItem(PyObject *list, ssize_t index);
ssize_t PyDict_Size(PyObject *dict);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
PyObject *PyDict_GetItemWithError(PyObject *dict, PyObject *key);
int PyDict_Next(PyObject *dict, ssize_t *position, PyObject **key, PyObject **value);
PyObject *PyCell_Get(PyObject *cell);
PyObject *PyFunction_GetCode(PyObject *function);
PyObject *PyBytes_FromStringAndSize(const char *bytes, ssize_t size);
long long PyLong_AsLongLongAndOverflow(PyObject *number, int *overflow);
double PyLong_AsDouble(PyObject *number);
double PyFloat_AsDouble(PyObject *number);
int PyOS_InterruptOccurred();
void PyErr_SetInterrupt();
void PyErr_Clear();
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
void PyErr_WriteUnraisable(PyObject *object);
void PyErr_NormalizeException(PyObject **type, PyObject **value, PyObject **traceback);
int PyException_SetTraceback(PyObject *exception, PyObject *traceback);
}

namespace shim::python
{

constexpr int FASTCALL = 0x80;
constexpr int EQUAL = 2; /* a comparison */

/* The bits of PyType_GetFlags. */
constexpr unsigned long IS_LIST = 1UL << 25, IS_TUPLE = 1UL << 26, IS_DICT = 1UL << 29;

struct Release {
    void operator()(PyObject *object) const
    {
        Py_DecRef(object);
    }
};

/* A strong reference. */
using Object = std::unique_ptr<PyObject, Release>;

inline Object hold(PyObject *object)
{
    Py_IncRef(object);
    return Object(object);
}

/* Holds the GIL, whether or not the thread had it. */
class Gil
{
  public:
    Gil() = default;
    Gil(const Gil &) = delete;

    ~Gil()
    {
        PyGILState_Release(state_);
    }

  private:
    int state_ = PyGILState_Ensure();
};

/* Sets aside any exception that has been raised, and drops those that are raised meanwhile. */
class KeptException
{
  public:
    KeptException()
    {
        PyErr_Fetch(&type_, &value_, &traceback_);
    }

    KeptException(const KeptException &) = delete;

    ~KeptException()
    {
        PyErr_Restore(type_, value_, traceback_);
    }

  private:
    PyObject *type_ = nullptr, *value_ = nullptr, *traceback_ = nullptr;
};

template <typename T> T *word(PyObject *object, size_t index)
{
    return reinterpret_cast<T **>(object)[index];
}

/*
 * The word in which every object keeps its type, a tuple its first item, and an object of ctypes
 * the address of its data. These depend on how Python was built.
 */
inline size_t type_word, first_item_word, data_word;

/* A borrowed reference. */
inline PyObject *type_of(PyObject *object)
{
    return word<PyObject>(object, type_word);
}

/* Tuples keep their size after their type. */
inline size_t tuple_size(PyObject *tuple)
{
    return reinterpret_cast<size_t *>(tuple)[type_word + 1];
}

/* A borrowed reference. */
inline PyObject *tuple_item(PyObject *tuple, size_t index)
{
    return word<PyObject>(tuple, first_item_word + index);
}

/* The data of an object of ctypes. */
template <typename T> T &data_of(PyObject *object)
{
    return *word<T>(object, data_word);
}

/* Takes the exception that has been raised. */
inline Object take_exception()
{
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
    return Object(value);
}

} // namespace shim::python
