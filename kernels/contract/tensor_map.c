#include "kernels/contract/tensor_map.h"

#include <inttypes.h>

#define MAX_SIZE (INT64_C(1) << 32)
#define MAX_STRIDE (INT64_C(1) << 40)
#define MAX_BOX 256

static int check_range(const char *field, int64_t value, int64_t least, int64_t most,
                       struct error *err)
{
    if (value < least || value > most)
        return error_set(err, ERR_INVALID, "%s is %" PRId64 ": expected %" PRId64 " to %" PRId64,
                         field, value, least, most);
    return 0;
}

int tensor_map_span_code(int bytes, int least)
{
    return !bytes ? 0 : bytes == least ? 1 : bytes == 2 * least ? 2 : bytes == 4 * least ? 3 : -1;
}

static int check_span(const char *field, int bytes, int least, struct error *err)
{
    if (tensor_map_span_code(bytes, least) < 0)
        return error_set(err, ERR_INVALID, "%s is %d: expected 0, %d, %d or %d", field, bytes,
                         least, 2 * least, 4 * least);
    return 0;
}

int tensor_map_check(const struct ovd_tensor_map *map, int operand_count, struct error *err)
{
    if (check_range("operand", map->operand, 0, operand_count - 1, err) ||
        check_range("offset", map->offset, 0, MAX_STRIDE, err) ||
        check_range("rank", map->rank, 1, OVD_MAX_MAP_RANK, err) ||
        check_span("swizzle_bytes", map->swizzle_bytes, TENSOR_MAP_LEAST_SWIZZLE_BYTES, err) ||
        check_span("l2_promotion_bytes", map->l2_promotion_bytes, TENSOR_MAP_LEAST_PROMOTION_BYTES,
                   err))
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
