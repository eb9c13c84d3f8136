#include "daemon/roles/checked_run/arena.h"

#include <sys/param.h>

#define NEIGHBOUR_MIN_BYTES (256 << 10)
#define NEIGHBOUR_MAX_BYTES (64 << 20)
#define SINK_MAX_BYTES (16 * PAGE_BYTES)

/* Bounds how often the same pages are mapped. Mapping is slow, and Linux limits the count. */
#define MAX_REPEATS 4096

#define ALIAS_COUNT (DIGEST_MAX_REGIONS + OVD_MAX_OPERANDS + 1)

#define UNLIMITED (UINT64_MAX / 4)

_Static_assert(BUFFER_EXPECTED + OVD_MAX_OPERANDS == DIGEST_MAX_REGIONS,
               "one digest takes every buffer");

/*
 * One attempt to lay out the arena under a limit. It describes the memory that is needed in
 * `wanted`. The arena's addresses mean something only if `held` is memory that fits that
 * description.
 */
struct arena_builder {
    struct arena *arena;
    const struct execution *execution;
    const struct arena_memory *held;
    bool for_trial;
    /* A larger input becomes an alias, and so does an output of more than twice this. */
    uint64_t input_limit;
    struct arena_memory wanted;
    bool failed;
};

static const struct check_request *request_of(const struct arena_builder *builder)
{
    return builder->execution->launch_context;
}

static uint64_t in_granules(const struct arena_builder *builder, uint64_t bytes)
{
    return roundup(bytes, request_of(builder)->backend->primitives->granule_bytes);
}

/* Takes the next bytes of the block. */
static struct region take(struct arena_builder *builder, uint64_t bytes)
{
    const struct region *block = &builder->held->block.own;
    uint64_t *taken = &builder->wanted.block.tail;
    struct region region = {*taken < block->bytes ? block->at + *taken : NULL,
                            roundup(bytes, ARENA_ALIGN_BYTES)};

    *taken += region.bytes;
    return region;
}

static uint64_t with_guards(uint64_t bytes, enum placement placement)
{
    uint64_t guard =
        placement == PLACED_BETWEEN_GUARDS ? ARENA_GUARD_BYTES : ARENA_SHORT_GUARD_BYTES;

    return roundup(guard + ARENA_LINE_BYTES + bytes + guard, ARENA_ALIGN_BYTES);
}

/* The buffer for a tensor of `bytes` that is no alias. It lies at one end of its memory. */
static struct region take_plain(struct arena_builder *builder, int buffer, uint64_t bytes)
{
    enum placement placement = builder->arena->placements[buffer % BUFFER_EXPECTED];
    uint64_t most = with_guards(bytes, PLACED_BETWEEN_GUARDS);
    struct region region;

    if (builder->for_trial && buffer < BUFFER_EXPECTED) {
        builder->wanted.buffers[buffer].tail = in_granules(builder, most);
        region = builder->held->buffers[buffer].own;
    } else {
        region = take(builder, most);
    }
    bytes = with_guards(bytes, placement);
    if (region.at && bytes <= region.bytes && placement != PLACED_AT_START)
        region.at += region.bytes - bytes;
    return (struct region){region.at, bytes};
}

static void want_periodic(struct arena_builder *builder, int index, uint64_t bytes,
                          struct alias *alias)
{
    *alias = alias_shape_periodic(&builder->execution->problem->operands[index], bytes,
                                  builder->input_limit);
    builder->failed |= alias->repeats > MAX_REPEATS;
    builder->arena->is_aliased = true;
}

static struct region take_input(struct arena_builder *builder, int index, uint64_t bytes)
{
    uint64_t most = with_guards(bytes, PLACED_BETWEEN_GUARDS);

    if (most <= builder->input_limit)
        return take_plain(builder, index, bytes);
    want_periodic(builder, index, most, &builder->wanted.buffers[index]);
    return builder->held->buffers[index].own;
}

