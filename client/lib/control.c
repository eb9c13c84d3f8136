#include "client/lib/control.h"

#include "client/lib/connector.h"
#include "client/lib/exchange.h"

static int attempt(struct api_call *api, struct connection *connection, void *args)
{
    return exchange_perform(api, connection, args);
}

int control_call(ovd_client *client, Ovd__Request *request, int timeout_ms, Ovd__Reply **reply)
{
    struct exchange_args args = {.request = request, .request_fd = -1};
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    if (!rc && request->body_case == OVD__REQUEST__BODY_ADD_BUFFER)
        rc = api_call_fail(&api, ERR_INVALID, "buffers are added through ovd.h");
    if (!rc)
        rc = connector_perform(&api, attempt, &args);
    *reply = args.reply;
    return api_call_end(&api, rc);
}
