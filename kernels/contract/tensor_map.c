#include "kernels/contract/tensor_map.h"

#include <inttypes.h>

#define MAX_SIZE (INT64_C(1) << 32)
#define MAX_STRIDE (INT64_C(1) << 40)
#define MAX_BOX 256
#define LEAST_SWIZZLE_BYTES 32
#define LEAST_PROMOTION_BYTES 64

static int check_range(const char *field, int64_t value, int64_t least, int64_t most,
                       struct error *err)
{
    if (value < least || value > most)
        return error_set(err, ERR_INVALID, "%s is %" PRId64 ": expected %" PRId64 " to %" PRId64,
                         field, value, least, most);
    return 0;
}

/* The driver numbers both kinds of span: 0 for none, then 1 to 3 as it doubles. -1 for any other.
 */
static int span_code(int bytes, int least)
{
    return !bytes ? 0 : bytes == least ? 1 : bytes == 2 * least ? 2 : bytes == 4 * least ? 3 : -1;
}

static int check_span(const char *field, int bytes, int least, struct error *err)
{
    if (span_code(bytes, least) < 0)
        return error_set(err, ERR_INVALID, "%s is %d: expected 0, %d, %d or %d", field, bytes,
                         least, 2 * least, 4 * least);
    return 0;
}

int tensor_map_check(const struct ovd_tensor_map *map, int operand_count, struct error *err)
{
    if (check_range("operand", map->operand, 0, operand_count - 1, err) ||
        check_range("offset", map->offset, 0, MAX_STRIDE, err) ||
        check_range("rank", map->rank, 1, OVD_MAX_MAP_RANK, err) ||
        check_span("swizzle_bytes", map->swizzle_bytes, LEAST_SWIZZLE_BYTES, err) ||
        check_span("l2_promotion_bytes", map->l2_promotion_bytes, LEAST_PROMOTION_BYTES, err))
        return ERR_INVALID;
    if (map->stride[0] != 1)
        return error_set(err, ERR_INVALID, "the first stride is %" PRId64 ": expected 1",
                         map->stride[0]);
    for (int i = 0; i < map->rank; i++) {
        if (check_range("a size", map->size[i], 1, MAX_SIZE, err) ||
            check_range("a stride", map->stride[i], 0, MAX_STRIDE, err) ||
            check_range("a side of the box", map->box[i], 1, MAX_BOX, err))
            return ERR_INVALID;
    }
    return 0;
}

#if OVD_HAVE_CUDA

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
        (CUtensorMapSwizzle)span_code(map->swizzle_bytes, LEAST_SWIZZLE_BYTES),
        (CUtensorMapL2promotion)span_code(map->l2_promotion_bytes, LEAST_PROMOTION_BYTES),
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

#endif
