#include "daemon/roles/checked_run/arena.h"

#include <sys/param.h>

#define NEIGHBOUR_MIN_BYTES (256 << 10)
#define NEIGHBOUR_MAX_BYTES (64 << 20)
#define SINK_MAX_BYTES (16 * PAGE_BYTES)

/* Bounds how often the same pages are mapped. Mapping is slow, and Linux limits the count. */
#define MAX_REPEATS 4096

#define UNLIMITED (UINT64_MAX / 4)

_Static_assert(BUFFER_EXPECTED + OVD_MAX_OPERANDS == DIGEST_MAX_REGIONS,
               "one digest takes every buffer");

/* One attempt to lay out the arena under a limit. If `device` is NULL, it only counts the bytes. */
struct arena_builder {
    struct arena *arena;
    const struct execution *execution;
    const struct ovd_plan *reference_plan;
    /* A larger input becomes an alias, and so does an output of more than twice this. */
    uint64_t input_limit;
    const struct primitives *device;
    struct pages sink;
    uint64_t block_bytes, alias_bytes;
    bool failed;
};

/* Takes the next bytes of the arena's one allocation. */
static struct region take(struct arena_builder *builder, uint64_t bytes)
{
    char *block = builder->arena->block.at;
    struct region region = {block ? block + builder->block_bytes : NULL,
                            roundup(bytes, ARENA_ALIGN_BYTES)};

    builder->block_bytes += region.bytes;
    return region;
}

static uint64_t with_guards(uint64_t bytes)
{
    return ARENA_GUARD_BYTES + ARENA_LINE_BYTES + bytes + ARENA_GUARD_BYTES;
}

static uint64_t sink_bytes(const struct arena_builder *builder)
{
    return MIN(builder->input_limit / 2 / PAGE_BYTES * PAGE_BYTES, SINK_MAX_BYTES);
}

static struct region take_input(struct arena_builder *builder, int index, uint64_t bytes,
                                struct alias *alias)
{
    if (bytes <= builder->input_limit)
        return take(builder, bytes);
    *alias = alias_shape_periodic(&builder->execution->problem->operands[index], bytes,
                                  builder->input_limit);
    builder->alias_bytes += alias->head + alias->period + alias->tail;
    builder->failed |= alias->repeats > MAX_REPEATS ||
                       (builder->device && !alias_open_periodic(builder->device, alias));
    return alias->own;
}

static struct region take_output(struct arena_builder *builder, int index, struct alias *alias)
{
    uint64_t bytes = call_operand_bytes(&builder->execution->problem->operands[index]);

    if (bytes <= 2 * builder->input_limit)
        return take(builder, with_guards(bytes));

    /* The extra bytes let a slice keep its address modulo ARENA_ALIGN_BYTES. */
    uint64_t slice = slicing_bytes(&builder->arena->slicing, index) + ARENA_ALIGN_BYTES;
    uint64_t window = roundup(with_guards(slice), PAGE_BYTES);
    builder->alias_bytes += window;
    builder->failed |= bytes / sink_bytes(builder) > MAX_REPEATS ||
                       (builder->device &&
                        !alias_open_window(builder->device, alias, window, bytes, builder->sink));
    return alias->own;
}

static void take_operand(struct arena_builder *builder, int index)
{
    const struct execution *execution = builder->execution;
    const struct ovd_operand *operand = &execution->problem->operands[index];
    struct arena *arena = builder->arena;
    uint64_t bytes = call_operand_bytes(operand);

    /* An input that is written in place has no buffer of its own: it lies in its output's. */
    if (!operand->dtype || call_replaced_by(execution->problem, index) >= 0)
        return;
    if (!execution->op->operands[index].output) {
        arena->buffers.each[index] =
            take_input(builder, index, with_guards(bytes), &arena->aliases[index]);
        return;
    }
    for (int buffer = index; buffer < DIGEST_MAX_REGIONS; buffer += BUFFER_EXPECTED)
        arena->buffers.each[buffer] = take_output(builder, index, &arena->aliases[buffer]);
    arena->flags[index] =
        (uint8_t *)take(builder, bytes ? (uint64_t)ovd_rows(&operand->layout) : 0).at;
    if (op_updates(execution->op, execution->problem, index)) {
        struct alias *alias = &arena->before_aliases[index];
        char *own = take_input(builder, index, bytes, alias).at;

        arena->before[index] = alias->whole ? alias->whole : own;
    }
}

