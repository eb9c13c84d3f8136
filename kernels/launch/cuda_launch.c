#include "kernels/launch/cuda_launch.h"

#include "kernels/contract/tensor_map.h"

/* Only raises the limit, as a plan that was prepared earlier may need more for the same kernel. */
static CUresult allow_shared_bytes(CUfunction kernel, int bytes)
{
    const CUfunction_attribute LIMIT = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    int allowed;
    CUresult result = cuda.cuFuncGetAttribute(&allowed, LIMIT, kernel);

    return result || allowed >= bytes ? result : cuda.cuFuncSetAttribute(kernel, LIMIT, bytes);
}

/* A kernel declares its own cluster size. Over 8 blocks it must opt in, which a GPU may refuse. */
static CUresult allow_cluster(CUfunction kernel)
{
    enum { PORTABLE_CLUSTER = 8 };
    int width;
    CUresult result =
        cuda.cuFuncGetAttribute(&width, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, kernel);

    if (result || width <= PORTABLE_CLUSTER)
        return result;
    return cuda.cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
}

int cuda_launch_prepare(CUmodule module, const struct ovd_plan *plan,
                        CUfunction kernels[OVD_MAX_LAUNCHES], struct error *err)
{
    for (uint32_t i = 0; i < plan->launch_count; i++) {
        const struct ovd_launch *launch = &plan->launches[i];
        CUresult result = cuda.cuModuleGetFunction(&kernels[i], module, launch->kernel);

        if (!result && launch->shared_bytes)
            result = allow_shared_bytes(kernels[i], (int)launch->shared_bytes);
        if (!result)
            result = allow_cluster(kernels[i]);
        if (result)
            return cuda_check(result, launch->kernel, err);
    }
    return 0;
}

/* `map` has passed tensor_map_check. `dtype` and `address` are its operand's. */
static CUresult encode_tensor_map(const struct ovd_tensor_map *map, int dtype, void *address,
                                  CUtensorMap *encoded)
{
    static const CUtensorMapDataType TYPES[] = {
        [OVD_F32] = CU_TENSOR_MAP_DATA_TYPE_FLOAT32,   [OVD_F16] = CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        [OVD_BF16] = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, [OVD_I32] = CU_TENSOR_MAP_DATA_TYPE_INT32,
        [OVD_E4M3] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
    };
    static const cuuint32_t EVERY_ELEMENT[OVD_MAX_MAP_RANK] = {1, 1, 1, 1, 1};
    cuuint64_t sizes[OVD_MAX_MAP_RANK], strides[OVD_MAX_MAP_RANK];
    cuuint64_t bytes = (cuuint64_t)ovd_dtype_bytes(dtype);
    cuuint32_t box[OVD_MAX_MAP_RANK];

    if (dtype < OVD_F32 || dtype > OVD_E4M3)
        return CUDA_ERROR_INVALID_VALUE;
    for (int i = 0; i < map->rank; i++) {
        sizes[i] = (cuuint64_t)map->size[i];
        strides[i] = (cuuint64_t)map->stride[i] * bytes;
        box[i] = (cuuint32_t)map->box[i];
    }
    return cuda.cuTensorMapEncodeTiled(
        encoded, TYPES[dtype], (cuuint32_t)map->rank,
        cuda_pointer((CUdeviceptr)address + (CUdeviceptr)map->offset * bytes), sizes, strides + 1,
        box, EVERY_ELEMENT, CU_TENSOR_MAP_INTERLEAVE_NONE,
        (CUtensorMapSwizzle)tensor_map_span_code(map->swizzle_bytes,
                                                 TENSOR_MAP_LEAST_SWIZZLE_BYTES),
        (CUtensorMapL2promotion)tensor_map_span_code(map->l2_promotion_bytes,
                                                     TENSOR_MAP_LEAST_PROMOTION_BYTES),
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUresult launch_one(const struct ovd_launch *launch, CUfunction kernel,
                           const struct ovd_problem *problem, const struct plan_memory *memory,
                           CUstream stream)
{
    union ovd_arg args[OVD_MAX_SLOTS];
    CUtensorMap maps[OVD_MAX_TENSOR_MAPS];
    void *parameters[OVD_MAX_SLOTS];
    CUlaunchAttribute early_start = {
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1,
    };
    CUlaunchConfig config = {
        .gridDimX = launch->grid[0],
        .gridDimY = launch->grid[1],
        .gridDimZ = launch->grid[2],
        .blockDimX = launch->block[0],
        .blockDimY = launch->block[1],
        .blockDimZ = launch->block[2],
        .sharedMemBytes = launch->shared_bytes,
        .hStream = stream,
        .attrs = &early_start,
        .numAttrs = launch->early_start ? 1 : 0,
    };

    for (uint32_t i = 0; i < launch->tensor_map_count; i++) {
        const struct ovd_tensor_map *map = &launch->tensor_maps[i];
        CUresult result = encode_tensor_map(map, problem->operands[map->operand].dtype,
                                            memory->operands[map->operand], &maps[i]);
        if (result)
            return result;
    }
    plan_bind(launch, problem, memory, args);
    for (uint32_t i = 0; i < OVD_MAX_SLOTS; i++) {
        int64_t kind = i < launch->slot_count ? launch->slots[i].kind : OVD_SLOT_INTEGER;

        if (kind == OVD_SLOT_TENSOR_MAP)
            parameters[i] = &maps[args[i].integer];
        else
            parameters[i] = kind == OVD_SLOT_LAYOUT ? (void *)args[i].layout : &args[i];
    }
    return cuda.cuLaunchKernelEx(&config, kernel, parameters, NULL);
}

CUresult cuda_launch(const struct ovd_plan *plan, const CUfunction kernels[OVD_MAX_LAUNCHES],
                     const struct ovd_problem *problem, const struct plan_memory *memory,
                     CUstream stream)
{
    CUresult result = CUDA_SUCCESS;

    for (uint32_t i = 0; !result && i < plan->launch_count; i++)
        result = launch_one(&plan->launches[i], kernels[i], problem, memory, stream);
    return result;
}
