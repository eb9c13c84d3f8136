#include "kernels/ops/grouped_gemm/group_patterns.h"

#include <limits.h>
#include <sys/param.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/ops/grouped_gemm/mixed_groups.h"

#define LARGEST_TILE 256

/* The sizes of the groups that are not empty. */
enum sizes {
    MIXED, /* see mixed_groups.h; the rest of the pattern does not apply */
    RANDOM,
    EQUAL,
    ONES,
    SKEWED,         /* the first takes all but one token for each of the others */
    ALIGNED,        /* random multiples of a tile */
    NEARLY_ALIGNED, /* the same, give or take one */
    AROUND_TILE,    /* the pattern's `tile` and its multiples, give or take one */
};

/* Which groups are empty. */
enum empty {
    NO_GROUP,
    EVERY_GROUP,
    THREE_RUNS, /* at the start, in the middle and at the end */
    LEADING_RUN,
    TRAILING_RUN,
    BUT_FIRST,
    BUT_MIDDLE,
    BUT_LAST,
    BUT_ENDS,
    ALTERNATE,
    ANY_HALF,
};

/* The tokens past the last offset. The last group is sized to suit, except with THE_REST. */
enum unused { NO_TOKEN, ONE_TOKEN, A_FEW, MOST, THE_REST };

/* Bounds that a kernel must clamp. */
enum { NEGATIVE = 1, DECREASING = 2, PAST_END = 4, HUGE_MIDDLE = 8, HUGE_LAST = 16 };

enum { EVEN_GROUPS = 1, ODD_GROUPS = 2 };

struct pattern {
    enum sizes sizes;
    enum empty empty;
    enum unused unused;
    unsigned bad, nan;
    int tile;
};

/* By round. Rounds 3 and 7 have impulses, and 8 to 10 edge cases, so other rounds repeat theirs. */
static const struct pattern PATTERNS[GEMM_PATTERN_ROUNDS] = {
    {MIXED},
    {MIXED},
    {NEARLY_ALIGNED, THREE_RUNS, A_FEW},
    {RANDOM, .bad = NEGATIVE | DECREASING | HUGE_LAST},
    {RANDOM, BUT_LAST},
    {ALIGNED},
    {RANDOM, BUT_FIRST},
    {NEARLY_ALIGNED},
    {RANDOM, .nan = ODD_GROUPS},
    {NEARLY_ALIGNED, NO_GROUP, A_FEW, .nan = EVEN_GROUPS},
    {RANDOM, ALTERNATE, MOST},
    {RANDOM, EVERY_GROUP},
    {ONES, NO_GROUP, THE_REST},
    {RANDOM, BUT_ENDS},
    {RANDOM, BUT_MIDDLE, ONE_TOKEN},
    [FILLER_FULL_ROUND] = {EQUAL},
    {AROUND_TILE, NO_GROUP, THE_REST, .tile = 128},
    {AROUND_TILE, .tile = 64},
    {AROUND_TILE, .tile = 256},
    {AROUND_TILE, NO_GROUP, THE_REST, .tile = 32},
    {AROUND_TILE, .tile = 16},
    {AROUND_TILE, NO_GROUP, THE_REST, .tile = 8},
    {RANDOM, LEADING_RUN},
    {RANDOM, TRAILING_RUN},
    {RANDOM, .bad = DECREASING},
    {RANDOM, .bad = PAST_END},
    {RANDOM, .bad = NEGATIVE},
    {RANDOM, .bad = HUGE_MIDDLE},
    {RANDOM, ANY_HALF, MOST},
    {SKEWED},
    {ALIGNED, THREE_RUNS, THE_REST},
    {ONES, BUT_LAST, THE_REST},
};

/* A number below `count`. Each `index` gives an independent one. */
static int64_t pick(uint64_t seed, int64_t index, int64_t count)
{
    return (int64_t)(random_bits(~seed, (uint64_t)index) >> 16) % count;
}

/* A later round may be the only one at its token count, so it uses every token. */
static struct pattern pattern_of(unsigned round, uint64_t seed)
{
    static const enum sizes SIZES[] = {RANDOM, RANDOM, NEARLY_ALIGNED, ALIGNED};
    static const enum empty EMPTY[] = {NO_GROUP, NO_GROUP, ANY_HALF, THREE_RUNS};

    if (round < GEMM_PATTERN_ROUNDS)
        return PATTERNS[round];
    return (struct pattern){SIZES[pick(seed, -1, ARRAY_COUNT(SIZES))],
                            EMPTY[pick(seed, -2, ARRAY_COUNT(EMPTY))]};
}

/* Except in EVERY_GROUP, some group is left to take the tokens. */
static bool is_empty(enum empty empty, int64_t group, int64_t groups, uint64_t seed)
{
    int64_t last = groups - 1, run = MAX(groups / 4, 2), half = MIN(MAX(groups / 2, 2), last);

    switch (empty) {
    case NO_GROUP:
    case EVERY_GROUP:
        return empty == EVERY_GROUP;
    case THREE_RUNS:
        if (groups < 3 * run + 2)
            return group != last && (group || groups < 4);
        return group < run || group > last - run ||
               (group >= (groups - run) / 2 && group < (groups + run) / 2);
    case LEADING_RUN:
        return group < half;
    case TRAILING_RUN:
        return group > last - half;
    case BUT_FIRST:
        return group != 0;
    case BUT_MIDDLE:
        return group != groups / 2;
    case BUT_LAST:
        return group != last;
    case BUT_ENDS:
        return group != 0 && group != last;
    case ALTERNATE:
        return group % 2;
    case ANY_HALF:
        return group != pick(seed, -4, groups) && pick(seed + 1, group, 2);
    }
    return false;
}

