#include "client/lib/reply.h"

#include "base/array.h"

#define ANSWER(request, reply) [OVD__REQUEST__BODY_##request] = OVD__REPLY__BODY_##reply

static const Ovd__Reply__BodyCase ANSWERS[] = {
    ANSWER(HELLO, WELCOME),
    ANSWER(ADD_BUFFER, BUFFER),
    ANSWER(RELEASE_BUFFER, DONE),
    ANSWER(RUN, OUTCOME),
    ANSWER(EXPLAIN, EXPLANATION),
    ANSWER(STATUS, STATUS),
    ANSWER(LIST_DENIALS, DENIALS),
    ANSWER(ADD_DENIAL, DENIALS),
    ANSWER(REMOVE_DENIALS, DENIALS),
    ANSWER(RELOAD_POLICY, POLICY),
    ANSWER(LIST_OVERRIDES, OVERRIDES),
    ANSWER(ENROL, ENROLLED),
    ANSWER(ASK_LEASE, LEASE),
    ANSWER(LIST_CLIENTS, CLIENTS),
    ANSWER(LIST_FAULTS, FAULTS),
    ANSWER(CLEAR_FAULTS, FAULTS),
    ANSWER(LIST_ACTIVITY, ACTIVITY),
    ANSWER(LIST_EVENTS, EVENTS),
    ANSWER(METRICS, METRICS),
    ANSWER(WARM, EXPLANATION),
    ANSWER(IMPORT_ENTRIES, IMPORTED),
    ANSWER(CHECK_LEASE, LEASE_CHECKED),
    ANSWER(PREVIEW_DENIAL, DENIALS),
    ANSWER(SHOW_POLICY, POLICY_TEXT),
    ANSWER(OPEN_GENERATION_PAGE, OPENED),
    ANSWER(OPEN_FAULT_FILE, OPENED),
    ANSWER(BEGIN_TRIAL, TURN),
    ANSWER(EXTEND_TRIAL, DONE),
    ANSWER(REPORT_VERDICT, DONE),
};

int reply_error(const Ovd__Error *error, struct error *err)
{
    int number = (int)error->code;
    /* A newer daemon may have codes that this library's callers could not look up. */
    int known =
        number > 0 && protobuf_c_enum_descriptor_get_value(&ovd__error_code__descriptor, number);

    return error_set(err, known ? -number : ERR_SYSTEM, "%s", error->message);
}

int reply_check(const Ovd__Reply *reply, const Ovd__Request *request, struct error *err)
{
    size_t kind = request->body_case;

    if (reply->body_case == OVD__REPLY__BODY_ERROR)
        return reply_error(reply->error, err);
    if (kind >= ARRAY_COUNT(ANSWERS) || reply->body_case != ANSWERS[kind])
        return error_set(err, ERR_PROTOCOL, "request field %zu was answered with reply field %d",
                         kind, (int)reply->body_case);
    return 0;
}

bool reply_may_carry_fd(const Ovd__Reply *reply)
{
    return reply->body_case == OVD__REPLY__BODY_BUFFER ||
           reply->body_case == OVD__REPLY__BODY_ENROLLED ||
           reply->body_case == OVD__REPLY__BODY_OPENED ||
           reply->body_case == OVD__REPLY__BODY_LEASE;
}
