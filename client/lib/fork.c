#include "client/lib/fork.h"

#include "client/lib/buffer.h"
#include "client/lib/connection.h"
#include "client/lib/lease/client_leases.h"

static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ovd_client) clients;
static int install_error;

/* Nothing blocks with a client's lock held, so a fork never waits for the daemon. */
static void lock_all(void)
{
    ovd_client *client;

    pthread_mutex_lock(&clients_lock);
    LIST_FOREACH (client, &clients, link)
        pthread_mutex_lock(&client->lock);
}

static void unlock_all(void)
{
    ovd_client *client;

    LIST_FOREACH (client, &clients, link)
        pthread_mutex_unlock(&client->lock);
    pthread_mutex_unlock(&clients_lock);
}

/*
 * The child closes its copies of the sockets at once, whether or not it goes on to use them.
 * Otherwise the daemon would keep the parent's buffers until the child too had gone.
 */
static void reset_in_child(void)
{
    ovd_client *client;

    LIST_FOREACH (client, &clients, link) {
        client->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
        client->connecting = false;
        connection_destroy_all(client);
        buffer_inherit_all(client);
        client_leases_inherit(client->leases);
    }
    unlock_all();
}

static void install(void)
{
    install_error = pthread_atfork(lock_all, unlock_all, reset_in_child);
}

int fork_register(ovd_client *client, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, install);
    pthread_mutex_lock(&clients_lock);
    LIST_INSERT_HEAD(&clients, client, link);
    pthread_mutex_unlock(&clients_lock);
    return install_error ? error_set(err, ERR_MEMORY, "no memory for the fork handlers") : 0;
}

void fork_unregister(ovd_client *client)
{
    pthread_mutex_lock(&clients_lock);
    LIST_REMOVE(client, link);
    pthread_mutex_unlock(&clients_lock);
}
