/* A request for the list of clients. */
#include "daemon/monitor/client_scan.h"

struct listing {
    struct request request;
    struct census census;
};

static void resume(struct request *request)
{
    struct census *census = &((struct listing *)request)->census;
    Ovd__Clients message = OVD__CLIENTS__INIT;

    if (census_awaited(census, request))
        return;
    message.n_clients = census->count;
    message.clients = census->clients;
    request_reply(request, REPLY(CLIENTS, clients, &message), -1);
}

static void release(struct request *request)
{
    census_clear(&((struct listing *)request)->census);
}

int roster_list(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct listing), resume, release};
    struct listing *listing = request_new(in, &KIND);

    (void)err;
    census_begin(&listing->census, in->client->daemon);
    resume(&listing->request);
    return 0;
}
