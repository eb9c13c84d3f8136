#include "kernels/launch/cuda_tensor_map.h"

#include "kernels/contract/tensor_map.h"

CUresult tensor_map_encode(const struct ovd_tensor_map *map, int dtype, void *address,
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
