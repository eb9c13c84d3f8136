#include "daemon/server/admission.h"

#include "daemon/children/descriptors.h"

/* The last ninth of the places is for processes that have few, so that none can take them all. */
#define KEPT_PLACES_DIVISOR 9
#define FEW_CONNECTIONS 4

/* Processes in other PID namespaces all show as 0, so only their users tell them apart. */
static unsigned count_same_process(const struct client *client)
{
    const struct client *other;
    unsigned count = 0;

    LIST_FOREACH (other, &client->daemon->clients, link)
        count += other != client && other->peer.pid == client->peer.pid &&
                 other->peer.uid == client->peer.uid;
    return count;
}

static unsigned count_other_operators(const struct client *client)
{
    const struct client *other;
    unsigned count = 0;

    LIST_FOREACH (other, &client->daemon->clients, link)
        count += other != client && other->in_operator_place;
    return count;
}

int admission_check_client(const struct client *client, struct error *err)
{
    struct descriptor_shares shares = descriptors_shares();
    unsigned others = client->daemon->client_count - 1 - count_other_operators(client);
    unsigned open_places = shares.clients - shares.clients / KEPT_PLACES_DIVISOR;
    char cause[80] = "";

    if (others < open_places)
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
                     others, cause, own, open_places, FEW_CONNECTIONS);
}

bool admission_allows_operator(const struct client *client)
{
    return client_is_privileged(client) &&
           (!client->peer.pid || count_same_process(client) < FEW_CONNECTIONS);
}

/* A job goes before an operator, one that awaits no reply before one that does, then by silence. */
static bool goes_before(const struct client *a, const struct client *b)
{
    if (a->wants_client_place != b->wants_client_place)
        return a->wants_client_place;
    if (!a->unanswered != !b->unanswered)
        return !a->unanswered;
    return a->heard_ns < b->heard_ns;
}

struct client *admission_choose_evicted(const struct client *newcomer)
{
    struct client *other, *chosen = NULL;

    if (count_other_operators(newcomer) < descriptors_shares().operators)
        return NULL;
    LIST_FOREACH (other, &newcomer->daemon->clients, link) {
        if (other != newcomer && other->in_operator_place &&
            (!chosen || goes_before(other, chosen)))
            chosen = other;
    }
    return chosen;
}
