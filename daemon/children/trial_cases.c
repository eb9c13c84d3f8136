#include "daemon/children/trial_cases.h"

#include <float.h>
#include <math.h>
#include <sys/param.h>

#include "base/array.h"
#include "base/text.h"
#include "kernels/check/random.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/resize.h"
#include "kernels/contract/shape.h"
#include "kernels/contract/vary.h"

/* The first rounds of data get every check. One has its tensors well aligned, and one badly. */
#define THOROUGH_ROUNDS 2
#define THOROUGH_REPEATS 32
#define EDGE_REPEATS 2
/* One in this many token counts has repeats. The number shares no factor with a usual tile. */
#define REPEATED_CASE_PERIOD 7

/* This many counts in a row have every remainder of every tile of up to that many tokens. */
#define CONSECUTIVE_COUNTS 256
#define SCATTERED_COUNTS 16

/* The most counts that run in the search for the largest, if the top of the class cannot. */
#define MAX_SEARCH_RUNS 5

/* Tokens are spread over up to this many dimensions. */
#define MAX_TOKEN_DIMS 3

enum stage { REQUESTED, USUAL_SCALARS, ROUNDS, OTHER_SCALARS, TOP, COUNTS, LAYOUTS, STAGE_COUNT };

/* The steps of the stage LAYOUTS. Each operand, and each pattern of token dimensions, has two. */
enum {
    TRANSPOSED,
    WIDE,
    TRANSPOSED_PADDED,
    PADDED,
    UNIT_DIMENSION,
    ONE_OPERAND,
    RANKS = ONE_OPERAND + 2 * OVD_MAX_OPERANDS,
    LAYOUT_STEPS = RANKS + 2 * ((2 << MAX_TOKEN_DIMS) - 2),
};

/* What a step of a stage gives. */
enum step { STEP_CASE, STEP_NOTHING, STEP_END };

/*
 * A rough model of what a case costs. Budgets are charged with this and not by the clock, so a busy
 * machine makes a trial longer, and never weaker.
 */
struct trial_costs {
    double fixed_us, bytes_per_us, multiply_adds_per_us;
    double budget_us[STAGE_COUNT]; /* 0 for no limit */
    unsigned repeats;              /* of a case that has any, but is not an edge */
};

static const struct trial_costs COSTS[BACKEND_COUNT] = {
    [BACKEND_HOST] = {150, 400, 1e3, {[ROUNDS] = 10e6, [LAYOUTS] = 0.2e6, [COUNTS] = 2e6}, 0},
    [BACKEND_CUDA] = {500, 300e3, 8e6, {[ROUNDS] = 2e6, [LAYOUTS] = 0.3e6, [COUNTS] = 1e6}, 1},
};

/* The cases that a stage runs, whatever they cost. */
static const unsigned LEAST_RUNS[STAGE_COUNT] = {[ROUNDS] = 4, [LAYOUTS] = 1, [COUNTS] = 2};

static double cost_us(const struct trial_cases *cases)
{
    const struct call *call = &cases->current.call;
    const struct trial_costs *costs = cases->costs;
    double us = costs->fixed_us + cases->kernel_us * (1 + costs->repeats);

    us += (double)call_total_bytes(&call->problem) / costs->bytes_per_us;
    if (call->op->multiply_adds)
        us += call->op->multiply_adds(&call->problem) / costs->multiply_adds_per_us;
    return us;
}

static enum step take_requested(struct trial_cases *cases, unsigned step)
{
    cases->current.options = (struct check_options){
        .round = step, .repeats = THOROUGH_REPEATS, .every_slice = true, .timed = step == 0};
    return step < THOROUGH_ROUNDS ? STEP_CASE : STEP_END;
}

static void set_scalar(struct trial_case *next, int index, double value)
{
    struct ovd_parameter *scalar = &next->call.problem.scalars[index];

    if (scalar->value == value)
        return;
    scalar->value = value;
    text_append(next->note, sizeof next->note, "%s%s=%g", *next->note ? " " : "", scalar->name,
                value);
}

/* Whether the class says that the scalar is zero, or gives its very value. */
static bool is_fixed(const struct call *call, int index)
{
    return op_shape_fixes_scalar(call->op, index) ||
           (op_attr_index(call->op, call->op->scalars[index].name) >= 0 &&
            call->problem.scalars[index].value == 0);
}

/*
 * A client's own scalars could make any kernel look right, as an eps of infinity does. So the first
 * rounds run again with the defaults, and later cases keep those if the planner takes them.
 */
