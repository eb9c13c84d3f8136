/* Enrolling for leases: a client's ledger in exchange for the generation file. */
#include "daemon/supervisor/command.h"
#include "daemon/supervisor/harvest.h"

/* A fault report names its client's command, which can be read only while the client lives. */
static void resume(struct request *request)
{
    const struct client *client = request->client;
    Ovd__Empty enrolled = OVD__EMPTY__INIT;

    if (!command_awaited(request, client))
        request_reply(request, REPLY(ENROLLED, enrolled, &enrolled),
                      client->daemon->dispatcher.generation.reader);
}

int enrol_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct request), resume};
    struct client *client = in->client;
    const struct listener *listener = &client->daemon->listener;
    struct generation *generation = &client->daemon->dispatcher.generation;

    if (client->token)
        return error_set(err, ERR_INVALID, "a client may enrol only once on a connection");
    if (!in->message->enrol->token)
        return error_set(err, ERR_INVALID, "the token must not be 0");
    if (records_check(in->fd, err))
        return err->code;
    /* The disk may have room by now, if it had none at the start. */
    if (generation_open(generation, listener->path, listener->group))
        return error_set(err, ERR_SYSTEM, "%s", generation->problem.message);
    client->token = in->message->enrol->token;
    client->ledger = in->fd;
    in->fd = -1;
    harvest_begin(client);
    resume(request_new(in, &KIND));
    return 0;
}
