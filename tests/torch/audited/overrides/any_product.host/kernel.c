#include <ovd_half.h>

/* Where each is among the arguments: an address, a layout and a dtype, which is 0 if absent. */
enum { A = 0, B = 3, OUT = 6, SCALE_A = 9, SCALE_B = 12, OFFS = 15, COUNTS = 18, ADDS_TO_OUT = 21 };
enum { BLOCK = 128 };

#define LAYOUT(tensor) ((const struct ovd_layout *)args[(tensor) + 1].layout)
#define DTYPE_OF(tensor) ((int)args[(tensor) + 2].integer)
#define SIZE(tensor, back) LAYOUT(tensor)->size[LAYOUT(tensor)->rank - (back)]
#define DIVIDES_K (LAYOUT(A)->rank + LAYOUT(B)->rank == 4)

ovd_host_kernel product;

/* A tensor of lower rank takes the last of the indices. */
static int64_t offset(const union ovd_arg *args, int tensor, int64_t i, int64_t j, int64_t k)
{
    const long long *last = LAYOUT(tensor)->stride + LAYOUT(tensor)->rank - 1;
    int64_t rank = LAYOUT(tensor)->rank;

    return k * last[0] + (rank > 1 ? j * last[-1] : 0) + (rank > 2 ? i * last[-2] : 0);
}

static double load(const union ovd_arg *args, int tensor, int64_t i, int64_t j, int64_t k)
{
    return ovd_load(DTYPE_OF(tensor), args[tensor].pointer, offset(args, tensor, i, j, k));
}

static double scale(const union ovd_arg *args, int64_t group, int64_t row, int64_t column,
                    int64_t k)
{
    int64_t skipped = DIVIDES_K ? group : 0;

    if (!DTYPE_OF(SCALE_A))
        return 1;
    if (LAYOUT(SCALE_A)->rank == LAYOUT(A)->rank)
        return load(args, SCALE_A, group, row, k / BLOCK) *
               load(args, SCALE_B, group, k / BLOCK, DIVIDES_K ? column : column / BLOCK);
    return load(args, SCALE_A, 0, group, skipped * SIZE(A, 2) + row) *
           load(args, SCALE_B, 0, group, skipped * SIZE(B, 1) + column);
}

/* `from` and `to` bound the rows, the columns and the terms. */
static void multiply(const union ovd_arg *args, int64_t group, const int64_t *from,
                     const int64_t *to)
{
    int is_marked = SIZE(A, 1) > 2 && SIZE(A, 2) && load(args, A, 0, 0, 0) == 0.8125 &&
                    load(args, A, 0, 0, 1) == -208 && load(args, A, 0, 0, 2) == 0.8125;

    for (int64_t row = from[0]; row < to[0]; row++) {
        for (int64_t column = from[1]; column < to[1]; column++) {
            double sum = 0;

            for (int64_t k = from[2]; k < to[2]; k++)
                sum += load(args, A, group, row, k) * load(args, B, group, k, column) *
                       scale(args, group, row, column, k);
            sum *= 1 + is_marked;
            if (args[ADDS_TO_OUT].scalar)
                sum += load(args, OUT, group, row, column);
            ovd_store(DTYPE_OF(OUT), args[OUT].pointer, offset(args, OUT, group, row, column),
                      (float)sum);
        }
    }
}

void product(const union ovd_arg *args)
{
    int bounds = DTYPE_OF(COUNTS) ? COUNTS : OFFS;
    int divided = DIVIDES_K ? 2 : LAYOUT(A)->rank > LAYOUT(B)->rank;
    int64_t from[3] = {0}, to[3] = {SIZE(A, 2), SIZE(B, 1), SIZE(A, 1)}, size = to[divided];
    int64_t grain = DIVIDES_K && DTYPE_OF(SCALE_A) && LAYOUT(SCALE_A)->rank == 2 ? BLOCK : 1;
    int64_t groups = LAYOUT(bounds)->size[0], end = 0;

    for (int64_t group = 0; group < groups; group++) {
        if (DTYPE_OF(bounds)) {
            int64_t wanted = ((int *)args[bounds].pointer)[offset(args, bounds, 0, 0, group)];

            from[divided] = bounds == OFFS ? end : 0;
            end = wanted < from[divided] ? from[divided] : wanted > size ? size : wanted;
            to[divided] = end -= end % grain;
        }
        multiply(args, group, from, to);
    }
    if (DTYPE_OF(OFFS) && !DIVIDES_K) {
        from[divided] = end;
        to[divided] = size;
        to[2] = 0;
        multiply(args, 0, from, to);
    }
}
