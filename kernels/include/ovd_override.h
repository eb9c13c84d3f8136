/*
 * ovd's override interface, version 1. The manual page overrides.md has the whole story.
 *
 * An override's planner defines ovd_make_plan(). The daemon compiles it against its own copy of
 * this header, so the interface is one of source: names and meanings last, sizes may grow.
 * Kernels may include the header too, for the dtypes, struct ovd_layout and their arguments' types.
 */
#ifndef OVD_OVERRIDE_H
#define OVD_OVERRIDE_H

#define OVD_OVERRIDE_VERSION 1

#ifndef OVD_DTYPES_DEFINED
#define OVD_DTYPES_DEFINED
#define OVD_MAX_RANK 8
enum ovd_dtype { OVD_F32 = 1, OVD_F16 = 2, OVD_BF16 = 3, OVD_I32 = 4, OVD_E4M3 = 5 };
#endif

/* Strides count elements. A dimension of size 1 has stride 0. Unused dimensions are zero. */
struct ovd_layout {
    long long rank;
    long long size[OVD_MAX_RANK];
    long long stride[OVD_MAX_RANK];
};

#ifdef __CUDACC__

/* What ovd_pass_tensor_map passes. Declare the parameter `const __grid_constant__`. */
struct alignas(64) ovd_encoded_map {
    unsigned long long opaque[16];
};

#else

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define OVD_MAX_OPERANDS 8
#define OVD_MAX_SCALARS 4
#define OVD_MAX_DEFINES 32
#define OVD_MAX_LAUNCHES 4
#define OVD_MAX_SLOTS 32
#define OVD_MAX_ALIGN 16
#define OVD_MAX_TENSOR_MAPS 6
#define OVD_MAX_MAP_RANK 5

/* ---- What a planner is given ---- */

struct ovd_operand {
    char name[16];
    int32_t index;
    int32_t dtype; /* enum ovd_dtype; 0 if the caller left the operand out */
    int64_t align; /* the largest power of two, up to OVD_MAX_ALIGN, that divides its address */
    struct ovd_layout layout;
    /* For an output that has an input's address, dtype and layout: that input's index + 1. */
    int64_t in_place;
};

struct ovd_parameter {
    char name[24];
    double value;
};

/* One call, without its addresses. It has already passed the op's shape checks. */
struct ovd_problem {
    struct ovd_operand operands[OVD_MAX_OPERANDS];
    struct ovd_parameter scalars[OVD_MAX_SCALARS];
};

/* The device. All zero on the host back end. */
struct ovd_target {
    int32_t sm; /* 90 for sm_90 */
    int32_t multiprocessors;
    int32_t max_shared_bytes; /* for one block */
};

/* ---- What a planner returns ---- */

enum ovd_slot_kind {
    OVD_SLOT_TENSOR = 1, /* the address of operand `value`; null if that is -1 */
    OVD_SLOT_LAYOUT,     /* the struct ovd_layout of operand `value`; all zero if that is -1 */
    OVD_SLOT_SCALAR,     /* scalar `value`, as a float */
    OVD_SLOT_WORKSPACE,  /* the workspace's address plus `value` bytes */
    OVD_SLOT_INTEGER,    /* `value`, as a 64-bit integer */
    OVD_SLOT_TENSOR_MAP, /* the launch's tensor map `value`, over its operand's address */
};

struct ovd_slot {
    int64_t kind;
    int64_t value;
};

/*
 * A TMA descriptor (CUDA, sm_90 and later) of an operand, in that operand's dtype. Dimensions go
 * from the innermost, whose stride is 1. What a box has outside the sizes is read as zero, and is
 * not written.
 */
struct ovd_tensor_map {
    int32_t operand;            /* its index */
    int32_t rank;               /* 1 to OVD_MAX_MAP_RANK */
    int32_t swizzle_bytes;      /* 0, 32, 64 or 128 */
    int32_t l2_promotion_bytes; /* 0, 64, 128 or 256 */
    int64_t offset;             /* in elements, from the operand's address */
    int64_t size[OVD_MAX_MAP_RANK];
    int64_t stride[OVD_MAX_MAP_RANK]; /* in elements */
    int64_t box[OVD_MAX_MAP_RANK];
};

struct ovd_launch {
    char kernel[64];
    uint32_t grid[3], block[3]; /* CUDA only, like the next two */
    uint32_t shared_bytes;      /* dynamic shared memory */
    /*
     * Non-zero lets the kernel start before the one ahead of it in the stream has ended (sm_90
     * and later). It must then run griddepcontrol.wait before it touches global memory.
     */
    uint32_t early_start;
    uint32_t slot_count;
    struct ovd_slot slots[OVD_MAX_SLOTS];
    uint64_t tensor_map_count;
    struct ovd_tensor_map tensor_maps[OVD_MAX_TENSOR_MAPS];
};

struct ovd_define {
    char name[32];
    int64_t value;
};

struct ovd_plan {
    char declined[160];      /* not empty: the override does not apply, for this reason */
    int64_t workspace_bytes; /* 256-byte aligned, not cleared, shared by the launches */
    uint32_t define_count;
    uint32_t launch_count;
    struct ovd_define defines[OVD_MAX_DEFINES];
    struct ovd_launch launches[OVD_MAX_LAUNCHES];
};

/* Fills *plan, which starts as zeros. Must be pure: its answers are cached. */
void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan);

/* ---- Host kernels ---- */

union ovd_arg {
    void *pointer;
    const struct ovd_layout *layout;
    float scalar;
    int64_t integer;
};

