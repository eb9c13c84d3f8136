#include "kernels/contract/layout.h"

#include "base/text.h"

static bool product_fits(long long a, long long b, long long *product)
{
    return !__builtin_mul_overflow(a, b, product) && *product <= LAYOUT_MAX_ELEMENTS;
}

int layout_check(struct ovd_layout *layout, struct error *err)
{
    long long elements = 1, reach;
    bool empty = false;

    if (layout->rank < 1 || layout->rank > OVD_MAX_RANK)
        return error_set(err, ERR_INVALID, "has %lld dimensions: expected 1 to %d", layout->rank,
                         OVD_MAX_RANK);
    for (int i = 0; i < layout->rank; i++) {
        if (layout->size[i] < 0 || layout->stride[i] < 0)
            return error_set(
                err, ERR_INVALID,
                "has size %lld and stride %lld in dimension %d: neither may be negative",
                layout->size[i], layout->stride[i], i);
        /* Bound the other sizes even in an empty tensor, as their product is its row count. */
        if (layout->size[i] == 0)
            empty = true;
        else if (!product_fits(elements, layout->size[i], &elements))
            return error_set(err, ERR_LIMIT, "has more than 2^48 elements");
    }
    for (int i = 0; i < OVD_MAX_RANK; i++) {
        if (i >= layout->rank)
            layout->size[i] = 0;
        if (empty || layout->size[i] <= 1)
            layout->stride[i] = 0;
        if (!product_fits(layout->size[i], layout->stride[i], &reach))
            return error_set(err, ERR_LIMIT, "reaches past 2^48 elements in dimension %d", i);
    }
    return 0;
}

struct ovd_layout layout_contiguous(long long rank, const long long *sizes)
{
    struct ovd_layout layout = {.rank = rank};
    long long stride = 1;

    for (long long i = (rank < OVD_MAX_RANK ? rank : OVD_MAX_RANK) - 1; i >= 0; i--) {
        layout.size[i] = sizes[i];
        layout.stride[i] = stride;
        if (sizes[i] < 0 || !product_fits(stride, sizes[i], &stride))
            stride = 0;
    }
    return layout;
}

int64_t layout_elements(const struct ovd_layout *layout)
{
    return ovd_rows(layout) * ovd_columns(layout);
}

bool layout_same_sizes(const struct ovd_layout *a, const struct ovd_layout *b)
{
    return a->rank == b->rank && memcmp(a->size, b->size, (size_t)a->rank * sizeof *a->size) == 0;
}

int64_t layout_span(const struct ovd_layout *layout)
{
    int64_t span = 1;

    for (int i = 0; i < layout->rank; i++)
        span += (layout->size[i] - 1) * layout->stride[i];
    return layout_elements(layout) ? span : 0;
}

bool layout_is_dense(const struct ovd_layout *layout)
{
    return layout_span(layout) == layout_elements(layout);
}

/* Each dimension's stride must exceed all that the dimensions with smaller strides can reach. */
bool layout_is_unique(const struct ovd_layout *layout)
{
    if (layout_elements(layout) == 0)
        return true;
    for (int i = 0; i < layout->rank; i++) {
        int64_t inner_reach = 0;
        for (int j = 0; j < layout->rank; j++) {
            if (j != i && layout->stride[j] <= layout->stride[i])
                inner_reach += (layout->size[j] - 1) * layout->stride[j];
        }
        if (layout->size[i] > 1 && layout->stride[i] <= inner_reach)
            return false;
    }
    return true;
}

int layout_next_outer(const struct ovd_layout *layout, int inner)
{
    int64_t least = inner < 0 ? 0 : layout->stride[inner];
    int outer = -1;

    for (int d = 0; d < layout->rank; d++) {
        if (layout->stride[d] > least && (outer < 0 || layout->stride[d] < layout->stride[outer]))
            outer = d;
    }
    return outer;
}

int64_t layout_gap(const struct ovd_layout *layout, int inner, int dim)
{
    return layout->stride[dim] - (inner < 0 ? 1 : layout->size[inner] * layout->stride[inner]);
}

struct ovd_layout layout_transposed(const struct ovd_layout *layout)
{
    struct ovd_layout swapped = *layout;
    long long last = layout->rank - 1;

    for (int i = 0; i < 2; i++) {
        swapped.size[last - i] = layout->size[last - !i];
        swapped.stride[last - i] = layout->stride[last - !i];
    }
    return swapped;
}

struct ovd_layout layout_by_address(const struct ovd_layout *layout)
{
    struct ovd_layout sorted = {.rank = layout->rank};

    for (int i = 0; i < layout->rank; i++) {
        int place = 0;
        for (int j = 0; j < layout->rank; j++)
            place += layout->stride[j] > layout->stride[i] ||
                     (layout->stride[j] == layout->stride[i] && j < i);
        sorted.size[place] = layout->size[i];
        sorted.stride[place] = layout->stride[i];
    }
    return ovd_collapse(&sorted, sorted.rank);
}

void layout_copy(const struct ovd_layout *layout, int element_bytes, void *to, const void *from)
{
    struct ovd_layout walk = layout_by_address(layout);
    int64_t run = 1;

    if (walk.rank && walk.stride[walk.rank - 1] == 1)
        run = walk.size[--walk.rank];
    for (int64_t i = 0, total = layout_elements(layout); i * run < total; i++) {
        int64_t at = ovd_offset(&walk, walk.rank, i) * element_bytes;
        memcpy((char *)to + at, (const char *)from + at, (size_t)(run * element_bytes));
    }
}

char *layout_format(const struct ovd_layout *layout, char out[LAYOUT_TEXT_BYTES])
{
    text_copy(out, LAYOUT_TEXT_BYTES, "[");
    for (int i = 0; i < layout->rank; i++)
        text_append(out, LAYOUT_TEXT_BYTES, "%s%lld", i ? ", " : "", layout->size[i]);
    text_append(out, LAYOUT_TEXT_BYTES, "]");
    return out;
}