static char *take_before(struct arena_builder *builder, int index, uint64_t bytes)
{
    if (bytes <= builder->input_limit)
        return take(builder, bytes).at;
    want_periodic(builder, index, bytes, &builder->wanted.before[index]);
    return builder->held->before[index].whole;
}

static struct region take_output(struct arena_builder *builder, int buffer, uint64_t bytes)
{
    int index = buffer % BUFFER_EXPECTED;

    if (bytes <= 2 * builder->input_limit)
        return take_plain(builder, buffer, bytes);

    /* The extra bytes let a slice keep its address modulo ARENA_ALIGN_BYTES. */
    uint64_t slice = slicing_bytes(&builder->arena->slicing, index) + ARENA_ALIGN_BYTES;
    uint64_t *sink_bytes = &builder->wanted.sink_bytes;

    *sink_bytes = MIN(builder->input_limit / 2 / PAGE_BYTES * PAGE_BYTES, SINK_MAX_BYTES);
    builder->wanted.buffers[buffer] = (struct alias){
        .tail = roundup(with_guards(slice, PLACED_BETWEEN_GUARDS), PAGE_BYTES), .reach = bytes};
    builder->failed |= bytes / *sink_bytes > MAX_REPEATS;
    builder->arena->placements[index] = PLACED_BETWEEN_GUARDS;
    builder->arena->is_aliased = true;
    return builder->held->buffers[buffer].own;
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
        arena->buffers.each[index] = take_input(builder, index, bytes);
        return;
    }
    for (int buffer = index; buffer < DIGEST_MAX_REGIONS; buffer += BUFFER_EXPECTED)
        arena->buffers.each[buffer] = take_output(builder, buffer, bytes);
    arena->flags[index] =
        (uint8_t *)take(builder, bytes ? (uint64_t)ovd_rows(&operand->layout) : 0).at;
    if (op_updates(execution->op, execution->problem, index))
        arena->before[index] = take_before(builder, index, bytes);
}

/* The buffers, then the copies of updated outputs, and then the block. */
static struct alias *alias_at(const struct arena_memory *memory, int number)
{
    const struct alias *alias = number < DIGEST_MAX_REGIONS ? &memory->buffers[number]
                                : number < ALIAS_COUNT - 1
                                    ? &memory->before[number - DIGEST_MAX_REGIONS]
                                    : &memory->block;

    return (struct alias *)alias;
}

static uint64_t bytes_of(const struct arena_memory *memory)
{
    uint64_t bytes = memory->sink_bytes;

    for (int i = 0; i < ALIAS_COUNT; i++)
        bytes += alias_own_bytes(alias_at(memory, i));
    return bytes;
}

/* Lays out the whole arena. Returns the bytes that it takes, or UNLIMITED if it cannot be done. */
static uint64_t lay_out(struct arena_builder *builder)
{
    const struct execution *execution = builder->execution;
    const struct check_request *request = request_of(builder);
    struct arena *arena = builder->arena;
    uint64_t neighbour_limit = MIN(builder->input_limit / 2, NEIGHBOUR_MAX_BYTES),
             operand_bytes = 0;

    builder->wanted = (struct arena_memory){0};
    builder->failed = false;
    *arena =
        (struct arena){.aliases = builder->held->buffers, .before_aliases = builder->held->before};
    for (int i = 0; i < BUFFER_EXPECTED; i++) {
        if (!(request->options.guarded_buffers >> i & 1))
            arena->placements[i] = request->options.placement;
    }
    if (!slicing_plan(&arena->slicing, execution->op, execution->problem, 2 * builder->input_limit))
        return UNLIMITED;
    for (int i = 0; i < execution->op->operand_count; i++) {
        operand_bytes += call_operand_bytes(&execution->problem->operands[i]);
        take_operand(builder, i);
    }
    arena->buffers.each[BUFFER_WORKSPACE] =
        take_plain(builder, BUFFER_WORKSPACE, (uint64_t)execution->plan->workspace_bytes);
    arena->reference_workspace =
        take(builder, (uint64_t)request->reference_plan->workspace_bytes).at;
    arena->neighbour_memory =
        take(builder, MIN(MAX(operand_bytes / 4, NEIGHBOUR_MIN_BYTES), neighbour_limit));
    builder->wanted.block.tail = in_granules(builder, builder->wanted.block.tail);
    return builder->failed ? UNLIMITED : bytes_of(&builder->wanted);
}