/* Lays out the whole arena. Returns the bytes that it takes, or UNLIMITED if it cannot be done. */
static uint64_t lay_out(struct arena_builder *builder)
{
    const struct execution *execution = builder->execution;
    struct arena *arena = builder->arena;
    uint64_t neighbour_limit = MIN(builder->input_limit / 2, NEIGHBOUR_MAX_BYTES);

    *arena = (struct arena){.block = arena->block};
    if (!slicing_plan(&arena->slicing, execution->op, execution->problem, 2 * builder->input_limit))
        return UNLIMITED;
    if (arena->slicing.count > 1) {
        builder->alias_bytes += sink_bytes(builder);
        if (builder->device)
            builder->sink = builder->device->create_pages(sink_bytes(builder));
    }
    for (int i = 0; i < execution->op->operand_count; i++) {
        arena->operand_bytes += call_operand_bytes(&execution->problem->operands[i]);
        take_operand(builder, i);
    }
    if (builder->device)
        builder->device->release_pages(builder->sink);
    arena->buffers.each[BUFFER_WORKSPACE] =
        take(builder, with_guards((uint64_t)execution->plan->workspace_bytes));
    arena->reference_workspace =
        take(builder, (uint64_t)builder->reference_plan->workspace_bytes).at;
    arena->neighbour_memory =
        take(builder, MIN(MAX(arena->operand_bytes / 4, NEIGHBOUR_MIN_BYTES), neighbour_limit));
    arena->is_aliased = builder->alias_bytes != 0;
    return builder->failed ? UNLIMITED : builder->block_bytes + builder->alias_bytes;
}

static bool allocate(struct arena_builder counted, const struct primitives *device)
{
    struct arena *arena = counted.arena;

    arena->block = (struct region){device->allocate(counted.block_bytes), counted.block_bytes};
    return arena->block.at &&
           lay_out(&(struct arena_builder){arena, counted.execution, counted.reference_plan,
                                           counted.input_limit, device}) != UNLIMITED;
}

int arena_open(struct arena *arena, const struct execution *execution,
               const struct check_request *request, bool may_alias, struct error *err)
{
    const struct primitives *device = request->backend->primitives;
    uint64_t half_free = device->free_bytes() / 2,
             room = MIN(request->options.memory_bytes, half_free);
    struct arena_builder builder = {arena, execution, request->reference_plan, UNLIMITED};

    *arena = (struct arena){0};

    uint64_t least = lay_out(&builder);
    for (uint64_t limit = room / 2; may_alias && least > room && limit >= ALIAS_MIN_BYTES;
         limit -= limit / 16) {
        builder = (struct arena_builder){arena, execution, request->reference_plan, limit};

        uint64_t bytes = lay_out(&builder);
        least = MIN(least, bytes);
    }
    if (least <= room && allocate(builder, device))
        return 0;
    return error_set(err, ERR_LIMIT, "it needs %.1f MiB, and %s %.1f MiB", (double)least / 0x1p20,
                     room == half_free            ? "half of the free memory is"
                     : request->options.gpu_bound ? "--gpu-memory leaves"
                                                  : "trial_memory is",
                     (double)room / 0x1p20);
}

void arena_close(struct arena *arena, const struct primitives *device)
{
    for (int i = 0; i < DIGEST_MAX_REGIONS; i++)
        alias_close(device, &arena->aliases[i]);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        alias_close(device, &arena->before_aliases[i]);
    if (arena->block.at)
        device->release(arena->block.at, arena->block.bytes);
}