static enum step take_usual_scalars(struct trial_cases *cases, unsigned step)
{
    struct trial_case *next = &cases->current;
    const struct op *op = next->call.op;

    for (int i = 0; i < op->scalar_count; i++) {
        if (!is_fixed(&next->call, i))
            set_scalar(next, i,
                       op_attr_index(op, op->scalars[i].name) >= 0 ? 1 : op->scalars[i].fallback);
    }
    next->options.round = step;
    return *next->note && step < THOROUGH_ROUNDS ? STEP_CASE : STEP_END;
}

static enum step take_round(struct trial_cases *cases, unsigned step)
{
    static const enum placement PLACEMENTS[] = {PLACED_AT_END, PLACED_AT_START, PLACED_AT_END,
                                                PLACED_BETWEEN_GUARDS};
    struct trial_case *next = &cases->current;

    /* The full round goes first, so that even a huge call has its highest offsets read. */
    unsigned round = THOROUGH_ROUNDS + step - 1;
    next->options.round = !step ? FILLER_FULL_ROUND : round + (round >= FILLER_FULL_ROUND);
    next->options.repeats = cases->costs->repeats;
    next->options.placement = PLACEMENTS[step % ARRAY_COUNT(PLACEMENTS)];
    return step < 2 || next->options.round < next->call.op->round_count(&next->call.problem)
               ? STEP_CASE
               : STEP_END;
}

/*
 * Doubles each requested scalar that is further from zero than any that the op lists. A value that
 * keeps growing then needs few trials.
 */
static void double_outliers(struct trial_cases *cases)
{
    struct trial_case *next = &cases->current;
    const struct op *op = next->call.op;

    for (int i = 0; i < op->scalar_count; i++) {
        double value = cases->requested_scalars[i].value, most = 0;

        for (int j = 0; j < op->scalars[i].other_count; j++)
            most = fmax(most, fabs(op->scalars[i].others[j]));
        if (most > 0 && fabs(value) > most && fabs(value) < FLT_MAX / 2)
            set_scalar(next, i, 2 * value);
    }
}

static enum step take_other_scalars(struct trial_cases *cases, unsigned step)
{
    struct trial_case *next = &cases->current;
    const struct op *op = next->call.op;

    if (step > ARRAY_COUNT(op->scalars->others))
        return STEP_END;
    if (step == ARRAY_COUNT(op->scalars->others))
        double_outliers(cases);
    for (int i = 0; i < op->scalar_count; i++) {
        if ((int)step < op->scalars[i].other_count && !is_fixed(&next->call, i))
            set_scalar(next, i, op->scalars[i].others[step]);
    }
    next->options.round = FILLER_FULL_ROUND;
    return *next->note ? STEP_CASE : STEP_NOTHING;
}

static bool has_passed(const struct trial_cases *cases, int64_t tokens)
{
    for (size_t i = 0; i < cases->count_count; i++) {
        if (cases->counts[i] == tokens)
            return true;
    }
    return false;
}

/* Gives the current case a token count of the class, or the nearest that its layout allows. */
static bool resize(struct trial_cases *cases, int64_t tokens)
{
    return tokens > cases->below && tokens <= cases->top &&
           (tokens == cases->counts[0] || resize_call(&cases->base, tokens, &cases->current.call));
}

static enum step take_new_count(struct trial_cases *cases, int64_t tokens)
{
    return resize(cases, tokens) && !has_passed(cases, resize_tokens(&cases->current.call))
               ? STEP_CASE
               : STEP_NOTHING;
}

/*
 * Finds the largest count that can run: the top of the class, or one just below it, since the
 * variant may depend on what divides the count. Failing those, it searches by halves, which keeps
 * to round numbers for a planner that takes only multiples.
 */
static enum step take_top(struct trial_cases *cases, unsigned step)
{
    static const int64_t BELOW_TOP[] = {0, 1, 2, 4, 8, 16, 32, 64, 128, 256};

    cases->current.options.round = FILLER_FULL_ROUND;
    cases->current.options.repeats = EDGE_REPEATS;
    if (isinf(cases->stage_us))
        return STEP_END;
    if (step < ARRAY_COUNT(BELOW_TOP)) {
        int64_t tokens = cases->top - BELOW_TOP[step];

        return tokens > cases->most_tokens ? take_new_count(cases, tokens) : STEP_NOTHING;
    }

