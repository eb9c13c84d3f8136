#include "client/lib/lease/reference.h"

#include "base/text.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/modules.h"
#include "kernels/contract/call.h"

static int check_contract(const struct call_key *key, struct call *call, struct error *err)
{
    const struct op *op;
    int rc = op_find(key->op, &op, err);

    if (rc)
        return rc;
    call_init(call, op);
    for (int i = 0; !rc && i < key->tensor_count; i++) {
        const struct ovd_operand *tensor = &key->tensors[i];
        struct place place = {(uint64_t)(tensor->in_place ? tensor->in_place - 1 : i),
                              (uint64_t)tensor->align % OVD_MAX_ALIGN};
        rc = call_set_tensor(call, tensor->name, tensor->dtype, &tensor->layout, place, err);
    }
    for (int i = 0; !rc && i < key->scalar_count; i++)
        rc = call_set_scalar(call, key->scalars[i].name, key->scalars[i].value, err);
    return rc ? rc : call_check(call, err);
}

/* Checks the key against the op's contract and, unless it is only for that, loads the reference. */
static int fill(struct lease *lease, struct error *err)
{
    struct call call;
    int rc = check_contract(&lease->key, &call, err);

    if (rc)
        return rc;
    lease->problem = call.problem;
    for (int i = 0; i < lease->key.tensor_count; i++) {
        int index = op_operand_index(call.op, lease->key.tensors[i].name);
        lease->tensors[i] =
            (struct lease_tensor){.index = (uint32_t)index,
                                  .output = call.op->operands[index].output,
                                  .updated = op_updates(call.op, &call.problem, index),
                                  .in_place = (uint32_t)call.problem.operands[index].in_place,
                                  .bytes = call_operand_bytes(&call.problem.operands[index])};
    }
    if (lease->key.purpose == CALL_KEY_FOR_CHECK)
        return 0;
    call.op->reference[lease->device.ops->backend].plan(&call.problem, &lease->device.target,
                                                        &lease->plan);
    lease->result.route = OVD_REFERENCE;
    text_copy(lease->result.served_by, sizeof lease->result.served_by, "reference");
    return modules_bind(lease, &(struct module_source){call.op->name, -1, call.op, true}, err);
}

int reference_obtain_lease(struct api_call *api, const struct call_key *key,
                           const struct call_device_ops *device_ops, struct lease **lease)
{
    ovd_client *client = api->client;

    pthread_mutex_lock(&client->lock);
    struct lease *held = cache_find(&client->leases->cache, key);
    *lease = held ? lease_hold(held) : NULL;
    pthread_mutex_unlock(&client->lock);
    if (held)
        return 0;

    int rc = lease_create(api, key, device_ops, lease);
    if (!rc)
        rc = fill(*lease, &api->err);
    if (rc)
        return rc;
    pthread_mutex_lock(&client->lock);
    cache_insert(&client->leases->cache, *lease);
    pthread_mutex_unlock(&client->lock);
    return 0;
}
