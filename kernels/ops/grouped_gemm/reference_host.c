/* grouped_gemm on the CPU, a tile at a time, with sums in fp64. */
#include "kernels/ops/grouped_gemm/exact.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "ovd_half.h"

struct output {
    void *data;
    struct gemm_strides strides;
    int dtype;
    bool accumulate;
};

static void store(const struct output *out, const struct exact_tile *tile)
{
    const struct gemm_piece *part = &tile->part;

    for (int64_t i = 0; i < gemm_length(part->rows); i++) {
        for (int64_t j = 0; j < gemm_length(part->columns); j++) {
            int64_t at =
                gemm_at(out->strides, part->group, part->rows.first + i, part->columns.first + j);
            double old = out->accumulate ? ovd_load(out->dtype, out->data, at) : 0;
            ovd_store(out->dtype, out->data, at, (float)(old + tile->sum[i][j]));
        }
    }
}

void gemm_host_reference(const union ovd_arg *args)
{
    struct gemm gemm = gemm_from_layouts((int)args[8].integer, args[1].layout, args[3].layout,
                                         args[5].layout, args[7].layout);
    struct exact_inputs inputs = {&gemm, (int)args[9].integer, args[0].pointer, args[2].pointer};
    struct output out = {args[4].pointer, gemm.out, (int)args[10].integer, args[11].integer != 0};
    struct offset_range wanted = {args[12].integer, args[13].integer};
    struct exact_tile tile;
    long long cursor = 0;

    if (inputs.dtype == OVD_E4M3) {
        inputs.scale_a = args[14].pointer;
        inputs.scale_b = args[16].pointer;
        gemm_set_scales(&gemm, args[1].layout, args[15].layout, args[17].layout);
    }
    for (int64_t index = 0; index < gemm_piece_count(&gemm); index++) {
        struct gemm_piece piece = gemm_next_piece(&gemm, args[6].pointer, index, &cursor);
        if (out.accumulate && gemm_length(piece.depth) == 0)
            continue;
        for (int64_t i = 0; i < exact_tile_count(&piece); i++) {
            struct gemm_piece part = exact_tile_part(&piece, i);

            if (!gemm_piece_meets(&gemm, &part, wanted))
                continue;
            exact_compute(&inputs, part, &tile);
            store(&out, &tile);
        }
    }
}
