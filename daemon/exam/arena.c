#include "daemon/exam/arena.h"

#include <sys/param.h>

#define PASTURE_MIN_BYTES (256 << 10)
#define PASTURE_MAX_BYTES (64 << 20)
#define SINK_MAX_BYTES (16 * PAGE_BYTES)

/* Mapping takes time, and Linux limits a process's mappings. */
#define MAX_REPEATS 4096

#define UNLIMITED (UINT64_MAX / 4)

_Static_assert(FIELD_TWINS + OVD_MAX_OPERANDS == DIGEST_MAX_REGIONS,
               "one digest takes every field");

/* One way to lay out an exam. With no `kit` it only counts. */
struct division {
    struct arena *arena;
    const struct execution *execution;
    uint64_t input_limit; /* the most memory for an input; an output may have twice that */
    const struct instruments *kit;
    struct pages sink;
    uint64_t block_bytes, alias_bytes;
    bool failed;
};

static struct region take(struct division *division, uint64_t bytes)
{
    char *block = division->arena->block.at;
    struct region region = {block ? block + division->block_bytes : NULL,
                            roundup(bytes, ARENA_ALIGN_BYTES)};

    division->block_bytes += region.bytes;
    return region;
}

static uint64_t guarded(uint64_t bytes)
{
    return ARENA_GUARD_BYTES + ARENA_LINE_BYTES + bytes + ARENA_GUARD_BYTES;
}

static uint64_t sink_bytes(const struct division *division)
{
    return MIN(division->input_limit / 2 / PAGE_BYTES * PAGE_BYTES, SINK_MAX_BYTES);
}

static struct region take_input(struct division *division, int index, uint64_t bytes,
                                struct alias *alias)
{
    if (bytes <= division->input_limit)
        return take(division, bytes);
    *alias = alias_shape_periodic(&division->execution->problem->operands[index], bytes,
                                  division->input_limit);
    division->alias_bytes += alias->head + alias->period + alias->tail;
    division->failed |= alias->repeats > MAX_REPEATS ||
                        (division->kit && !alias_open_periodic(division->kit, alias));
    return alias->own;
}

static struct region take_output(struct division *division, int index, struct alias *alias)
{
    uint64_t bytes = call_operand_bytes(&division->execution->problem->operands[index]);

    if (bytes <= 2 * division->input_limit)
        return take(division, guarded(bytes));

    /* A slice keeps its place within an aligned block. */
    uint64_t slice = slicing_bytes(&division->arena->slicing, index) + ARENA_ALIGN_BYTES;
    uint64_t window = roundup(guarded(slice), PAGE_BYTES);
    division->alias_bytes += window;
    division->failed |=
        bytes / sink_bytes(division) > MAX_REPEATS ||
        (division->kit && !alias_open_window(division->kit, alias, window, bytes, division->sink));
    return alias->own;
}

static void take_operand(struct division *division, int index)
{
    const struct execution *execution = division->execution;
    const struct ovd_operand *operand = &execution->problem->operands[index];
    struct arena *arena = division->arena;
    uint64_t bytes = call_operand_bytes(operand);

    /* An input that is written over lies in its output's field. */
    if (!operand->dtype || call_replaced_by(execution->problem, index) >= 0)
        return;
    if (!execution->op->operands[index].output) {
        arena->fields.each[index] =
            take_input(division, index, guarded(bytes), &arena->aliases[index]);
        return;
    }
    for (int field = index; field < DIGEST_MAX_REGIONS; field += FIELD_TWINS)
        arena->fields.each[field] = take_output(division, index, &arena->aliases[field]);
    arena->flags[index] =
        (uint8_t *)take(division, bytes ? (uint64_t)ovd_rows(&operand->layout) : 0).at;
    if (op_updates(execution->op, execution->problem, index)) {
        struct alias *alias = &arena->before_aliases[index];
        char *own = take_input(division, index, bytes, alias).at;

        arena->before[index] = alias->whole ? alias->whole : own;
    }
}

/* Gives the memory that it takes in all, or UNLIMITED if it cannot be done. */
static uint64_t divide(struct division *division)
{
    const struct execution *execution = division->execution;
    struct arena *arena = division->arena;
    uint64_t pasture_limit = MIN(division->input_limit / 2, PASTURE_MAX_BYTES);

    *arena = (struct arena){.block = arena->block};
    if (!slicing_plan(&arena->slicing, execution->op, execution->problem,
                      2 * division->input_limit))
        return UNLIMITED;
    if (arena->slicing.count > 1) {
        division->alias_bytes += sink_bytes(division);
        if (division->kit)
            division->sink = division->kit->create(sink_bytes(division));
    }
    for (int i = 0; i < execution->op->operand_count; i++) {
        arena->operand_bytes += call_operand_bytes(&execution->problem->operands[i]);
        take_operand(division, i);
    }
    if (division->kit)
        division->kit->drop(division->sink);
    arena->fields.each[FIELD_WORKSPACE] =
        take(division, guarded((uint64_t)execution->plan->workspace_bytes));
    arena->reference_workspace =
        take(division, (uint64_t)execution->exam->reference_plan->workspace_bytes).at;
    arena->pasture =
        take(division, MIN(MAX(arena->operand_bytes / 4, PASTURE_MIN_BYTES), pasture_limit));
    arena->is_aliased = division->alias_bytes != 0;
    return division->failed ? UNLIMITED : division->block_bytes + division->alias_bytes;
}

static bool allocate(struct division counted, const struct instruments *kit)
{
    struct arena *arena = counted.arena;

    arena->block = (struct region){kit->allocate(counted.block_bytes), counted.block_bytes};
    return arena->block.at && divide(&(struct division){arena, counted.execution,
                                                        counted.input_limit, kit}) != UNLIMITED;
}

int arena_open(struct arena *arena, const struct execution *execution, bool may_alias,
               struct error *err)
{
    const struct exam_order *order = execution->exam;
    const struct instruments *kit = order->backend->instruments;
    uint64_t half_free = kit->free_bytes() / 2, room = MIN(order->terms.memory_bytes, half_free);
    struct division division = {arena, execution, UNLIMITED};

    *arena = (struct arena){0};

    uint64_t least = divide(&division);
    for (uint64_t limit = room / 2; may_alias && least > room && limit >= ALIAS_MIN_BYTES;
         limit -= limit / 16) {
        division = (struct division){arena, execution, limit};

        uint64_t bytes = divide(&division);
        least = MIN(least, bytes);
    }
    if (least <= room && allocate(division, kit))
        return 0;
    return error_set(err, ERR_LIMIT, "it needs %.1f MiB, and %s %.1f MiB", (double)least / 0x1p20,
                     room == half_free        ? "half of the free memory is"
                     : order->terms.gpu_bound ? "--gpu-memory leaves"
                                              : "trial_memory is",
                     (double)room / 0x1p20);
}

void arena_close(struct arena *arena, const struct instruments *kit)
{
    for (int i = 0; i < DIGEST_MAX_REGIONS; i++)
        alias_close(kit, &arena->aliases[i]);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        alias_close(kit, &arena->before_aliases[i]);
    if (arena->block.at)
        kit->release(arena->block.at, arena->block.bytes);
}
