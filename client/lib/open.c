#include "client/lib/client.h"

#include <stdlib.h>

#include "client/lib/buffer.h"
#include "client/lib/exchange.h"
#include "client/lib/fork.h"
#include "client/lib/lease/client_leases.h"

const char *ovd_version(void)
{
    return OVD_VERSION;
}

static int open_connection(struct task *task)
{
    ovd_client *client = task->client;
    struct dial_target target = client->target;
    struct connection *connection;
    Ovd__Reply *welcome = NULL;
    int rc = connection_create(task, &connection);

    if (rc)
        return rc;
    client->connecting = true;
    pthread_mutex_unlock(&client->lock);
    rc = dial_daemon(&target, connection->socket, task->deadline_ns, &welcome, &task->err);
    pthread_mutex_lock(&client->lock);
    client->target = target;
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

static int ensure_connection(struct task *task)
{
    ovd_client *client = task->client;
    int rc = 0;

    while (!rc && !client->current) {
        if (client->connecting) {
            rc = task_wait(task, &client->changed, "the daemon to accept a connection");
        } else {
            rc = open_connection(task);
            exchange_sweep(client);
        }
    }
    return rc;
}

int client_perform(struct task *task, client_attempt *attempt, void *context)
{
    ovd_client *client = task->client;
    int rc;

    pthread_mutex_lock(&client->lock);
    while (!(rc = ensure_connection(task))) {
        struct connection *connection = connection_hold(client->current);

        rc = attempt(task, connection, context);
        connection_drop(connection);
        if (rc != CONNECTION_RETIRED)
            break;
    }
    pthread_mutex_unlock(&client->lock);
    return rc;
}

int ovd_open(const char *path, ovd_client **client)
{
    struct task task;

    if (!client)
        return task_end(&task, task_fail(&task, ERR_INVALID, "the place for the client is NULL"));
    *client = NULL;

    ovd_client *fresh = malloc(sizeof *fresh);
    struct lessee *lessee = lessee_create();
    if (!fresh || !lessee) {
        free(fresh);
        lessee_destroy(lessee);
        return task_end(&task, task_fail(&task, ERR_MEMORY, "no memory for a client"));
    }
    *fresh = (ovd_client){
        .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .lessee = lessee};

    int rc = fork_watch(fresh, &task.err);
    if (!rc)
        rc = dial_aim(&fresh->target, path, &task.err);
    if (rc)
        ovd_close(fresh);
    else
        *client = fresh;
    return task_end(&task, rc);
}

int ovd_connect(const char *path, int timeout_ms, ovd_client **client)
{
    struct task task;
    int rc = ovd_open(path, client);

    if (rc)
        return rc;
    rc = task_begin(&task, *client, timeout_ms);
    if (!rc) {
        pthread_mutex_lock(&task.client->lock);
        rc = open_connection(&task);
        pthread_mutex_unlock(&task.client->lock);
    }
    if (rc) {
        ovd_close(*client);
        *client = NULL;
    }
    return task_end(&task, rc);
}

void ovd_close(ovd_client *client)
{
    if (!client)
        return;
    buffer_destroy_all(client);
    pthread_mutex_lock(&client->lock);
    connection_destroy_all(client);
    pthread_mutex_unlock(&client->lock);
    fork_unwatch(client);
    lessee_destroy(client->lessee);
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
