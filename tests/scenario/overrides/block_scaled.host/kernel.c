/* grouped_gemm in form m with block scaling, as C and as CUDA. It takes any strides. */
#include <ovd_override.h>

#ifdef __CUDACC__
#define FUNCTION static __device__ inline
#else
#include <ovd_half.h>
#define FUNCTION static inline
#endif

#define BLOCK 128

struct tensor {
    void *data;
    long long stride[3];
};

struct job {
    struct tensor a, b, scale_a, scale_b, offs, out;
    long long groups, m, k, n;
};

FUNCTION struct tensor view(void *data, const struct ovd_layout *layout)
{
    struct tensor tensor = {data, {layout->stride[0], layout->stride[1], layout->stride[2]}};

    return tensor;
}

FUNCTION long long at(struct tensor tensor, long long i, long long j, long long l)
{
    return i * tensor.stride[0] + j * tensor.stride[1] + l * tensor.stride[2];
}

FUNCTION float element(struct tensor tensor, long long i, long long j, long long l)
{
    unsigned char byte = ((const unsigned char *)tensor.data)[at(tensor, i, j, l)];

#ifdef __CUDACC__
    /* The same bits in an f16 stand for 1/256 of the value, subnormals included. */
    unsigned short half = (byte & 0x80) << 8 | (byte & 0x7f) << 7;
    float value;

    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return (byte & 0x7f) == 0x7f ? __int_as_float(0x7fc00000) : value * 256;
#else
    return ovd_from_e4m3(byte);
#endif
}

FUNCTION double dot(const struct job *job, long long group, long long row, long long column)
{
    const float *scale_a = (const float *)job->scale_a.data;
    const float *scale_b = (const float *)job->scale_b.data;
    long long blocks = (job->k + BLOCK - 1) / BLOCK;
    double total = 0;

    for (long long block = 0; block < blocks; block++) {
        double sum = 0;

        for (long long k = block * BLOCK; k < (block + 1) * BLOCK && k < job->k; k++)
            sum += element(job->a, row, k, 0) * element(job->b, group, k, column);
        total += sum * scale_a[at(job->scale_a, row, block, 0)] *
                 scale_b[at(job->scale_b, group, block, column / BLOCK)];
    }
    return total;
}

/* A row is in the first group whose offset is past it, whether or not the offsets are in order. */
FUNCTION void work(const struct job *job, long long first, long long step)
{
    for (long long i = first; i < job->m * job->n; i += step) {
        long long row = i / job->n, column = i % job->n, group = 0;

        while (group < job->groups && ((int *)job->offs.data)[at(job->offs, group, 0, 0)] <= row)
            group++;
        ((float *)job->out.data)[at(job->out, row, column, 0)] =
            group < job->groups ? (float)dot(job, group, row, column) : 0;
    }
}

#ifdef __CUDACC__
extern "C" __global__ void grouped_gemm(void *a, ovd_layout as, void *b, ovd_layout bs,
                                        void *scale_a, ovd_layout scale_as, void *scale_b,
                                        ovd_layout scale_bs, void *offs, ovd_layout offs_layout,
                                        void *out, ovd_layout outs)
{
    struct job job = {view(a, &as),
                      view(b, &bs),
                      view(scale_a, &scale_as),
                      view(scale_b, &scale_bs),
                      view(offs, &offs_layout),
                      view(out, &outs),
                      bs.size[0],
                      as.size[0],
                      bs.size[1],
                      bs.size[2]};

    work(&job, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}
#else
ovd_host_kernel grouped_gemm;

void grouped_gemm(const union ovd_arg *args)
{
    const long long *b = args[3].layout->size;
    struct job job = {.groups = b[0], .m = args[1].layout->size[0], .k = b[1], .n = b[2]};
    struct tensor *tensors[] = {&job.a, &job.b, &job.scale_a, &job.scale_b, &job.offs, &job.out};

    for (int64_t i = 0; i < 6; i++)
        *tensors[i] = view(args[2 * i].pointer, args[2 * i + 1].layout);
    work(&job, 0, 1);
}
#endif