/* Finds the layout with the fewest aliases that fits. Returns its bytes, or the least of any. */
static uint64_t lay_out_within(struct arena_builder *builder, uint64_t room)
{
    builder->input_limit = UNLIMITED;

    uint64_t least = lay_out(builder);
    for (uint64_t limit = room / 2; builder->for_trial && least > room && limit >= ALIAS_MIN_BYTES;
         limit -= limit / 16) {
        builder->input_limit = limit;

        uint64_t bytes = lay_out(builder);
        least = MIN(least, bytes);
    }
    return least;
}

/* Plain memory may be larger than what is wanted. An alias must have the very same sizes. */
static bool will_do(const struct arena_memory *held, const struct arena_memory *wanted)
{
    for (int i = 0; i < ALIAS_COUNT; i++) {
        const struct alias *has = alias_at(held, i), *needs = alias_at(wanted, i);
        bool is_plain = !needs->period && !needs->reach;

        if (has->period != needs->period || has->repeats != needs->repeats ||
            has->reach != needs->reach ||
            (is_plain ? has->tail < needs->tail : has->tail != needs->tail))
            return false;
    }
    return true;
}

static bool allocate(struct arena_memory *memory, const struct primitives *device)
{
    struct pages sink = {0};
    bool opened = true;

    if (memory->sink_bytes)
        sink = device->create_pages(memory->sink_bytes);
    for (int i = 0; opened && i < ALIAS_COUNT; i++) {
        struct alias *alias = alias_at(memory, i);

        if (alias->tail)
            opened = alias->period  ? alias_open_periodic(device, alias)
                     : alias->reach ? alias_open_window(device, alias, sink)
                                    : alias_open_plain(device, alias);
    }
    device->release_pages(sink);
    return opened;
}

int arena_open(struct arena *arena, struct arena_memory *memory, const struct execution *execution,
               bool for_trial, struct error *err)
{
    struct arena_builder builder = {arena, execution, memory, for_trial};
    const struct check_options *options = &request_of(&builder)->options;
    const struct primitives *device = request_of(&builder)->backend->primitives;
    uint64_t room = MIN(options->memory_bytes, memory->half_free_bytes);

    if (room && bytes_of(memory) <= room && lay_out_within(&builder, room) <= room &&
        will_do(memory, &builder.wanted))
        return 0;
    arena_memory_free(memory, device);

    uint64_t half_free = device->free_bytes() / 2;
    room = MIN(options->memory_bytes, half_free);

    uint64_t least = lay_out_within(&builder, room);
    if (least <= room) {
        *memory = builder.wanted;
        memory->half_free_bytes = half_free;
        if (allocate(memory, device) && lay_out(&builder) != UNLIMITED)
            return 0;
        arena_memory_free(memory, device);
    }
    return error_set(err, ERR_LIMIT, "it needs %.1f MiB, and %s %.1f MiB", (double)least / 0x1p20,
                     room == half_free    ? "half of the free memory is"
                     : options->gpu_bound ? "--gpu-memory leaves"
                                          : "trial_memory is",
                     (double)room / 0x1p20);
}

void arena_memory_free(struct arena_memory *memory, const struct primitives *device)
{
    for (int i = 0; i < ALIAS_COUNT; i++)
        alias_close(device, alias_at(memory, i));
    *memory = (struct arena_memory){0};
}
