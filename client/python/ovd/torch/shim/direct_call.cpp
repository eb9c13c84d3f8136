/*
 * Calls an op of torch.ops.ovd from Python. PyTorch's own way takes several microseconds to convert
 * arguments of any kind. This converts the few kinds that ovd's ops take, and leaves to PyTorch any
 * call that has another, or that __torch_function__ may want to see.
 */
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ovd.h>

#include "guard_key.h"
#include "python.h"

/* These are libtorch_python's. Its headers need Python's, which may not be installed. */
extern PyObject THPDtypeType;
PyObject *THPVariable_Wrap(const at::TensorBase &tensor);

namespace torch
{
void translate_exception_to_python(const std::exception_ptr &thrown);
}

namespace shim::direct_call
{

struct Parameter {
    c10::TypeKind kind;
    bool is_optional;
};

/* It is never freed, as an op is never removed. */
struct Op {
    c10::OperatorHandle handle;
    PyObject *overload; /* the op as torch.ops has it */
    std::vector<Parameter> parameters;
};

static std::vector<Parameter> parameters_of(const c10::FunctionSchema &schema)
{
    std::vector<Parameter> parameters;

    for (const c10::Argument &argument : schema.arguments()) {
        auto optional = argument.real_type()->cast<c10::OptionalType>();

        parameters.push_back(
            {(optional ? optional->getElementType() : argument.real_type())->kind(), !!optional});
    }
    return parameters;
}

/* Pushes nothing unless the value is plainly of the parameter's kind. */
static void push(torch::jit::Stack &stack, Parameter parameter, PyObject *value)
{
    PyObject *type = python::type_of(value);

    if (value == &_Py_NoneStruct && parameter.is_optional) {
        stack.emplace_back();
    } else if (parameter.kind == c10::TypeKind::TensorType) {
        if (c10::TensorImpl *tensor = guard::tensor_of(value))
            stack.emplace_back(at::Tensor(
                c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
                    tensor)));
    } else if (parameter.kind == c10::TypeKind::FloatType) {
        int overflow = 0;

        if (type == &PyFloat_Type)
            stack.emplace_back(PyFloat_AsDouble(value));
        else if (type == &PyLong_Type &&
                 (PyLong_AsLongLongAndOverflow(value, &overflow), !overflow))
            stack.emplace_back(PyLong_AsDouble(value));
    } else if (parameter.kind == c10::TypeKind::BoolType && type == &PyBool_Type) {
        stack.emplace_back(value == &_Py_TrueStruct);
    } else if (parameter.kind == c10::TypeKind::ScalarTypeType && type == &THPDtypeType) {
        /* A torch.dtype keeps its number after its type. */
        stack.emplace_back(*reinterpret_cast<at::ScalarType *>(reinterpret_cast<void **>(value) +
                                                               python::type_word + 1));
    }
}

static bool convert(const Op &op, PyObject *const *given, size_t count, torch::jit::Stack &stack)
{
    if (count != op.parameters.size() || at::impl::torch_function_mode_enabled())
        return false;
    stack.reserve(count);
    for (size_t i = 0; i < count; i++)
        push(stack, op.parameters[i], given[i]);
    return stack.size() == count;
}

static PyObject *to_python(const c10::IValue &result)
{
    return result.isNone() ? python::hold(&_Py_NoneStruct).release()
                           : THPVariable_Wrap(result.toTensor());
}

static PyObject *to_python(const torch::jit::Stack &results)
{
    if (results.size() <= 1)
        return to_python(results.empty() ? c10::IValue() : results[0]);

    python::Object tuple(PyTuple_New(static_cast<ssize_t>(results.size())));

    for (size_t i = 0; tuple && i < results.size(); i++) {
        PyObject *item = to_python(results[i]);

        if (!item)
            return nullptr;
        PyTuple_SetItem(tuple.get(), static_cast<ssize_t>(i), item);
    }
    return tuple.release();
}

/* Returns what the op has thrown. Taking the GIL back can end the thread, so no destructor does. */
static std::exception_ptr run_without_gil(const Op &op, torch::jit::Stack &stack)
{
    void *thread = PyEval_SaveThread();
    std::exception_ptr thrown;

    try {
        op.handle.callBoxed(stack);
    } catch (const std::exception &) {
        thrown = std::current_exception();
    }
    PyEval_RestoreThread(thread);
    return thrown;
}

static PyObject *call(PyObject *self, PyObject *const *given, ssize_t count)
{
    const Op &op = *static_cast<const Op *>(PyCapsule_GetPointer(self, nullptr));
    torch::jit::Stack stack;
    std::exception_ptr thrown;

    try {
        if (!convert(op, given, static_cast<size_t>(count), stack))
            return PyObject_Vectorcall(op.overload, given, static_cast<size_t>(count), nullptr);
        thrown = run_without_gil(op, stack);
        if (!thrown)
            return to_python(stack);
    } catch (const std::exception &) {
        thrown = std::current_exception();
    }
    torch::translate_exception_to_python(thrown);
    return nullptr;
}

/* Makes a function that does what `overload`, the op with that qualified name, does. */
extern "C" OVD_API PyObject *ovd_torch_new_direct_call(const char *name, PyObject *overload)
{
    static PyMethodDef method = {"direct_call", call, python::FASTCALL, nullptr};
    c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    auto *op = new Op{handle, python::hold(overload).release(), parameters_of(handle.schema())};
    python::Object self(PyCapsule_New(op, nullptr, nullptr));

    return self ? PyCFunction_NewEx(&method, self.get(), nullptr) : nullptr;
}

} // namespace shim::direct_call
