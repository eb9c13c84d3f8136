#include "daemon/dispatch/guard_call.h"

#include <inttypes.h>

#include "base/text.h"

Ovd__GuardOwner guard_call_owner(const struct guard_call *call)
{
    Ovd__GuardOwner owner = OVD__GUARD_OWNER__INIT;

    owner.uid = call->user;
    owner.identity = (char *)call->identity;
    return owner;
}

struct denial_target guard_call_target(const struct dispatcher *dispatcher,
                                       const struct guard_call *call)
{
    return (struct denial_target){&call->override, call->variant, .machine = &dispatcher->machine,
                                  call->device, &call->shape};
}

struct guard_call guard_call_make(const struct shape *shape, const struct device *device,
                                  uid_t user, const char *identity)
{
    struct guard_call call = {{.op = shape->op}, *shape, device, user};
    char class[SHAPE_TEXT_BYTES];

    text_copy(call.override.name, sizeof call.override.name, shape->op->name);
    text_copy(call.identity, sizeof call.identity, identity);
    if (*identity && shape_has_class(shape)) {
        Ovd__GuardOwner owner = guard_call_owner(&call);

        denial_guard_variant(shape->op->name, &owner, call.variant);
        denial_id_make(call.variant, device->model, class_text_format(shape, class), call.class_id);
    }
    return call;
}

static int decode_shape(const struct op *op, const char *keys, struct shape *shape,
                        struct error *err)
{
    if (shape_pattern_text(op, keys, shape, err))
        return err->code;
    for (int i = 0; i < op->attr_count; i++) {
        if (shape->values[i] == SHAPE_ANY)
            return error_set(err, ERR_INVALID, "the call of %s lacks the key %s", op->name,
                             op->attrs[i].name);
    }
    if (!shape_has_class(shape))
        return error_set(err, ERR_LIMIT, "m: %" PRId64 " is over the limit of %" PRId64,
                         shape->values[GUARD_M], SHAPE_MAX_TOKENS);
    return 0;
}

int guard_call_decode(const struct dispatcher *dispatcher, const Ovd__GuardCall *message,
                      uid_t user, struct guard_call *call, struct error *err)
{
    const struct device *device;
    const struct op *op;
    struct shape shape;

    if (!message)
        return error_set(err, ERR_INVALID, "the request has no call");
    if (strspn(message->identity, "0123456789abcdef") != GUARD_IDENTITY_DIGITS ||
        message->identity[GUARD_IDENTITY_DIGITS])
        return error_set(err, ERR_INVALID,
                         "'%.80s' is not a guard's identity: expected %d lower-case hex digits",
                         message->identity, GUARD_IDENTITY_DIGITS);
    if (registry_find(dispatcher_registry(dispatcher), message->name))
        return error_set(err, ERR_INVALID, "'%s' cannot name a guard: it is an installed override",
                         message->name);
    if (guard_op_find_for_user(message->name, user, &op, err) ||
        decode_shape(op, message->keys, &shape, err) ||
        machine_find_device(&dispatcher->machine, message->device, &device, err))
        return err->code;
    *call = guard_call_make(&shape, device, user, message->identity);
    return 0;
}
