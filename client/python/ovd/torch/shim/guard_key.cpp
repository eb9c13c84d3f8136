#include "guard_key.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>
#include <ovd.h>

#include <bit>
#include <cmath>

namespace shim::guard
{

/* Deeper arguments have no key. A list may hold itself. */
constexpr int MAX_DEPTH = 32;
constexpr uintptr_t CLASS_ALIGNMENT = 16;

static PyObject *tensor_type, *parameter_type, *size_type;
static size_t impl_word;

/*
 * The bytes objects of recent keys. One that is used again need not be allocated, hashed or
 * compared. They are never released at exit, when Python may be gone.
 */
static struct RecentKey {
    uint64_t hash[2];
    PyObject *bytes;
} recent_keys[256];

c10::TensorImpl *tensor_of(PyObject *object)
{
    PyObject *type = python::type_of(object);

    if (type != tensor_type && type != parameter_type)
        return nullptr;
    return python::word<c10::TensorImpl>(object, impl_word);
}

/* Each add_ function returns false if its argument has no key. */
class KeyWriter
{
  public:
    KeyWriter(uint64_t varying, bool deterministic)
        : varying_(varying), deterministic_(deterministic)
    {
    }

    /*
     * These must tell apart all that _guard/calls/torch_modes.py does and that can affect the call.
     * Each query is a call into another library, so none is made in vain. Call it last.
     */
    void add_modes()
    {
        using Backend = at::Float32Backend;
        c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
        const c10::AutogradState &autograd = c10::AutogradState::get_tls_state();

        put(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
            pack(autograd.get_grad_mode(), autograd.get_inference_mode(), deterministic_,
                 deterministic_ && at::globalContext().deterministicAlgorithmsWarnOnly(),
                 c10::get_default_dtype_as_scalartype()));
        if (!keys.excluded_.has(c10::DispatchKey::AutocastCPU))
            put(at::autocast::get_autocast_dtype(at::kCPU));
        if (!keys.excluded_.has(c10::DispatchKey::AutocastCUDA))
            put(at::autocast::get_autocast_dtype(at::kCUDA));
        /* TF32 is as precise as a result of 16 bits. */
        if (has_wide_float_) {
            const at::Context &context = at::globalContext();

            put(pack(context.float32Precision(Backend::CUDA, at::Float32Op::MATMUL),
                     context.float32Precision(Backend::MKLDNN, at::Float32Op::MATMUL),
                     context.float32Precision(Backend::CUDA, at::Float32Op::CONV)));
        }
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

    bool add_call(PyObject *args, PyObject *kwargs)
    {
        return add_tuple(args, 0) && (!PyDict_Size(kwargs) || add_dict(kwargs, 0));
    }

    python::Object bytes() const
    {
        RecentKey &recent = recent_keys[hash_[0] % std::size(recent_keys)];

        if (!recent.bytes || recent.hash[0] != hash_[0] || recent.hash[1] != hash_[1]) {
            Py_DecRef(recent.bytes);
            recent = {
                {hash_[0], hash_[1]},
                PyBytes_FromStringAndSize(reinterpret_cast<const char *>(hash_), sizeof hash_)};
        }
        return python::hold(recent.bytes);
    }

  private:
    struct Extent {
        const c10::TensorImpl *impl;
        uintptr_t begin, end;
    };

    static uint64_t mix(uint64_t hash, uint64_t word, uint64_t odd)
    {
        __uint128_t product = static_cast<__uint128_t>(hash ^ word) * odd;

        return static_cast<uint64_t>(product) + static_cast<uint64_t>(product >> 64) + odd;
    }

    template <typename... Words> void put(Words... words)
    {
        ((hash_[0] = mix(hash_[0], static_cast<uint64_t>(words), 0x9e3779b97f4a7c15)), ...);
        ((hash_[1] = mix(hash_[1], static_cast<uint64_t>(words), 0xc2b2ae3d27d4eb4f)), ...);
    }

    template <typename... Bytes> static uint64_t pack(Bytes... bytes)
    {
        uint64_t word = 0;

        ((word = word << 8 | static_cast<uint8_t>(bytes)), ...);
        return word;
    }

    /* NOLINTBEGIN(misc-no-recursion): these stop at MAX_DEPTH. */
    bool add(PyObject *object, int depth)
    {
        PyObject *type = python::type_of(object);

        put(reinterpret_cast<uintptr_t>(type));
        if (c10::TensorImpl *tensor = tensor_of(object)) [[likely]] {
            varying_ >>= 1;
            return add_tensor(*tensor);
        }
        /* Leaves are counted as in _guard/calls/arguments.py, where a torch.Size is one. */
        bool is_leaf = type == &PyFloat_Type || type == &PyLong_Type || type == size_type;
        unsigned long kind = is_leaf ? 0 : PyType_GetFlags(type);

        if (kind & (python::IS_TUPLE | python::IS_LIST | python::IS_DICT))
            return depth < MAX_DEPTH && add_container(object, kind, depth);
        return add_constant(object, type);
    }

    [[gnu::noinline]] bool add_container(PyObject *object, unsigned long kind, int depth)
    {
        if (kind & python::IS_TUPLE)
            return add_tuple(object, depth);
        if (kind & python::IS_DICT)
            return add_dict(object, depth);
        put(PyList_Size(object));
        for (ssize_t i = 0; i < PyList_Size(object); i++) {
            if (!add(PyList_GetItem(object, i), depth + 1))
                return false;
        }
        return true;
    }

    bool add_tuple(PyObject *tuple, int depth)
    {
        put(python::tuple_size(tuple));
        for (size_t i = 0; i < python::tuple_size(tuple); i++) {
            if (!add(python::tuple_item(tuple, i), depth + 1))
                return false;
        }
        return true;
    }

    [[gnu::noinline]] bool add_dict(PyObject *dict, int depth)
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
    /* NOLINTEND(misc-no-recursion) */

    bool add_constant(PyObject *object, PyObject *type)
    {
        bool varies = varying_ & 1;
        int overflow = 0;

        varying_ >>= 1;
        if (type == &PyFloat_Type) {
            double value = PyFloat_AsDouble(object);

            put(varies ? pack((value < 0), (value > 0), std::isfinite(value))
                       : std::bit_cast<uint64_t>(value));
        } else if (type == &PyLong_Type) {
            long long value = PyLong_AsLongLongAndOverflow(object, &overflow);

            put(varies ? pack((value < 0), (value > 0), value == static_cast<int32_t>(value))
                       : static_cast<uint64_t>(value));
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
        c10::ScalarType dtype = tensor.dtype().toScalarType();
        int64_t elements = 1;

        put(tensor.key_set().raw_repr(),
            pack(dtype, tensor.device().index(), tensor.requires_grad(), begin % CLASS_ALIGNMENT,
                 sizes.size()));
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
        has_wide_float_ |= !c10::isIntegralType(dtype, true) && tensor.itemsize() > 2;
        extents_.push_back(extent);
        return true;
    }

    uint64_t varying_;
    bool deterministic_, has_gpu_tensor_ = false, has_wide_float_ = false;
    uint64_t hash_[2] = {0x243f6a8885a308d3, 0x13198a2e03707344};
    c10::SmallVector<Extent, 8> extents_; /* of the tensors so far, to tell which overlap */
};

python::Object key_of(PyObject *args, PyObject *kwargs, uint64_t varying, bool deterministic)
{
    KeyWriter writer(varying, deterministic);

    try {
        if (writer.add_call(args, kwargs)) {
            writer.add_modes();
            writer.add_pinning();
            return writer.bytes();
        }
    } catch (const c10::Error &) {
        /* A tensor that hides its sizes or its address. */
    }
    PyErr_Clear();
    return python::Object(PyBytes_FromStringAndSize("", 0));
}

/* The index of the word in `object` that holds `address`. The caller knows that one does. */
static size_t find_word(PyObject *object, const void *address)
{
    size_t index = 0;

    while (python::word<const void>(object, index) != address)
        index++;
    return index;
}

/*
 * Learns from samples where objects keep what a call reads, since asking Python on every call would
 * cost more. `tuple` holds `tensor`. `pointer` is of ctypes, and its data, at `impl`, is the
 * address of the tensor's TensorImpl. Call this before any guard is made.
 */
extern "C" OVD_API void ovd_torch_learn_layouts(PyObject *tensor, PyObject *tuple,
                                                PyObject *pointer, PyObject *parameter,
                                                PyObject *size, const void *const *impl)
{
    tensor_type = PyObject_Type(tensor);
    parameter_type = parameter;
    size_type = size;
    impl_word = find_word(tensor, *impl);
    python::type_word = find_word(tensor, tensor_type);
    python::first_item_word = find_word(tuple, tensor);
    python::data_word = find_word(pointer, static_cast<const void *>(impl));
}

} // namespace shim::guard
