// Goes ahead of every CUDA source, so that NVRTC can tell the kinds of a kernel's parameters:
// ovd_signature_of(kernel) is a function whose mangled name lists them. None of this becomes code.
// The numbers are those of enum parameter_kind.
template <class ovd_type> struct ovd_kind_of {
    enum { ovd_kind = __is_class(ovd_type) || __is_union(ovd_type) ? 0 : 2 };
};
template <class ovd_type> struct ovd_kind_of<ovd_type *> {
    enum { ovd_kind = 1 };
};
template <class ovd_type> struct ovd_kind_of<ovd_type &> {
    enum { ovd_kind = 1 };
};
template <> struct ovd_kind_of<float> {
    enum { ovd_kind = 3 };
};
template <> struct ovd_kind_of<double> {
    enum { ovd_kind = 3 };
};

template <int... ovd_kinds> __global__ void ovd_signature();

template <class... ovd_types> constexpr __device__ auto ovd_signature_of(void (*)(ovd_types...))
{
    return &ovd_signature<ovd_kind_of<ovd_types>::ovd_kind...>;
}
