#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/roles/checked_run/inspect.h"

static int report(const struct rig *rig, int field, const char *address)
{
    const struct ovd_operand *operand = &rig->execution->problem->operands[field % FIELD_WORKSPACE];
    bool workspace = field == FIELD_WORKSPACE;
    long long at =
        address - (char *)(workspace ? rig->memory.workspace : rig->memory.operands[field]);
    long long bytes =
        workspace ? rig->execution->plan->workspace_bytes : (long long)call_operand_bytes(operand);
    const char *where = at < 0                      ? "before the start of"
                        : at >= bytes               ? "past the end of"
                        : rig_is_output(rig, field) ? "between the elements of"
                                                    : "to its input";

    return rig_find(rig, FINDING_STRAY, "it wrote %s %s, first at byte %lld of %lld", where,
                    workspace ? "its workspace" : operand->name, at, bytes);
}

/* Where the kernel sees a byte of a field, or first sees it. */
static const char *address_of(const struct rig *rig, int field, uint64_t at)
{
    const struct alias *alias = &rig->arena.aliases[field];

    if (!alias->whole)
        return rig->arena.fields.each[field].at + at;
    return alias->whole + at +
           (at < alias->head + alias->period ? 0 : alias->period * (alias->repeats - 1));
}

/* An output's twin holds what should be there. Any other field does once it is filled again. */
static int locate(struct rig *rig, int field, uint64_t chunk)
{
    const struct region *region = &rig->arena.fields.each[field];
    uint64_t first = digest_chunk_start(region, chunk) * 8, at = 0;
    uint64_t bytes = digest_chunk_start(region, chunk + 1) * 8 - first;
    bool output = rig_is_output(rig, field);
    char *found = alloc_zeroed(2, bytes), *right = found + bytes;

    rig->kit->move(found, region->at + first, bytes);
    if (!output)
        rig_fill(rig, rig->round);
    rig->kit->move(right, region[output ? FIELD_TWINS : 0].at + first, bytes);
    while (at + 1 < bytes && found[at] == right[at])
        at++;
    free(found);
    return report(rig, field, address_of(rig, field, first + at));
}

int inspect_strays(struct rig *rig)
{
    struct digests now;

    rig_poison(rig, FIELD_WORKSPACE);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i)) {
            rig_poison(rig, FIELD_TWINS + i);
            rig_copy(rig, i, rig->twins.operands[i], rig->memory.operands[i]);
        }
    }
    rig->kit->digest(&rig->arena.fields, &now);
    for (int i = 0; i <= FIELD_WORKSPACE; i++) {
        const uint64_t *right = rig_is_output(rig, i) ? now.of[FIELD_TWINS + i] : rig->seal.of[i];
        for (uint64_t chunk = 0; chunk < DIGEST_CHUNKS; chunk++) {
            if (now.of[i][chunk] != right[chunk])
                return locate(rig, i, chunk);
        }
    }
    return 0;
}
