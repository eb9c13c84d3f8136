/* call_check and call_check_reach on random calls, against sums that cannot overflow. */
#include "base/array.h"
#include "dice.h"
#include "kernels/contract/call.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"
#include "unit.h"

#define CASES 200000
#define MAX_OFFSET_BYTES ((__int128)1 << 60)

enum { IN, SIDE, OUT, EXTRA, OPERAND_COUNT };

static int take_any(const struct ovd_problem *problem, struct error *err)
{
    (void)problem;
    (void)err;
    return 0;
}

static const struct op_operand OPERANDS[] = {
    [IN] = {"in", DTYPE_FLOATS},
    [SIDE] = {"side", DTYPE_FLOATS, .optional = true},
    [OUT] = {"out", DTYPE_FLOATS, .output = true, .optional = true, .may_replace = "in"},
    [EXTRA] = {"extra", DTYPE_FLOATS, .output = true, .optional = true},
};

/* Its contract takes anything, so every refusal is call_check's own. */
static const struct op ANY_OP = {"any", OPERANDS, .operand_count = OPERAND_COUNT,
                                 .check = take_any};

/* ---- Small calls, by marking each byte ---- */

struct marks {
    unsigned __int128 bytes; /* a bit for each that an element has */
    unsigned __int128 hull;  /* the same, with the gaps */
    bool repeats;
};

static struct marks marks_of(const struct call *call, int index)
{
    const struct ovd_operand *operand = &call->problem.operands[index];
    const struct ovd_layout *layout = &operand->layout;
    struct marks marks = {0};

    for (int row = 0; operand->dtype && row < layout->size[0]; row++) {
        for (int column = 0; column < layout->size[1]; column++) {
            int width = ovd_dtype_bytes(operand->dtype), first = (int)call->places[index].offset;
            int at = first + (int)(row * layout->stride[0] + column * layout->stride[1]) * width;
            unsigned __int128 one = 1, element = ((one << width) - 1) << at;

            marks.repeats |= (marks.bytes & element) != 0;
            marks.bytes |= element;
            marks.hull |= (one << (at + width)) - (one << first);
        }
    }
    return marks;
}

static struct call small_call(struct dice *dice)
{
    struct call call;

    call_init(&call, &ANY_OP);
    for (int i = 0; i < OPERAND_COUNT; i++) {
        struct ovd_operand *operand = &call.problem.operands[i];
        if (i != IN && dice_one_in(dice, 4))
            continue;
        operand->dtype = dice_one_in(dice, 2) ? OVD_F32 : OVD_F16;
        operand->layout.rank = 2;
        for (int d = 0; d < 2; d++) {
            operand->layout.size[d] = dice_one_in(dice, 12) ? 0 : 1 + dice_roll(dice, 3);
            operand->layout.stride[d] = dice_roll(dice, 5);
        }
        call.places[i].buffer = (uint64_t)dice_roll(dice, 3);
        call.places[i].offset = (uint64_t)dice_roll(dice, 12) * ovd_dtype_bytes(operand->dtype);
    }
    /* Chance alone would hardly ever put an output just over another tensor, or nearly so. */
    if (dice_one_in(dice, 3)) {
        int to = OUT + dice_one_in(dice, 4), from = IN + dice_one_in(dice, 4);
        struct ovd_operand *copy = &call.problem.operands[to];

        copy->layout = call.problem.operands[from].layout;
        copy->dtype = dice_one_in(dice, 8) ? OVD_F16 : call.problem.operands[from].dtype;
        copy->dtype = copy->layout.rank ? copy->dtype : 0;
        copy->layout.stride[0] += dice_one_in(dice, 8);
        call.places[to] = call.places[from];
        call.places[to].offset += dice_one_in(dice, 8) ? 4 : 0;
    }
    return call;
}

static bool is_exactly_in_place(const struct call *call)
{
    const struct ovd_operand *in = &call->problem.operands[IN], *out = &call->problem.operands[OUT];
    bool same = in->dtype == out->dtype && call->places[IN].offset == call->places[OUT].offset;

    for (int d = 0; d < 2; d++)
        same = same && in->layout.size[d] == out->layout.size[d] &&
               (in->layout.size[d] == 1 || in->layout.stride[d] == out->layout.stride[d]);
    return same;
}

/* An output may not so much as lie in the gaps of another tensor. */
static bool outputs_stand_apart(const struct call *call, const struct marks *marks, bool *in_place)
{
    *in_place = false;
    for (int out = OUT; out < OPERAND_COUNT; out++) {
        for (int other = 0; other < out; other++) {
            if (call->places[out].buffer != call->places[other].buffer ||
                !(marks[out].hull & marks[other].hull))
                continue;
            if (out != OUT || other != IN || !is_exactly_in_place(call))
                return false;
            *in_place = true;
        }
    }
    return true;
}

/* One dimension steps over all of the other. call_check need not take every other unique layout. */
static bool is_nested(const struct ovd_layout *layout)
{
    const long long *size = layout->size, *stride = layout->stride;

    return size[0] <= 1 || size[1] <= 1 || stride[0] > (size[1] - 1) * stride[1] ||
           stride[1] > (size[0] - 1) * stride[0];
}