    int64_t half = cases->below >> (step - ARRAY_COUNT(BELOW_TOP) + 1);
    if (cases->search_from + 2 * half <= cases->most_tokens)
        cases->search_from += 2 * half;
    if (!half || cases->most_tokens >= cases->top - 1 || cases->count_count > MAX_SEARCH_RUNS)
        return STEP_END;
    return cases->search_from + half > cases->most_tokens
               ? take_new_count(cases, cases->search_from + half)
               : STEP_NOTHING;
}

/*
 * A large call can afford only a few counts, so the likeliest to go wrong come first: a tile with
 * one token, one that lacks only one, and then tiles that are full, half full or nearly so.
 */
static enum step take_count(struct trial_cases *cases, unsigned step)
{
    static const int64_t FIRST[] = {1,  -1, 2, 3, 128, 64, 32, 16, 8, 4,   256,  129,  65,
                                    33, 17, 9, 5, 127, 63, 31, 15, 7, 512, 1024, 2048, 4096};
    int64_t span = cases->most_tokens - cases->below, above;

    if (step < 2)
        cases->current.options.repeats = EDGE_REPEATS;
    else if (step % REPEATED_CASE_PERIOD == 0)
        cases->current.options.repeats = cases->costs->repeats;
    if (step < ARRAY_COUNT(FIRST)) {
        above = FIRST[step] < 0 ? span + FIRST[step] : FIRST[step];
    } else if ((step -= ARRAY_COUNT(FIRST)) < SCATTERED_COUNTS) {
        above = 1 + (int64_t)((random_bits(1, step) >> 8) % (uint64_t)MAX(span, 1));
    } else if ((step -= SCATTERED_COUNTS) < CONSECUTIVE_COUNTS) {
        above = (1 + step) * resize_step(&cases->base);
    } else {
        return STEP_END;
    }
    if (cases->next_round % 8 == 0 && cases->stage_runs >= LEAST_RUNS[COUNTS])
        cases->current.options.placement = PLACED_AT_START;
    return above > span ? STEP_NOTHING : take_new_count(cases, cases->below + above);
}

static bool vary_every_operand(struct call *call, bool (*vary)(struct call *call, int operand))
{
    bool changed = false;

    for (int i = 0; i < call->op->operand_count; i++)
        changed |= vary(call, i);
    return changed;
}

/*
 * Spreads the tokens over `dims` dimensions, of which those in `units` have size 1. The inner ones
 * of the rest are small, and if the class has room, one is no power of two.
 */
static bool take_rank(struct trial_cases *cases, int dims, unsigned units)
{
    int64_t sizes[MAX_TOKEN_DIMS], inner = 1, tokens = cases->counts[0];
    int outermost = __builtin_ctz(~units);

    for (int dim = 0; dim < dims; dim++) {
        bool is_inner = dim > outermost && !(units >> dim & 1);

        sizes[dim] = !is_inner ? 1 : inner == 1 && cases->top >= 16 ? 3 : 2;
        inner *= sizes[dim];
    }
    tokens =
        tokens / inner * inner > cases->below ? tokens / inner * inner : roundup(tokens, inner);
    sizes[MIN(outermost, dims - 1)] = tokens / inner;
    return (outermost < dims ? tokens > inner : tokens == 1) && resize(cases, tokens) &&
           vary_token_dimensions(&cases->current.call, sizes, dims);
}

static void note_layouts(struct trial_case *next, const struct call *base)
{
    for (int i = 0; i < base->op->operand_count; i++) {
        const struct ovd_operand *operand = &next->call.problem.operands[i];
        const struct ovd_layout *old = &base->problem.operands[i].layout;
        struct ovd_layout strides = operand->layout;
        bool other_rank = strides.rank != old->rank;
        char text[LAYOUT_TEXT_BYTES];

        memcpy(strides.size, strides.stride, sizeof strides.size);
        if (other_rank || memcmp(strides.stride, old->stride, sizeof old->stride) != 0)
            text_append(next->note, sizeof next->note, "%s%s of %s %s", *next->note ? ", " : "",
                        operand->name, other_rank ? "sizes" : "strides",
                        layout_format(other_rank ? &operand->layout : &strides, text));
    }
}

