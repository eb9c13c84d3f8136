#include "daemon/server/admission.h"

#include "daemon/children/descriptors.h"

/* The last ninth of the slots is for processes with few connections, so none can take them all. */
#define RESERVED_SLOTS_DIVISOR 9
#define FEW_CONNECTIONS 4

/* Processes in other PID namespaces all show as 0, so only their users tell them apart. */
static unsigned count_same_process(const struct client *client)
{
    const struct client *other;
    unsigned count = 0;

    LIST_FOREACH (other, &client->server->clients, link)
        count += other != client && other->peer.pid == client->peer.pid &&
                 other->peer.uid == client->peer.uid;
    return count;
}

static unsigned count_other_operators(const struct client *client)
{
    const struct client *other;
    unsigned count = 0;

    LIST_FOREACH (other, &client->server->clients, link)
        count += other != client && other->in_operator_slot;
    return count;
}

int admission_check_client(const struct client *client, struct error *err)
{
    struct descriptor_shares shares = descriptors_shares();
    unsigned others = client->server->client_count - 1 - count_other_operators(client);
    unsigned open_slots = shares.clients - shares.clients / RESERVED_SLOTS_DIVISOR;
    char cause[80] = "";

    if (others < open_slots)
        return 0;
    if (shares.clients < DESCRIPTORS_MAX_CLIENTS)
        snprintf(cause, sizeof cause, " (its RLIMIT_NOFILE of %u allows %u)", shares.limit,
                 shares.clients);
    if (others >= shares.clients)
        return error_set(err, ERR_LIMIT, "the daemon has %u clients already%s", others, cause);

    unsigned own = count_same_process(client);
    if (own < FEW_CONNECTIONS)
        return 0;
    return error_set(err, ERR_LIMIT,
                     "the daemon has %u clients already%s, %u of them this process's: past %u, a "
                     "process may have %d",
                     others, cause, own, open_slots, FEW_CONNECTIONS);
}

bool admission_allows_operator(const struct client *client)
{
    return client_is_privileged(client) &&
           (!client->peer.pid || count_same_process(client) < FEW_CONNECTIONS);
}

/*
 * The order of eviction: first a connection that wanted a client's slot, then one that awaits no
 * reply, then the one that has been silent longest.
 */
static bool goes_before(const struct client *a, const struct client *b)
{
    if (a->wants_client_slot != b->wants_client_slot)
        return a->wants_client_slot;
    if (!a->unanswered != !b->unanswered)
        return !a->unanswered;
    return a->last_request_ns < b->last_request_ns;
}

struct client *admission_choose_evicted(const struct client *newcomer)
{
    struct client *other, *chosen = NULL;

    if (count_other_operators(newcomer) < descriptors_shares().operators)
        return NULL;
    LIST_FOREACH (other, &newcomer->server->clients, link) {
        if (other != newcomer && other->in_operator_slot && (!chosen || goes_before(other, chosen)))
            chosen = other;
    }
    return chosen;
}
