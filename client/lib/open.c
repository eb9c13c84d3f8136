/* Opening and closing a client, and what its first connection told it about the daemon. */
#include <stdlib.h>

#include "client/lib/buffer.h"
#include "client/lib/connector.h"
#include "client/lib/fork.h"
#include "client/lib/lease/client_leases.h"

const char *ovd_version(void)
{
    return OVD_VERSION;
}

int ovd_open(const char *path, ovd_client **client)
{
    struct api_call api;

    if (!client)
        return api_call_end(&api,
                            api_call_fail(&api, ERR_INVALID, "the place for the client is NULL"));
    *client = NULL;

    ovd_client *fresh = malloc(sizeof *fresh);
    struct client_leases *leases = fresh ? client_leases_create(&fresh->lock) : NULL;
    if (!leases) {
        free(fresh);
        return api_call_end(&api, api_call_fail(&api, ERR_MEMORY, "no memory for a client"));
    }
    *fresh = (ovd_client){
        .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .leases = leases};

    int rc = fork_register(fresh, &api.err);
    if (!rc)
        rc = endpoint_init(&fresh->endpoint, path, &api.err);
    if (rc)
        ovd_close(fresh);
    else
        *client = fresh;
    return api_call_end(&api, rc);
}

static int do_nothing(struct api_call *api, struct connection *connection, void *context)
{
    (void)api, (void)connection, (void)context;
    return 0;
}

int ovd_ensure_connected(ovd_client *client, int timeout_ms)
{
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    return api_call_end(&api, rc ? rc : connector_perform(&api, do_nothing, NULL));
}

int ovd_connect(const char *path, int timeout_ms, ovd_client **client)
{
    int rc = ovd_open(path, client);

    if (!rc && (rc = ovd_ensure_connected(*client, timeout_ms))) {
        ovd_close(*client);
        *client = NULL;
    }
    return rc;
}

void ovd_close(ovd_client *client)
{
    if (!client)
        return;
    watcher_stop(&client->leases->watcher);
    buffer_destroy_all(client);
    pthread_mutex_lock(&client->lock);
    connection_destroy_all(client);
    pthread_mutex_unlock(&client->lock);
    fork_unregister(client);
    client_leases_destroy(client->leases);
    frame_free(client->welcome);
    pthread_cond_destroy(&client->changed);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

static const Ovd__Welcome *welcome_of(ovd_client *client)
{
    if (!client)
        return NULL;
    pthread_mutex_lock(&client->lock);
    const Ovd__Reply *reply = client->welcome;
    pthread_mutex_unlock(&client->lock);
    return reply ? reply->welcome : NULL;
}

const char *ovd_backend(ovd_client *client)
{
    const Ovd__Welcome *welcome = welcome_of(client);

    return welcome ? welcome->backend : NULL;
}

const char *ovd_device_name(ovd_client *client, size_t index)
{
    const Ovd__Welcome *welcome = welcome_of(client);

    return welcome && index < welcome->n_devices ? welcome->devices[index]->name : NULL;
}
