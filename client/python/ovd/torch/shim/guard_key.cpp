#include "guard_key.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <bit>
#include <cmath>

namespace shim::guard
{

/* Deeper arguments have no key. A list may hold itself. */
constexpr int MAX_DEPTH = 32;
constexpr uintptr_t CLASS_ALIGNMENT = 16;

static PyObject *tensor_type, *parameter_type, *size_type, *impl_attribute;

void set_tensor_types(PyObject *tensor, PyObject *parameter, PyObject *size)
{
    tensor_type = tensor;
    parameter_type = parameter;
    size_type = size;
    impl_attribute = PyUnicode_InternFromString("_cdata");
}

c10::TensorImpl *tensor_of(PyObject *object)
{
    PyObject *type = python::type_of(object);

    if (type != tensor_type && type != parameter_type)
        return nullptr;

    python::Object address(PyObject_GetAttr(object, impl_attribute));
    if (!address)
        PyErr_Clear();
    return address ? static_cast<c10::TensorImpl *>(PyLong_AsVoidPtr(address.get())) : nullptr;
}

/* Each add_ function returns false if its argument has no key. */
class KeyWriter
{
  public:
    explicit KeyWriter(uint64_t varying) : varying_(varying)
    {
    }

    /* These must tell apart all that _guard/calls/torch_modes.py does. */
    void add_modes()
    {
        using Backend = at::Float32Backend;
        c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
        const at::Context &context = at::globalContext();

        put(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
            pack(c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
                 context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
                 at::autocast::get_autocast_dtype(at::kCPU),
                 at::autocast::get_autocast_dtype(at::kCUDA)),
            pack(c10::get_default_dtype_as_scalartype(),
                 context.float32Precision(Backend::CUDA, at::Float32Op::MATMUL),
                 context.float32Precision(Backend::MKLDNN, at::Float32Op::MATMUL),
                 context.float32Precision(Backend::CUDA, at::Float32Op::CONV)));
    }

    /* A GPU's kernel can read a host tensor only if it is pinned. */
    void add_pinning()
    {
        for (size_t i = 0; has_gpu_tensor_ && i < extents_.size(); i++) {
            const c10::TensorImpl &tensor = *extents_[i].impl;

            if (tensor.is_cpu())
                put(at::globalContext().isPinnedPtr(tensor.storage().data(), at::kCUDA));
        }
    }

    bool add(PyObject *object, int depth = 0)
    {
        PyObject *type = python::type_of(object);
        unsigned long kind = PyType_GetFlags(type);

        put(reinterpret_cast<uintptr_t>(type));
        /* Leaves are counted as in _guard/calls/arguments.py, where a torch.Size is one. */
        if (type == size_type || !(kind & (python::IS_TUPLE | python::IS_LIST | python::IS_DICT)))
            return add_leaf(object, type);
        if (depth == MAX_DEPTH)
            return false;
        if (kind & python::IS_DICT)
            return add_dict(object, depth);

        bool is_tuple = kind & python::IS_TUPLE;
        ssize_t size = (is_tuple ? PyTuple_Size : PyList_Size)(object);
        put(size);
        for (ssize_t i = 0; i < size; i++) {
            PyObject *item = (is_tuple ? PyTuple_GetItem : PyList_GetItem)(object, i);

            if (!item || !add(item, depth + 1))
                return false;
        }
        return true;
    }

    python::Object bytes() const
    {
        return python::Object(
            PyBytes_FromStringAndSize(reinterpret_cast<const char *>(words_.data()),
                                      static_cast<ssize_t>(words_.size_in_bytes())));
    }

  private:
    struct Extent {
        const c10::TensorImpl *impl;
        uintptr_t begin, end;
    };

    template <typename... Words> void put(Words... words)
    {
        words_.append({static_cast<uint64_t>(words)...});
    }

    template <typename... Bytes> static uint64_t pack(Bytes... bytes)
    {
        uint64_t word = 0;

        ((word = word << 8 | static_cast<uint8_t>(bytes)), ...);
        return word;
    }

    bool add_dict(PyObject *dict, int depth)
    {
        PyObject *key, *value;
        ssize_t position = 0;

        while (PyDict_Next(dict, &position, &key, &value)) {
            if (!add_hash(key) || !add(value, depth + 1))
                return false;
        }
        put(0);
        return true;
    }

    bool add_leaf(PyObject *object, PyObject *type)
    {
        bool varies = varying_ & 1;
        int overflow = 0;

        varying_ >>= 1;
        if (type == &PyFloat_Type) {
            double value = PyFloat_AsDouble(object);

            put(varies ? pack(value<0, value> 0, std::isfinite(value))
                       : std::bit_cast<uint64_t>(value));
        } else if (type == &PyLong_Type) {
            long long value = PyLong_AsLongLongAndOverflow(object, &overflow);

            put(varies ? pack(value<0, value> 0, value == static_cast<int32_t>(value))
                       : static_cast<uint64_t>(value));
        } else if (c10::TensorImpl *tensor = tensor_of(object)) {
            return add_tensor(*tensor);
        } else {
            return add_hash(object);
        }
        return !overflow;
    }

    bool add_hash(PyObject *object)
    {
        ssize_t hash = PyObject_Hash(object);

        /* Python gives -1 the hash of -2. */
        if (python::Object text(hash == -2 ? PyObject_Repr(object) : nullptr); text)
            hash = PyObject_Hash(text.get());
        put(hash);
        return hash != -1;
    }

    bool add_tensor(const c10::TensorImpl &tensor)
    {
        if (!tensor.has_storage() || tensor.has_symbolic_sizes_strides() || tensor.is_nested())
            return false;

        c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
        uintptr_t begin = reinterpret_cast<uintptr_t>(tensor.data());
        int64_t elements = 1;

        put(tensor.key_set().raw_repr(),
            pack(tensor.dtype().toScalarType(), tensor.device().index(), tensor.requires_grad(),
                 begin % CLASS_ALIGNMENT, sizes.size()));
        for (size_t i = 0; i < sizes.size(); i++) {
            put(sizes[i], strides[i]);
            elements += (sizes[i] - 1) * strides[i];
        }

        Extent extent = {&tensor, begin,
                         tensor.numel() ? begin + elements * tensor.itemsize() : begin};
        for (size_t i = 0; i < extents_.size(); i++) {
            bool is_same = extents_[i].impl == &tensor;

            if (is_same || (extent.begin < extents_[i].end && extents_[i].begin < extent.end))
                put(i, extent.begin - extents_[i].begin, is_same);
        }
        has_gpu_tensor_ |= tensor.is_cuda();
        extents_.push_back(extent);
        return true;
    }

    uint64_t varying_;
    bool has_gpu_tensor_ = false;
    c10::SmallVector<uint64_t, 96> words_;
    c10::SmallVector<Extent, 8> extents_; /* of the tensors so far, to tell which overlap */
};

python::Object key_of(PyObject *args, PyObject *kwargs, uint64_t varying)
{
    KeyWriter writer(varying);

    try {
        writer.add_modes();
        if (writer.add(args) && writer.add(kwargs)) {
            writer.add_pinning();
            return writer.bytes();
        }
    } catch (const c10::Error &) {
        /* A tensor that hides its sizes or its address. */
    }
    PyErr_Clear();
    return python::Object(PyBytes_FromStringAndSize("", 0));
}

} // namespace shim::guard