static bool vary_layouts(struct trial_cases *cases, unsigned step)
{
    struct call *call = &cases->current.call;

    if (step == UNIT_DIMENSION)
        return vary_every_operand(call, vary_unit_dimension);
    /* These run at the largest count, so that the proof covers offsets beyond the first call's. */
    if (step < ONE_OPERAND) {
        bool transposes = step == TRANSPOSED || step == TRANSPOSED_PADDED;

        cases->current.options.round = FILLER_FULL_ROUND;
        cases->current.options.repeats = cases->costs->repeats;
        return resize(cases, cases->most_tokens) &&
               (!transposes || vary_every_operand(call, vary_transpose)) &&
               (step == TRANSPOSED ||
                vary_every_operand(call, step == WIDE ? vary_widen : vary_pad));
    }
    /* Each operand in turn is the only one with wider gaps, and then the only one with none. */
    if (step < RANKS) {
        int operand = (int)(step - ONE_OPERAND) / 2;

        return (step - ONE_OPERAND) % 2
                   ? vary_every_operand(call, vary_widen) && vary_pack(call, operand)
                   : vary_widen(call, operand);
    }

    /* The top bit of this number gives the count of dimensions, and the others mark the units. */
    unsigned pattern = (step - RANKS) / 2 + 2;
    int dims = 31 - __builtin_clz(pattern);
    return take_rank(cases, dims, pattern ^ 1U << dims) &&
           ((step - RANKS) % 2 == 0 || vary_every_operand(call, vary_unit_dimension));
}

static enum step take_layout(struct trial_cases *cases, unsigned step)
{
    if (step == LAYOUT_STEPS)
        return STEP_END;
    if (!vary_layouts(cases, step))
        return STEP_NOTHING;
    note_layouts(&cases->current, &cases->base);
    return STEP_CASE;
}

static bool is_spent(const struct trial_cases *cases)
{
    double budget_us = cases->costs->budget_us[cases->stage];

    return budget_us > 0 && cases->stage_us > budget_us &&
           (cases->stage_runs >= LEAST_RUNS[cases->stage] || isinf(cases->stage_us));
}

bool trial_cases_next(struct trial_cases *cases)
{
    static enum step (*const STAGES[STAGE_COUNT])(struct trial_cases *, unsigned) = {
        take_requested, take_usual_scalars, take_round, take_other_scalars,
        take_top,       take_count,         take_layout};

    while (cases->stage < STAGE_COUNT) {
        cases->current =
            (struct trial_case){cases->base,
                                {.round = cases->next_round, .placement = PLACED_AT_END},
                                .is_required = cases->stage < TOP};

        enum step step = is_spent(cases) ? STEP_END : STAGES[cases->stage](cases, cases->step++);
        if (step == STEP_CASE)
            return true;
        if (step == STEP_END) {
            cases->stage++;
            cases->step = cases->stage_runs = 0;
            cases->stage_us = 0;
        }
    }
    return false;
}

void trial_cases_start(struct trial_cases *cases, const struct call *requested,
                       enum backend backend)
{
    struct shape shape = shape_of(requested);
    struct value_range class = shape_class_counts(&shape);
    int64_t tokens = resize_tokens(requested);

    *cases = (struct trial_cases){
        .counts = {tokens},
        .count_count = 1,
        .least_tokens = tokens,
        .most_tokens = tokens,
        .costs = &COSTS[backend],
        .base = *requested,
        .below = class.max / 2,
        .top = class.max,
        .search_from = class.max / 2,
        .next_round = requested->op->round_count(&requested->problem),
    };
    memcpy(cases->requested_scalars, requested->problem.scalars, sizeof cases->requested_scalars);
    trial_cases_next(cases);
}

void trial_cases_too_large(struct trial_cases *cases, bool timed_out)
{
    cases->stage_runs++;
    cases->stage_us += timed_out ? INFINITY : cost_us(cases);
}

void trial_cases_passed(struct trial_cases *cases, double kernel_us)
{
    const struct trial_case *passed = &cases->current;
    int64_t tokens = resize_tokens(&passed->call);

    if (passed->options.timed)
        cases->kernel_us = kernel_us;
    if (cases->stage == USUAL_SCALARS && passed->options.round == THOROUGH_ROUNDS - 1)
        cases->base = passed->call;
    cases->stage_runs++;
    cases->stage_us += cost_us(cases);
    cases->next_round += cases->stage >= TOP;
    if (cases->stage == LAYOUTS || has_passed(cases, tokens) ||
        cases->count_count == TRIAL_CASES_MAX_COUNTS)
        return;
    cases->counts[cases->count_count++] = tokens;
    cases->least_tokens = MIN(cases->least_tokens, tokens);
    cases->most_tokens = MAX(cases->most_tokens, tokens);
}
