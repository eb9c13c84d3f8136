#include "client/lib/lease/modules.h"

#include "base/text.h"

/* A load may wait for a GPU's kernels, which may be waiting for work on another GPU. */
#define LANES 32
#define HOST_LANE 0

struct module {
    uint64_t context;
    char name[72];
    void *code;
    bool may_assert;
};

/* A context loads and prepares under its lane's lock. The table's is never held for long. */
static pthread_mutex_t lanes[LANES], table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct module modules[MODULES_LIMIT + LANES]; /* each lane may be past the check */
static size_t module_count;

static void reset_lanes(void)
{
    for (int i = 0; i < LANES; i++)
        lanes[i] = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* A child cannot use its parent's GPUs, so a fork need not wait for their lanes. */
static void before_fork(void)
{
    pthread_mutex_lock(&lanes[HOST_LANE]);
    pthread_mutex_lock(&table_lock);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&table_lock);
    pthread_mutex_unlock(&lanes[HOST_LANE]);
}

static void after_fork_in_child(void)
{
    after_fork();
    reset_lanes();
}

static void set_up(void)
{
    reset_lanes();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* Fills in *module from its context and name. If there is none, *count is how many others. */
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

static int bind_in_lane(struct lease *lease, const struct module_source *source, struct error *err)
{
    const struct site_kind *kind = lease->site.kind;
    struct module module = {lease->form.context};
    size_t count;

    text_copy(module.name, sizeof module.name, source->name);
    if (!find(&module, &count)) {
        if (!source->may_load)
            return error_set(err, ERR_NOT_FOUND, "its code is not loaded");
        /* The last places are kept for references, which must always load. */
        if (count >= (source->op ? MODULES_LIMIT : MODULES_FOR_VARIANTS))
            return error_set(err, ERR_LIMIT, "this process has loaded %zu kernels", count);
        if (kind->load(source->fd, source->op, &module.code, &module.may_assert, err))
            return err->code;
        pthread_mutex_lock(&table_lock);
        modules[module_count++] = module;
        pthread_mutex_unlock(&table_lock);
    }
    lease->may_assert = module.may_assert;
    return kind->prepare(module.code, source->op, &lease->plan, lease->kernels, err);
}

int modules_bind(struct lease *lease, const struct module_source *source, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    uint64_t context = lease->form.context;
    pthread_mutex_t *lane = &lanes[context ? 1 + context % (LANES - 1) : HOST_LANE];

    pthread_once(&once, set_up);
    pthread_mutex_lock(lane);
    int rc = bind_in_lane(lease, source, err);
    pthread_mutex_unlock(lane);
    return rc;
}
