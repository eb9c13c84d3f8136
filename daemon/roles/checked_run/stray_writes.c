#include "daemon/roles/checked_run/stray_writes.h"

#include <stdlib.h>

#include "base/alloc.h"

static int report(const struct guarded_memory *guarded, int buffer, const char *address)
{
    const struct ovd_operand *operand =
        &guarded->execution->problem->operands[buffer % BUFFER_WORKSPACE];
    bool workspace = buffer == BUFFER_WORKSPACE;
    long long at = address - (char *)(workspace ? guarded->actual.workspace
                                                : guarded->actual.operands[buffer]);
    long long bytes = workspace ? guarded->execution->plan->workspace_bytes
                                : (long long)call_operand_bytes(operand);
    const char *where = at < 0                               ? "before the start of"
                        : at >= bytes                        ? "past the end of"
                        : guarded_is_output(guarded, buffer) ? "between the elements of"
                                                             : "to its input";

    return guarded_report(guarded, FINDING_STRAY_WRITE,
                          "it wrote %s %s, first at byte %lld of %lld", where,
                          workspace ? "its workspace" : operand->name, at, bytes);
}

/* The first address at which the kernel sees byte `at` of a buffer. An alias may have more. */
static const char *address_of(const struct guarded_memory *guarded, int buffer, uint64_t at)
{
    const struct alias *alias = &guarded->arena.aliases[buffer];

    if (!alias->whole)
        return guarded->arena.buffers.each[buffer].at + at;
    return alias->whole + at +
           (at < alias->head + alias->period ? 0 : alias->period * (alias->repeats - 1));
}

/*
 * Finds and reports the first changed byte in a chunk. For an output, the right bytes are in its
 * `expected` buffer. For any other buffer, filling it again brings them back.
 */
static int locate(struct guarded_memory *guarded, int buffer, uint64_t chunk)
{
    const struct region *region = &guarded->arena.buffers.each[buffer];
    uint64_t first = digest_chunk_start(region, chunk) * 8, at = 0;
    uint64_t bytes = digest_chunk_start(region, chunk + 1) * 8 - first;
    bool output = guarded_is_output(guarded, buffer);
    char *found = alloc_zeroed(2, bytes), *right = found + bytes;

    guarded->device->copy(found, region->at + first, bytes);
    if (!output)
        guarded_fill(guarded, guarded->round);
    guarded->device->copy(right, region[output ? BUFFER_EXPECTED : 0].at + first, bytes);
    while (at + 1 < bytes && found[at] == right[at])
        at++;
    free(found);
    return report(guarded, buffer, address_of(guarded, buffer, first + at));
}

int stray_writes_check(struct guarded_memory *guarded)
{
    struct digests now;

    /*
     * The kernel may write its workspace, so poison that again. Then copy each output's elements
     * into fresh poison in its `expected` buffer. The two buffers can differ only in guards and
     * gaps.
     */
    guarded_poison(guarded, BUFFER_WORKSPACE);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (guarded_is_output(guarded, i)) {
            guarded_poison(guarded, BUFFER_EXPECTED + i);
            guarded_copy(guarded, i, guarded->expected.operands[i], guarded->actual.operands[i]);
        }
    }
    guarded->device->digest(&guarded->arena.buffers, &now);
    for (int i = 0; i <= BUFFER_WORKSPACE; i++) {
        const uint64_t *right = guarded_is_output(guarded, i) ? now.of[BUFFER_EXPECTED + i]
                                                              : guarded->input_digests.of[i];
        for (uint64_t chunk = 0; chunk < DIGEST_CHUNKS; chunk++) {
            if (now.of[i][chunk] != right[chunk])
                return locate(guarded, i, chunk);
        }
    }
    return 0;
}
