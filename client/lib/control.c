#include "client/lib/control.h"

#include "client/lib/exchange.h"

static int attempt(struct task *task, struct connection *connection, void *terms)
{
    return exchange_perform(task, connection, terms);
}

int control_call(ovd_client *client, Ovd__Request *request, int timeout_ms, Ovd__Reply **reply)
{
    struct exchange_terms terms = {.request = request, .request_fd = -1};
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    if (!rc && request->body_case == OVD__REQUEST__BODY_ADD_BUFFER)
        rc = task_fail(&task, ERR_INVALID, "buffers are added through ovd.h");
    if (!rc)
        rc = client_perform(&task, attempt, &terms);
    *reply = terms.reply;
    return task_end(&task, rc);
}
