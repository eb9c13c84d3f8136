#include "daemon/dispatch/replan.h"

#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/prepare.h"

static void add_number(struct digest *digest, int64_t number)
{
    digest_add(digest, &number, sizeof number);
}

static void add_tensor_map(struct digest *digest, const struct ovd_tensor_map *map)
{
    add_number(digest, map->operand);
    add_number(digest, map->swizzle_bytes);
    add_number(digest, map->l2_promotion_bytes);
    add_number(digest, map->offset);
    digest_add(digest, map->size, (size_t)map->rank * sizeof *map->size);
    digest_add(digest, map->stride, (size_t)map->rank * sizeof *map->stride);
    digest_add(digest, map->box, (size_t)map->rank * sizeof *map->box);
}

static void add_launch(struct digest *digest, const struct ovd_launch *launch)
{
    digest_add_text(digest, launch->kernel);
    digest_add(digest, launch->grid, sizeof launch->grid);
    digest_add(digest, launch->block, sizeof launch->block);
    add_number(digest, launch->shared_bytes);
    add_number(digest, launch->early_start != 0);
    for (uint32_t i = 0; i < launch->slot_count; i++) {
        const struct ovd_slot *slot = &launch->slots[i];

        add_number(digest, slot->kind);
        if (slot->kind == OVD_SLOT_TENSOR_MAP)
            add_tensor_map(digest, &launch->tensor_maps[slot->value]);
        else
            add_number(digest, slot->value);
    }
}

void replan_hash(const struct ovd_plan *plan, char hash[DIGEST_TEXT_BYTES])
{
    struct digest digest;

    digest_begin(&digest);
    add_number(&digest, plan->workspace_bytes);
    for (uint32_t i = 0; i < plan->define_count; i++) {
        digest_add_text(&digest, plan->defines[i].name);
        add_number(&digest, plan->defines[i].value);
    }
    for (uint32_t i = 0; i < plan->launch_count; i++)
        add_launch(&digest, &plan->launches[i]);
    digest_end(&digest, hash);
}

static enum replan_result compare_plan(struct call_candidate *candidate, const Ovd__Denial *denial,
                                       bool may_ask)
{
    char hash[DIGEST_TEXT_BYTES];

    if (candidate->variant) {
        replan_hash(candidate->plan, hash);
        return !*denial->plan_hash || strcmp(denial->plan_hash, hash) == 0 ? REPLAN_SAME
                                                                           : REPLAN_CHANGED;
    }
    if (candidate->plan)
        return REPLAN_CHANGED;
    if (!may_ask || candidate->backoff.retry_ns || candidate->planner->code->backoff.retry_ns)
        return REPLAN_UNKNOWN;
    prepare_plan(candidate, false, NULL);
    return REPLAN_ASKED;
}

enum replan_result replan(struct dispatcher *dispatcher, const struct override *override,
                          const struct device *device, const Ovd__Denial *denial, bool may_ask,
                          const struct variant **variant)
{
    struct decoded_run decoded;
    struct error ignored;

    if (!denial->call ||
        decode_without_buffers(&dispatcher->machine, denial->call, &decoded, &ignored) ||
        decoded.call.op != override->op)
        return REPLAN_UNKNOWN;

    struct known_call *known =
        known_call_get(dispatcher, &decoded.call, device, KNOWN_CALL_NO_USER);
    struct call_candidate *candidate = known_call_candidate(known, override);
    enum replan_result result = compare_plan(candidate, denial, may_ask);

    *variant = candidate->variant;
    known_call_release(known);
    return result;
}
