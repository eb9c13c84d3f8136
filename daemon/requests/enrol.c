/*
 * Requests that prepare a client for leases. It gives the daemon its ledger, and gets the
 * generation file, the generation page and a fault file.
 */
#include "base/clock.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/requests/handlers.h"
#include "daemon/server/command_line.h"
#include "daemon/server/socket_repair.h"

/* Half of the time that libovd gives a silent daemon. */
#define FAULT_FILE_TIMEOUT_MS 1000

/* Waits for the client's command line: a fault report names it, and it cannot be read later. */
static void resume(struct request *request)
{
    const struct client *client = request->client;
    const struct generation *generation = &client->server->dispatcher->generation;
    Ovd__Empty enrolled = OVD__EMPTY__INIT;

    if (command_line_awaited(request, client))
        return;
    if (generation->file)
        request_reply(request, REPLY(ENROLLED, enrolled, &enrolled), generation->reader);
    else
        request_fail(request, &(struct error){ERR_SYSTEM, "the daemon has lost its socket"});
}

int enrol_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct request), resume};
    struct client *client = in->client;

    if (client->token)
        return error_set(err, ERR_INVALID, "a client may enrol only once on a connection");
    if (!in->message->enrol->token)
        return error_set(err, ERR_INVALID, "the token must not be 0");
    if (ledger_snapshot_check(in->fd, err) || socket_repair_generation(client->server, err))
        return err->code;
    client->token = in->message->enrol->token;
    client->ledger = in->fd;
    in->fd = -1;
    ledger_counts_begin(client);
    resume(request_new(in, &KIND));
    return 0;
}

static int check_enrolled(const struct client *client, struct error *err)
{
    if (client->ledger < 0)
        return error_set(err, ERR_INVALID, "a client must enrol before it opens a file");
    return 0;
}

int enrol_open_page(struct incoming *in, struct error *err)
{
    Ovd__Empty opened = OVD__EMPTY__INIT;

    if (check_enrolled(in->client, err))
        return err->code;
    client_reply(in->client, in->message->id, REPLY(OPENED, opened, &opened),
                 in->client->server->dispatcher->generation.page);
    return 0;
}

static void on_fault_file(void *request, int fd, const struct error *why)
{
    Ovd__Empty opened = OVD__EMPTY__INIT;

    if (fd < 0)
        request_fail(request, why);
    else
        request_reply(request, REPLY(OPENED, opened, &opened), fd);
}

/* Leases work without the file, so a slow disk must not use up the client's time. */
static void await_fault_file(struct request *request)
{
    uint64_t until_ns = request->started_ns + FAULT_FILE_TIMEOUT_MS * NS_PER_MS;

    if (until_ns > request_wait_limit_ns(request))
        until_ns = request_wait_limit_ns(request);
    if (request->client->channel && clock_now_ns() < until_ns) {
        request_wait(request, until_ns);
        return;
    }
    fault_files_cancel(&monitor_of(request->client)->fault_files, request);
    request_fail(request, &(struct error){ERR_SYSTEM,
                                          "cannot make a fault file: the disk is not responding"});
}

int enrol_open_fault_file(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct request), await_fault_file};
    struct fault_files *files = &monitor_of(in->client)->fault_files;

    if (check_enrolled(in->client, err) || fault_files_check_room(files, in->client, err))
        return err->code;

    struct request *request = request_new(in, &KIND);
    fault_files_create(files, in->client, on_fault_file, request);
    await_fault_file(request);
    return 0;
}
