#include "client/lib/lease/modules.h"

#include "base/text.h"

/*
 * Contexts are spread over several locks. A load may wait for one GPU's kernels, and those may be
 * waiting for work on another GPU, which must be able to load meanwhile.
 */
#define LOAD_LOCKS 32
#define HOST_LOAD_LOCK 0

struct module {
    uint64_t context;
    char name[72];
    void *code;
    bool may_assert;
};

/* A context's load lock is held to load and prepare code. The table's lock is held only briefly. */
static pthread_mutex_t load_locks[LOAD_LOCKS], table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct module modules[MODULES_LIMIT + LOAD_LOCKS]; /* a load under each lock can overshoot */
static size_t module_count;

static void reset_load_locks(void)
{
    for (int i = 0; i < LOAD_LOCKS; i++)
        load_locks[i] = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* A child cannot use its parent's GPUs, so a fork need not wait for their load locks. */
static void before_fork(void)
{
    pthread_mutex_lock(&load_locks[HOST_LOAD_LOCK]);
    pthread_mutex_lock(&table_lock);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&table_lock);
    pthread_mutex_unlock(&load_locks[HOST_LOAD_LOCK]);
}

static void after_fork_in_child(void)
{
    after_fork();
    reset_load_locks();
}

static void set_up(void)
{
    reset_load_locks();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* Looks *module up by its context and name, and fills it in. *count gets the number of modules. */
static bool find(struct module *module, size_t *count)
{
    size_t at = 0;

    pthread_mutex_lock(&table_lock);
    *count = module_count;
    pthread_mutex_unlock(&table_lock);
    while (at < *count &&
           (modules[at].context != module->context || strcmp(modules[at].name, module->name) != 0))
        at++;
    if (at < *count)
        *module = modules[at];
    return at < *count;
}

static int bind_locked(struct lease *lease, const struct module_source *source, struct error *err)
{
    const struct call_device_ops *device_ops = lease->device.ops;
    struct module module = {lease->key.context};
    size_t count;

    text_copy(module.name, sizeof module.name, source->name);
    if (!find(&module, &count)) {
        if (!source->may_load)
            return error_set(err, ERR_NOT_FOUND, "its code is not loaded");
        /* The last places are kept for references, which must always load. */
        if (count >= (source->op ? MODULES_LIMIT : MODULES_FOR_VARIANTS))
            return error_set(err, ERR_LIMIT, "this process has loaded %zu kernels", count);
        if (device_ops->load(source->fd, source->op, &module.code, &module.may_assert, err))
            return err->code;
        pthread_mutex_lock(&table_lock);
        modules[module_count++] = module;
        pthread_mutex_unlock(&table_lock);
    }
    lease->may_assert = module.may_assert;
    return device_ops->prepare(module.code, source->op, &lease->plan, lease->kernels, err);
}

int modules_bind(struct lease *lease, const struct module_source *source, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    uint64_t context = lease->key.context;
    pthread_mutex_t *lock = &load_locks[context ? 1 + context % (LOAD_LOCKS - 1) : HOST_LOAD_LOCK];

    pthread_once(&once, set_up);
    pthread_mutex_lock(lock);
    int rc = bind_locked(lease, source, err);
    pthread_mutex_unlock(lock);
    return rc;
}
