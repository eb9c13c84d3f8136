#include "client/lib/connector.h"

#include "client/lib/exchange.h"

/* Makes a new connection the client's current one. No other thread may be connecting. */
static int connect_anew(struct api_call *api)
{
    ovd_client *client = api->client;
    struct endpoint endpoint = client->endpoint;
    struct connection *connection;
    Ovd__Reply *welcome = NULL;
    int rc = connection_create(api, &connection);

    if (rc)
        return rc;
    client->connecting = true;
    pthread_mutex_unlock(&client->lock);
    rc = endpoint_connect(&endpoint, connection->socket, api->deadline_ns, &welcome, &api->err);
    pthread_mutex_lock(&client->lock);
    client->endpoint = endpoint;
    client->connecting = false;
    pthread_cond_broadcast(&client->changed);

    if (!rc)
        client->current = connection;
    if (client->welcome)
        frame_free(welcome);
    else
        client->welcome = welcome;
    connection_drop(connection);
    return rc;
}

static int ensure_connection(struct api_call *api)
{
    ovd_client *client = api->client;
    int rc = 0;

    while (!rc && !client->current) {
        if (client->connecting) {
            rc = api_call_wait(api, &client->changed, "the daemon to accept a connection");
        } else {
            rc = connect_anew(api);
            /* This has no time to wait. It only keeps ended connections from piling up. */
            exchange_settle(&(struct api_call){.client = client}, NULL);
        }
    }
    return rc;
}

int connector_perform(struct api_call *api, connector_attempt *attempt, void *context)
{
    ovd_client *client = api->client;
    int rc;

    pthread_mutex_lock(&client->lock);
    while (!(rc = ensure_connection(api))) {
        struct connection *connection = connection_hold(client->current);

        rc = attempt(api, connection, context);
        connection_drop(connection);
        if (rc != CONNECTION_RETIRED)
            break;
    }
    pthread_mutex_unlock(&client->lock);
    return rc;
}