/* A host kernel gets one argument for each slot. Declare one as `ovd_host_kernel name;`. */
typedef void ovd_host_kernel(const union ovd_arg *args);

/* ---- Reading a problem ---- */

/* NULL if the caller left the operand out. */
static inline const struct ovd_operand *ovd_operand(const struct ovd_problem *problem,
                                                    const char *name)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (problem->operands[i].dtype && strcmp(problem->operands[i].name, name) == 0)
            return &problem->operands[i];
    }
    return NULL;
}

/* 0 if the op has no such scalar. */
static inline double ovd_scalar(const struct ovd_problem *problem, const char *name)
{
    for (int i = 0; i < OVD_MAX_SCALARS; i++) {
        if (strcmp(problem->scalars[i].name, name) == 0)
            return problem->scalars[i].value;
    }
    return 0;
}

static inline int ovd_dtype_bytes(int dtype)
{
    return dtype == OVD_F32 || dtype == OVD_I32 ? 4 : dtype == OVD_E4M3 ? 1 : 2;
}

/* The size of the last dimension, and the product of the others. */
static inline int64_t ovd_columns(const struct ovd_layout *layout)
{
    return layout->size[layout->rank - 1];
}

static inline int64_t ovd_rows(const struct ovd_layout *layout)
{
    int64_t rows = 1;

    for (int i = 0; i + 1 < layout->rank; i++)
        rows *= layout->size[i];
    return rows;
}

/* The first `rank` dimensions in as few as walk the same elements in the same order. */
static inline struct ovd_layout ovd_collapse(const struct ovd_layout *layout, long long rank)
{
    struct ovd_layout out = {0};

    for (int i = 0; i < rank; i++) {
        if (layout->size[i] == 1)
            continue;
        if (!out.rank || out.stride[out.rank - 1] != layout->size[i] * layout->stride[i])
            out.size[out.rank++] = 1;
        out.size[out.rank - 1] *= layout->size[i];
        out.stride[out.rank - 1] = layout->stride[i];
    }
    return out;
}

/* Where element number `index` of the first `rank` dimensions lies, in elements. */
static inline int64_t ovd_offset(const struct ovd_layout *layout, long long rank, int64_t index)
{
    int64_t offset = 0;

    for (long long i = rank - 1; i > 0; i--) {
        offset += index % layout->size[i] * layout->stride[i];
        index /= layout->size[i];
    }
    return rank ? offset + index * layout->stride[0] : 0;
}

/* ---- Writing a plan. Going past a limit above makes the daemon refuse the plan. ---- */

__attribute__((format(printf, 2, 3))) static inline void ovd_decline(struct ovd_plan *plan,
                                                                     const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(plan->declined, sizeof plan->declined, format, args);
    va_end(args);
}

/* Compiles the kernel with -Dname=value. Each set of definitions, and of kernels that are launched,
 * is one variant. */
static inline void ovd_define(struct ovd_plan *plan, const char *name, int64_t value)
{
    struct ovd_define *define = &plan->defines[plan->define_count++ % OVD_MAX_DEFINES];

    snprintf(define->name, sizeof define->name, "%s", name);
    define->value = value;
}

/* Adds a launch of `blocks` blocks of `threads` threads. The host back end ignores both. */
static inline struct ovd_launch *ovd_launch(struct ovd_plan *plan, const char *kernel,
                                            uint32_t blocks, uint32_t threads)
{
    struct ovd_launch *launch = &plan->launches[plan->launch_count++ % OVD_MAX_LAUNCHES];

    *launch = (struct ovd_launch){.grid = {blocks, 1, 1}, .block = {threads, 1, 1}};
    snprintf(launch->kernel, sizeof launch->kernel, "%s", kernel);
    return launch;
}

/* Each call below adds the kernel's next argument. */
static inline void ovd_pass(struct ovd_launch *launch, enum ovd_slot_kind kind, int64_t value)
{
    launch->slots[launch->slot_count++ % OVD_MAX_SLOTS] = (struct ovd_slot){kind, value};
}

static inline void ovd_pass_tensor(struct ovd_launch *launch, const struct ovd_operand *operand)
{
    ovd_pass(launch, OVD_SLOT_TENSOR, operand ? operand->index : -1);
}

/* A CUDA kernel takes the struct by value, and a host kernel a pointer to it. */
static inline void ovd_pass_layout(struct ovd_launch *launch, const struct ovd_operand *operand)
{
    ovd_pass(launch, OVD_SLOT_LAYOUT, operand ? operand->index : -1);
}

static inline void ovd_pass_scalar(struct ovd_launch *launch, const struct ovd_problem *problem,
                                   const char *name)
{
    int index = 0;

    while (index < OVD_MAX_SCALARS && strcmp(problem->scalars[index].name, name) != 0)
        index++;
    ovd_pass(launch, OVD_SLOT_SCALAR, index);
}

static inline void ovd_pass_workspace(struct ovd_launch *launch, int64_t offset_bytes)
{
    ovd_pass(launch, OVD_SLOT_WORKSPACE, offset_bytes);
}

static inline void ovd_pass_integer(struct ovd_launch *launch, int64_t value)
{
    ovd_pass(launch, OVD_SLOT_INTEGER, value);
}

static inline void ovd_pass_tensor_map(struct ovd_launch *launch, const struct ovd_tensor_map *map)
{
    ovd_pass(launch, OVD_SLOT_TENSOR_MAP, (int64_t)launch->tensor_map_count);
    launch->tensor_maps[launch->tensor_map_count++ % OVD_MAX_TENSOR_MAPS] = *map;
}

#endif /* __CUDACC__ */
#endif /* OVD_OVERRIDE_H */
