/* Enrolling for leases: a client's ledger in exchange for the generation file. */
#include <fcntl.h>

#include "base/file.h"
#include "daemon/supervisor/request.h"
#include "proto/ledger.h"

static int check_ledger(int fd, struct error *err)
{
    uint64_t size;

    if (file_check_memfd(fd, &size, err))
        return err->code;
    if ((fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY)
        return error_set(err, ERR_INVALID, "the ledger is not open for reading");
    if (size < sizeof(struct ledger))
        return error_set(err, ERR_INVALID, "the ledger has %zu bytes: expected at least %zu",
                         (size_t)size, sizeof(struct ledger));
    return 0;
}

int enrol_begin(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    const struct listener *listener = &client->daemon->listener;
    struct generation *generation = &client->daemon->dispatcher.generation;
    Ovd__Empty enrolled = OVD__EMPTY__INIT;

    if (client->token)
        return error_set(err, ERR_INVALID, "a client may enrol only once on a connection");
    if (!in->message->enrol->token)
        return error_set(err, ERR_INVALID, "the token must not be 0");
    if (check_ledger(in->fd, err))
        return err->code;
    /* The disk may have room by now, if it had none at the start. */
    if (generation_open(generation, listener->path, listener->group))
        return error_set(err, ERR_SYSTEM, "%s", generation->problem.message);
    client->token = in->message->enrol->token;
    client->ledger = in->fd;
    in->fd = -1;
    client_reply(client, in->message->id, REPLY(ENROLLED, enrolled, &enrolled), generation->reader);
    return 0;
}
