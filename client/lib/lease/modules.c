#include "client/lib/lease/modules.h"

#include "base/text.h"

struct module {
    uint64_t context;
    char name[72];
    void *code;
    bool may_assert;
};

static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;
static struct module modules[MODULES_LIMIT];
static size_t module_count;

static void lock(void)
{
    pthread_mutex_lock(&modules_lock);
}

static void unlock(void)
{
    pthread_mutex_unlock(&modules_lock);
}

static void guard_forks(void)
{
    pthread_atfork(lock, unlock, unlock);
}

static int bind_locked(struct lease *lease, const struct module_source *source, struct error *err)
{
    const struct site_kind *kind = lease->site.kind;
    struct module *module = modules, *end = modules + module_count;

    while (module < end &&
           (module->context != lease->form.context || strcmp(module->name, source->name) != 0))
        module++;
    if (module == end) {
        if (!source->may_load)
            return error_set(err, ERR_NOT_FOUND, "its code is not loaded");
        /* The last places are kept for references, which must always load. */
        if (module_count >= (source->op ? MODULES_LIMIT : MODULES_FOR_VARIANTS))
            return error_set(err, ERR_LIMIT, "this process has loaded %zu kernels", module_count);
        if (kind->load(source->fd, source->op, &module->code, &module->may_assert, err))
            return err->code;
        module->context = lease->form.context;
        text_copy(module->name, sizeof module->name, source->name);
        module_count++;
    }
    lease->may_assert = module->may_assert;
    return kind->prepare(module->code, source->op, &lease->plan, lease->kernels, err);
}

int modules_bind(struct lease *lease, const struct module_source *source, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, guard_forks);
    lock();
    int rc = bind_locked(lease, source, err);
    unlock();
    return rc;
}
