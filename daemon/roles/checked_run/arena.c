#include "daemon/roles/checked_run/arena.h"

#include <sys/param.h>

#define PASTURE_MIN_BYTES (256 << 10)
#define PASTURE_MAX_BYTES (64 << 20)
#define SINK_MAX_BYTES (16 * PAGE_BYTES)

/* Mapping takes time, and Linux limits a process's mappings. */
#define MAX_REPEATS 4096

#define UNLIMITED (UINT64_MAX / 4)

_Static_assert(FIELD_TWINS + OVD_MAX_OPERANDS == DIGEST_MAX_REGIONS,
               "one digest takes every field");

/* The fields' memory under one limit. With no instruments in `kit`, it is counted and not taken. */
struct allotment {
    struct arena *arena;
    const struct execution *execution;
    uint64_t input_limit; /* the most memory for an input; an output may have twice that */
    const struct instruments *kit;
    struct pages sink;
    uint64_t block_bytes, alias_bytes;
    bool failed;
};

static struct region take(struct allotment *allotment, uint64_t bytes)
{
    char *block = allotment->arena->block.at;
    struct region region = {block ? block + allotment->block_bytes : NULL,
                            roundup(bytes, ARENA_ALIGN_BYTES)};

    allotment->block_bytes += region.bytes;
    return region;
}

static uint64_t guarded(uint64_t bytes)
{
    return ARENA_GUARD_BYTES + ARENA_LINE_BYTES + bytes + ARENA_GUARD_BYTES;
}

static uint64_t sink_bytes(const struct allotment *allotment)
{
    return MIN(allotment->input_limit / 2 / PAGE_BYTES * PAGE_BYTES, SINK_MAX_BYTES);
}

static struct region take_input(struct allotment *allotment, int index, uint64_t bytes,
                                struct alias *alias)
{
    if (bytes <= allotment->input_limit)
        return take(allotment, bytes);
    *alias = alias_shape_periodic(&allotment->execution->problem->operands[index], bytes,
                                  allotment->input_limit);
    allotment->alias_bytes += alias->head + alias->period + alias->tail;
    allotment->failed |= alias->repeats > MAX_REPEATS ||
                         (allotment->kit && !alias_open_periodic(allotment->kit, alias));
    return alias->own;
}

static struct region take_output(struct allotment *allotment, int index, struct alias *alias)
{
    uint64_t bytes = call_operand_bytes(&allotment->execution->problem->operands[index]);

    if (bytes <= 2 * allotment->input_limit)
        return take(allotment, guarded(bytes));

    /* A slice keeps its place within an aligned block. */
    uint64_t slice = slicing_bytes(&allotment->arena->slicing, index) + ARENA_ALIGN_BYTES;
    uint64_t window = roundup(guarded(slice), PAGE_BYTES);
    allotment->alias_bytes += window;
    allotment->failed |= bytes / sink_bytes(allotment) > MAX_REPEATS ||
                         (allotment->kit && !alias_open_window(allotment->kit, alias, window, bytes,
                                                               allotment->sink));
    return alias->own;
}

static void take_operand(struct allotment *allotment, int index)
{
    const struct execution *execution = allotment->execution;
    const struct ovd_operand *operand = &execution->problem->operands[index];
    struct arena *arena = allotment->arena;
    uint64_t bytes = call_operand_bytes(operand);

    /* An input that is written over lies in its output's field. */
    if (!operand->dtype || call_replaced_by(execution->problem, index) >= 0)
        return;
    if (!execution->op->operands[index].output) {
        arena->fields.each[index] =
            take_input(allotment, index, guarded(bytes), &arena->aliases[index]);
        return;
    }
    for (int field = index; field < DIGEST_MAX_REGIONS; field += FIELD_TWINS)
        arena->fields.each[field] = take_output(allotment, index, &arena->aliases[field]);
    arena->flags[index] =
        (uint8_t *)take(allotment, bytes ? (uint64_t)ovd_rows(&operand->layout) : 0).at;
    if (op_updates(execution->op, execution->problem, index)) {
        struct alias *alias = &arena->before_aliases[index];
        char *own = take_input(allotment, index, bytes, alias).at;

        arena->before[index] = alias->whole ? alias->whole : own;
    }
}

/* Gives the memory that it takes in all, or UNLIMITED if it cannot be done. */
static uint64_t allot(struct allotment *allotment)
{
    const struct execution *execution = allotment->execution;
    struct arena *arena = allotment->arena;
    uint64_t pasture_limit = MIN(allotment->input_limit / 2, PASTURE_MAX_BYTES);

    *arena = (struct arena){.block = arena->block};
    if (!slicing_plan(&arena->slicing, execution->op, execution->problem,
                      2 * allotment->input_limit))
        return UNLIMITED;
    if (arena->slicing.count > 1) {
        allotment->alias_bytes += sink_bytes(allotment);
        if (allotment->kit)
            allotment->sink = allotment->kit->create(sink_bytes(allotment));
    }
    for (int i = 0; i < execution->op->operand_count; i++) {
        arena->operand_bytes += call_operand_bytes(&execution->problem->operands[i]);
        take_operand(allotment, i);
    }
    if (allotment->kit)
        allotment->kit->drop(allotment->sink);
    arena->fields.each[FIELD_WORKSPACE] =
        take(allotment, guarded((uint64_t)execution->plan->workspace_bytes));
    arena->reference_workspace =
        take(allotment, (uint64_t)execution->exam->reference_plan->workspace_bytes).at;
    arena->pasture =
        take(allotment, MIN(MAX(arena->operand_bytes / 4, PASTURE_MIN_BYTES), pasture_limit));
    arena->is_aliased = allotment->alias_bytes != 0;
    return allotment->failed ? UNLIMITED : allotment->block_bytes + allotment->alias_bytes;
}

static bool allocate(struct allotment counted, const struct instruments *kit)
{
    struct arena *arena = counted.arena;

    arena->block = (struct region){kit->allocate(counted.block_bytes), counted.block_bytes};
    return arena->block.at && allot(&(struct allotment){arena, counted.execution,
                                                        counted.input_limit, kit}) != UNLIMITED;
}

int arena_open(struct arena *arena, const struct execution *execution, bool may_alias,
               struct error *err)
{
    const struct check_order *order = execution->exam;
    const struct instruments *kit = order->backend->instruments;
    uint64_t half_free = kit->free_bytes() / 2, room = MIN(order->terms.memory_bytes, half_free);
    struct allotment allotment = {arena, execution, UNLIMITED};

    *arena = (struct arena){0};

    uint64_t least = allot(&allotment);
    for (uint64_t limit = room / 2; may_alias && least > room && limit >= ALIAS_MIN_BYTES;
         limit -= limit / 16) {
        allotment = (struct allotment){arena, execution, limit};

        uint64_t bytes = allot(&allotment);
        least = MIN(least, bytes);
    }
    if (least <= room && allocate(allotment, kit))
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