static int64_t unused_of(enum unused unused, int64_t tokens)
{
    if (unused == A_FEW)
        return MIN(MAX(tokens / 16, 1), GEMM_FEW_UNUSED);
    return unused == MOST ? tokens - (tokens + 7) / 8 : unused == ONE_TOKEN;
}

/* The groups that are not empty, part of the way through giving them their sizes. */
struct dealing {
    struct pattern pattern;
    uint64_t seed;
    bool masked;
    int64_t done, left; /* groups */
    int64_t room;       /* the tokens that remain, or in the masked form that each group has */
};

/* It may exceed the room. */
static int64_t next_size(const struct dealing *dealing)
{
    enum sizes sizes = dealing->pattern.sizes;
    int64_t sharers = dealing->masked ? 1 : MAX(dealing->left, 1), share = dealing->room / sharers;
    int64_t most = dealing->masked ? share : 2 * share - 1, tile = LARGEST_TILE;
    int64_t turn = dealing->done + pick(dealing->seed, -5, 3), nudge = 1 - turn % 3;

    if (sizes == AROUND_TILE)
        return dealing->pattern.tile * (1 + dealing->done / 3 % 3) + nudge;
    if (sizes == ONES || sizes == SKEWED)
        return sizes == SKEWED && !dealing->done ? MAX(dealing->room - sharers + 1, 1) : 1;
    if (sizes == EQUAL)
        return share;
    /* With more groups than tokens, scatter the tokens. */
    if (!share)
        return pick(dealing->seed, dealing->done, sharers) < dealing->room;

    int64_t size = 1 + pick(dealing->seed, dealing->done, most);
    while (tile > MAX(most / 2, 1))
        tile /= 2;
    return sizes == RANDOM ? size : MAX(size / tile, 1) * tile + (sizes == ALIGNED ? 0 : nudge);
}

static void deal(const struct gemm *gemm, struct pattern pattern, uint64_t seed, int64_t tokens,
                 int *bounds)
{
    struct dealing dealing = {pattern, seed, gemm->form == GEMM_FORM_MASKED};
    int64_t end = 0;

    /* With one token, leaving it unused would test nothing. */
    dealing.room = tokens - (tokens > 1 ? unused_of(pattern.unused, tokens) : 0);
    for (int64_t group = 0; group < gemm->groups; group++)
        dealing.left += !is_empty(pattern.empty, group, gemm->groups, seed);
    for (int64_t group = 0; group < gemm->groups; group++) {
        int64_t size = 0;

        if (!is_empty(pattern.empty, group, gemm->groups, seed)) {
            bool takes_all = dealing.left == 1 && pattern.unused != THE_REST;

            size = takes_all ? dealing.room : gemm_clamp(next_size(&dealing), 0, dealing.room);
            dealing.done++;
            dealing.left--;
        }
        dealing.room -= dealing.masked ? 0 : size;
        end = dealing.masked ? size : end + size;
        bounds[group] = (int)end;
    }
}

static void spoil(unsigned bad, int64_t groups, int64_t tokens, int *bounds)
{
    int64_t middle = groups / 2, last = groups - 1;

    /* The second offset rises again, but stays below the highest so far. */
    if (bad & DECREASING && groups > 1) {
        int before = bounds[middle - 1];

        bounds[middle] = before / 3;
        if (middle + 1 < last)
            bounds[middle + 1] = before / 3 * 2;
    }
    if (bad & NEGATIVE) {
        bounds[0] = -3;
        if (groups > 2)
            bounds[last - 1] = INT_MIN;
    }
    if (bad & PAST_END) {
        bounds[last] = (int)MIN(tokens + 1, INT_MAX);
        if (groups > 2)
            bounds[last - 1] = (int)MIN(tokens + LARGEST_TILE + 1, INT_MAX);
    }
    if (bad & (HUGE_MIDDLE | HUGE_LAST))
        bounds[bad & HUGE_LAST ? last : last / 2] = INT_MAX;
}

void gemm_pattern_bounds(const struct gemm *gemm, unsigned round, uint64_t seed, int *bounds)
{
    struct pattern pattern = pattern_of(round, seed);
    int64_t tokens =
        MIN(gemm->form == GEMM_FORM_MASKED ? gemm->m : gemm_divided_size(gemm), INT_MAX);
    /* Where offsets are rounded down to blocks, deal out blocks, and test the rounding too. */
    bool by_blocks = gemm->form == GEMM_FORM_K && gemm->scaling == GEMM_BLOCK_SCALED;
    int64_t over = round % 2 ? 1 + pick(seed, -6, GEMM_SCALE_BLOCK - 1) : 0;

    if (pattern.sizes == MIXED) {
        gemm_mixed_groups(gemm, seed, bounds);
        return;
    }
    deal(gemm, pattern, seed, by_blocks ? tokens / GEMM_SCALE_BLOCK : tokens, bounds);
    for (int64_t group = 0; by_blocks && group < gemm->groups; group++)
        bounds[group] = (int)MIN((int64_t)bounds[group] * GEMM_SCALE_BLOCK + over, tokens);
    if (gemm->groups)
        spoil(pattern.bad, gemm->groups, tokens, bounds);
}

bool gemm_pattern_has_nan(unsigned round, int64_t group)
{
    return round < GEMM_PATTERN_ROUNDS &&
           PATTERNS[round].nan & (group % 2 ? ODD_GROUPS : EVEN_GROUPS);
}
