/* A request for the list of clients. */
#include "daemon/monitor/client_scan.h"
#include "daemon/requests/handlers.h"

struct listing {
    struct request request;
    struct client_scan scan;
};

static void resume(struct request *request)
{
    struct client_scan *scan = &((struct listing *)request)->scan;
    Ovd__Clients message = OVD__CLIENTS__INIT;

    if (client_scan_awaited(scan, request))
        return;
    message.n_clients = scan->count;
    message.clients = scan->clients;
    request_reply(request, REPLY(CLIENTS, clients, &message), -1);
}

static void release(struct request *request)
{
    client_scan_clear(&((struct listing *)request)->scan);
}

int list_clients_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct listing), resume, release};
    struct listing *listing = request_new(in, &KIND);

    (void)err;
    client_scan_begin(&listing->scan, in->client->server, NULL, NULL);
    resume(&listing->request);
    return 0;
}