static void test_overlaps_are_those_of_the_bytes(void **state)
{
    struct dice dice = {1};
    int accepted = 0, accepted_in_place = 0;

    (void)state;
    for (int i = 0; i < CASES; i++) {
        struct call call = small_call(&dice);
        struct marks marks[OPERAND_COUNT];
        struct error err = {0};
        bool in_place;

        for (int j = 0; j < OPERAND_COUNT; j++)
            marks[j] = marks_of(&call, j);
        bool valid = outputs_stand_apart(&call, marks, &in_place);
        for (int out = OUT; out < OPERAND_COUNT; out++)
            valid = valid && !marks[out].repeats && is_nested(&call.problem.operands[out].layout);

        if (!call_check(&call, &err) != valid)
            fail_msg("case %d: %s", i, valid ? err.message : "accepted");
        if (!valid)
            continue;
        assert_int_equal(call.problem.operands[OUT].in_place, in_place ? IN + 1 : 0);
        for (int j = 0; j < OPERAND_COUNT; j++) {
            int size = dice_roll(&dice, 120);
            bool inside = !(marks[j].bytes >> size) && call.places[j].offset <= (uint64_t)size;
            assert_int_equal(!call_check_reach(&call, j, (uint64_t)size, &err), inside);
        }
        accepted++;
        accepted_in_place += in_place;
    }
    assert_in_range(accepted, CASES / 10, CASES - CASES / 10);
    assert_true(accepted_in_place > CASES / 100);
}

/* ---- Huge calls, in 128 bits ---- */

/* Next to a power of two, where sums wrap and limits lie. 2^63 and beyond come out negative. */
static uint64_t near_an_edge(struct dice *dice)
{
    static const int POWERS[] = {0, 1, 1, 2, 2, 12, 16, 24, 31, 32, 46, 47, 48, 60, 62, 63};
    uint64_t power = UINT64_C(1) << POWERS[dice_roll(dice, ARRAY_COUNT(POWERS))];
    uint64_t near = power + (uint64_t)dice_roll(dice, 3) - 1;

    return dice_one_in(dice, 32) ? -near : near;
}

/* Saturates, far above any limit. */
static __int128 times(__int128 a, long long b)
{
    return a > INT64_MAX && b ? a : a * b;
}

/* The byte after the last of an f32 tensor, or -1 if it is over a limit. */
static __int128 end_of(const struct ovd_layout *layout, uint64_t offset)
{
    __int128 elements = 1, last = 0;
    bool empty = false, far = false;

    for (int d = 0; d < layout->rank; d++) {
        long long size = layout->size[d], stride = layout->stride[d];
        if (size < 0 || stride < 0)
            return -1;
        empty |= size == 0;
        elements = times(elements, size ? size : 1);
        far |= size > 1 && times(size, stride) > LAYOUT_MAX_ELEMENTS;
        last += far ? 0 : times(size - 1, stride);
    }
    if (elements > LAYOUT_MAX_ELEMENTS || (far && !empty) || offset > MAX_OFFSET_BYTES ||
        offset % 4)
        return -1;
    return offset + (empty ? 0 : (last + 1) * 4);
}

static struct call huge_call(struct dice *dice)
{
    struct ovd_layout layout = {1 + dice_roll(dice, dice_one_in(dice, 4) ? OVD_MAX_RANK : 2)};
    struct call call;

    for (int d = 0; d < layout.rank; d++) {
        layout.size[d] = dice_one_in(dice, 2) ? 2 : (long long)near_an_edge(dice);
        layout.stride[d] = (long long)near_an_edge(dice);
    }
    call_init(&call, &ANY_OP);
    call.problem.operands[IN].dtype = OVD_F32;
    call.problem.operands[IN].layout = layout;
    call.places[IN].offset = near_an_edge(dice) << (dice_one_in(dice, 8) ? 0 : 2);
    return call;
}

/* An output of one element, just inside the input and just outside it, at either end. */
static void check_neighbours(struct call call, uint64_t end)
{
    uint64_t first = call.places[IN].offset;
    const uint64_t offsets[] = {first - 4, first, end - 4, end};
    struct error err;

    call.problem.operands[EXTRA].dtype = OVD_F32;
    call.problem.operands[EXTRA].layout = (struct ovd_layout){1, {1}};
    for (size_t i = 0; i < ARRAY_COUNT(offsets); i++) {
        bool apart = offsets[i] < first || offsets[i] >= end;

        call.places[EXTRA] = (struct place){call.places[IN].buffer, offsets[i]};
        assert_int_equal(!call_check(&call, &err), apart && offsets[i] <= MAX_OFFSET_BYTES);
    }
}

static void test_nothing_wraps(void **state)
{
    struct dice dice = {2};
    int accepted = 0;

    (void)state;
    for (int i = 0; i < CASES; i++) {
        struct call call = huge_call(&dice);
        __int128 end = end_of(&call.problem.operands[IN].layout, call.places[IN].offset);
        struct error err = {0};

        if (!call_check(&call, &err) != (end >= 0))
            fail_msg("case %d: %s", i, end >= 0 ? err.message : "accepted");
        if (end < 0)
            continue;
        assert_true(end <= UINT64_MAX);
        assert_int_equal(call_check_reach(&call, IN, (uint64_t)end, &err), 0);
        if (end)
            assert_int_equal(call_check_reach(&call, IN, (uint64_t)end - 1, &err), ERR_INVALID);
        check_neighbours(call, (uint64_t)end);
        accepted++;
    }
    assert_in_range(accepted, CASES / 10, CASES - CASES / 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_overlaps_are_those_of_the_bytes),
        cmocka_unit_test(test_nothing_wraps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
