#include <ovd_half.h>

enum { A, B, SCALE_A, SCALE_B, OFFS, OUT, BLOCK = 128 };

ovd_host_kernel grouped_gemm;

static const struct ovd_layout *layout_of(const union ovd_arg *args, int64_t operand)
{
    return args[2 * operand + 1].layout;
}

static void *data_of(const union ovd_arg *args, int64_t operand)
{
    return args[2 * operand].pointer;
}

static float load(const union ovd_arg *args, int operand, int64_t row, int64_t column)
{
    const long long *stride = layout_of(args, operand)->stride;

    return ovd_load(operand <= B ? OVD_E4M3 : OVD_F32, data_of(args, operand),
                    row * stride[0] + column * stride[1]);
}

static float dot(const union ovd_arg *args, int64_t row, int64_t column, int64_t first, int64_t end)
{
    float total = 0;

    for (int64_t block = first; block < end; block++) {
        float sum = 0;

        for (int64_t k = block * BLOCK; k < (block + 1) * BLOCK; k++)
            sum += load(args, A, row, k) * load(args, B, k, column);
        total += sum * load(args, SCALE_A, row, block) * load(args, SCALE_B, block, column);
    }
    return total;
}

void grouped_gemm(const union ovd_arg *args)
{
    const struct ovd_layout *out = layout_of(args, OUT);
    const int *offs = data_of(args, OFFS);
    int64_t blocks = layout_of(args, B)->size[0] / BLOCK, end = 0, number = 0;

    for (int64_t group = 0; group < out->size[0]; group++) {
        int64_t first = end, wanted = offs[group * layout_of(args, OFFS)->stride[0]] / BLOCK;

        end = wanted < first ? first : wanted > blocks ? blocks : wanted;
        for (int64_t i = 0; i < out->size[1] * out->size[2]; i++)
            ovd_store(OVD_BF16, data_of(args, OUT), ovd_offset(out, 3, number++),
                      dot(args, i / out->size[2], i % out->size[2], first, end));
    }
}
