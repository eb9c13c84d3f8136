/* The requests with which a client takes a turn for a guard's trial, and reports a verdict. */
#include "client/lib/control.h"
#include "client/lib/lease/decode.h"
#include "client/lib/request.h"
#include "proto/frame.h"

static Ovd__GuardCall encode_class(const struct ovd_guard_class *call)
{
    Ovd__GuardCall message = OVD__GUARD_CALL__INIT;

    message.name = (char *)call->name;
    message.identity = (char *)call->identity;
    message.keys = (char *)call->keys;
    message.device = (char *)call->device;
    return message;
}

static int tell(ovd_client *client, Ovd__Request *request, int timeout_ms)
{
    Ovd__Reply *reply;
    int rc = control_call(client, request, timeout_ms, &reply);

    frame_free(reply);
    return rc;
}

int ovd_guard_begin_trial(ovd_client *client, const struct ovd_guard_class *call, int timeout_ms,
                          enum ovd_guard_turn *turn, struct ovd_guard_settings *settings)
{
    Ovd__GuardCall message = encode_class(call);
    Ovd__Reply *reply;
    int rc = control_call(client, REQUEST(BEGIN_TRIAL, begin_trial, &message), timeout_ms, &reply);

    if (rc)
        return rc;
    *turn = reply->turn->granted   ? OVD_TURN_GRANTED
            : reply->turn->waiting ? OVD_TURN_WAITING
                                   : OVD_TURN_NOT_NEEDED;
    *settings = lease_decode_settings(reply->turn->settings);
    frame_free(reply);
    return 0;
}

int ovd_guard_extend_trial(ovd_client *client, uint64_t duration_ms, int timeout_ms)
{
    Ovd__ExtendTrial message = OVD__EXTEND_TRIAL__INIT;

    message.duration_ms = duration_ms;
    return tell(client, REQUEST(EXTEND_TRIAL, extend_trial, &message), timeout_ms);
}

int ovd_guard_report(ovd_client *client, const struct ovd_guard_class *call,
                     const struct ovd_guard_verdict *verdict, int timeout_ms)
{
    Ovd__GuardCall class = encode_class(call);
    Ovd__Verdict message = OVD__VERDICT__INIT;

    message.call = &class;
    message.reason = (char *)verdict->reason;
    message.detail = (char *)verdict->detail;
    message.evidence = (char *)verdict->evidence;
    message.script = (char *)verdict->script;
    message.live = verdict->live != 0;
    message.least_tokens = verdict->least_tokens;
    message.most_tokens = verdict->most_tokens;
    message.kernel_us = verdict->kernel_us;
    message.reference_us = verdict->reference_us;
    message.bytes = verdict->bytes;
    message.cases = verdict->cases;
    message.notes = (char *)verdict->notes;
    return tell(client, REQUEST(REPORT_VERDICT, report_verdict, &message), timeout_ms);
}
