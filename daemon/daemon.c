#include "daemon/daemon.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "daemon/children/child.h"
#include "daemon/children/descriptors.h"
#include "daemon/common/event.h"
#include "daemon/registry/installed.h"
#include "daemon/server/request.h"
#include "daemon/state.h"

#define SHUTDOWN_TIMEOUT_MS 10000

/*
 * Ten kinds of work can block a thread each: the five stores, the archive, the fault files, the
 * cache's trimming, and the reading of commands and of the policy. The other threads are for cache
 * entries, compiles' folders and large buffers.
 */
#define POOL_THREADS "32"
#define POOL_VARIABLE "UV_THREADPOOL_SIZE"

static void on_spin(uv_idle_t *spin)
{
    if (clock_now_ns() < CONTAINER_OF(spin, struct daemon, spin)->spin_until_ns)
        sched_yield();
    else
        uv_idle_stop(spin);
}

void daemon_stay_awake(struct daemon *daemon)
{
    if (daemon->spin_window_ns) {
        daemon->spin_until_ns = clock_now_ns() + daemon->spin_window_ns;
        uv_idle_start(&daemon->spin, on_spin);
    }
}

/* $variable/rest, else ~/fallback/rest. NULL for a user with no home. The caller frees it. */
static char *user_path(const char *variable, const char *fallback, const char *rest)
{
    const char *base = getenv(variable);
    char home[PATH_MAX];

    if (base && *base == '/')
        return alloc_format("%s/%s", base, rest);
    return uv_os_homedir(home, &(size_t){sizeof home})
               ? NULL
               : alloc_format("%s/%s/%s", home, fallback, rest);
}

static int open_policy(struct dispatcher *dispatcher, const struct options *options,
                       struct error *err)
{
    const char *given = options->policy;
    char *shipped = installed_folder();
    struct registry_folders folders = {shipped, options->override_folders,
                                       options->override_folder_count};
    char *usual = user_path("XDG_CONFIG_HOME", ".config", "ovd/policy.yaml");
    int rc = live_policy_open(dispatcher->loop,
                              given   ? given
                              : usual ? usual
                                      : "/etc/ovd/policy.yaml",
                              given != NULL, &folders, &dispatcher->policy, err);

    free(shipped);
    free(usual);
    return rc;
}

static int find_state(struct daemon *daemon, const char *given, struct error *err)
{
    char *usual = user_path("XDG_STATE_HOME", ".local/state", "ovd");
    const char *folder = given ? given : usual;
    int rc = folder ? file_make_folders(folder, 0700, err)
                    : error_set(err, ERR_INVALID, "this user has no home folder: give --state");

    if (!rc) {
        daemon->state_folder = realpath(folder, NULL);
        rc = daemon->state_folder ? 0 : error_set(err, ERR_SYSTEM, "%s: %m", folder);
    }
    free(usual);
    return rc;
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct daemon *daemon = handle->data;

    if (number != SIGHUP) {
        daemon->stopping = true;
        uv_stop(handle->loop);
    } else if (!daemon->stopping) {
        live_policy_reload(daemon->dispatcher.policy, NULL, NULL);
    }
}

static void catch_signals(struct daemon *daemon)
{
    static const int SIGNALS[ARRAY_COUNT(daemon->signals)] = {SIGTERM, SIGINT, SIGHUP};

    for (size_t i = 0; i < ARRAY_COUNT(SIGNALS); i++) {
        uv_signal_init(daemon->dispatcher.loop, &daemon->signals[i]);
        daemon->signals[i].data = daemon;
        uv_signal_start(&daemon->signals[i], on_signal, SIGNALS[i]);
    }
}

/* Every buffer is a descriptor, here and in the executors. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void do_nothing(uv_work_t *work)
{
    (void)work;
}

/* libuv reads the variable when the first work is queued. Children get it as the daemon did. */
static void start_thread_pool(uv_loop_t *loop)
{
    static uv_work_t first;
    const char *given = getenv(POOL_VARIABLE);
    char *inherited = given ? alloc_string(given) : NULL;

    setenv(POOL_VARIABLE, POOL_THREADS, 1);
    uv_queue_work(loop, &first, do_nothing, NULL);
    if (inherited)
        setenv(POOL_VARIABLE, inherited, 1);
    else
        unsetenv(POOL_VARIABLE);
    free(inherited);
}

static void on_accepted(struct listener *listener, int socket)
{
    client_accept(CONTAINER_OF(listener, struct daemon, listener), socket);
}

static void on_woken(struct dispatcher *dispatcher)
{
    request_resume_all(CONTAINER_OF(dispatcher, struct daemon, dispatcher), NULL);
}

static void announce(const struct daemon *daemon)
{
    const struct dispatcher *dispatcher = &daemon->dispatcher;
    const struct machine *machine = &dispatcher->machine;
    const struct registry *registry = dispatcher_registry(dispatcher);
    const char *policy = live_policy_state(dispatcher->policy)->path;

    for (size_t i = 0; i < registry->problem_count; i++)
        log_warn("%s", registry->problems[i]);
    log_info("the policy is %s", policy ? policy : "the shipped one");
    if (*machine->why_host)
        log_info("using the host back end: %s", machine->why_host);
    if (*machine->cc.problem || *machine->nvrtc.problem)
        log_warn("overrides cannot be built: %s",
                 *machine->cc.problem ? machine->cc.problem : machine->nvrtc.problem);
    for (int i = 0; i < machine->device_count; i++)
        log_info("device %u: %s, %s, %s", machine->devices[i].number, machine->devices[i].name,
                 machine->devices[i].model, machine->devices[i].arch);
    log_event("info", EVENT_START, "",
              "ovd " OVD_VERSION " is listening on %s (back end %s, state in %s)",
              daemon->listener.path, backend_name(machine->backend), daemon->state_folder);
}

/* What a typo can break comes first, so that a bad start changes as little as it can. */
static int start(struct daemon *daemon, const struct options *options, struct error *err)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;

    if (open_policy(dispatcher, options, err) ||
        listener_claim(&daemon->listener, options->socket, options->group, err) ||
        find_state(daemon, options->state, err) || state_open(daemon, err) ||
        machine_probe(dispatcher->loop, options->backend, options->devices, &dispatcher->machine,
                      err))
        return err->code;
    dispatcher_init(dispatcher, daemon->scratch_folder,
                    &(struct executor_settings){
                        .loop = dispatcher->loop,
                        .backend = dispatcher->machine.backend,
                        .idle_exit_ms = options->idle_exit_ms,
                        .spin_ns = options->spin_ns,
                        .reference_timeout_ms = options->reference_timeout_ms,
                        .gpu_memory_bytes = options->gpu_memory_bytes,
                    });
    activity_init(&daemon->activity);
    dispatcher->eviction.limit_bytes = options->cache_limit_bytes;
    catch_signals(daemon);
    upkeep_generation(daemon, &(struct error){0});
    if (http_start(daemon, err))
        return err->code;
    return listener_start(&daemon->listener, dispatcher->loop, err);
}

static void on_patience_gone(uv_timer_t *timer)
{
    (void)timer;
    log_error("leaving behind a child that has outlived SIGKILL");
}

static void on_restores_overdue(uv_timer_t *timer)
{
    (void)timer;
    log_error("giving up on putting back the outputs of an interrupted call");
}

static void stop(struct daemon *daemon)
{
    static uv_timer_t patience;
    uv_loop_t *loop = daemon->dispatcher.loop;

    daemon->stopping = true;
    upkeep_stop(daemon);
    listener_stop(&daemon->listener);
    http_stop(&daemon->http);
    client_drop_all(daemon);
    deaths_settle(daemon);
    fault_files_stop(daemon);
    generation_close(&daemon->dispatcher.generation);
    uv_timer_init(loop, &patience);
    uv_timer_start(&patience, on_restores_overdue, SHUTDOWN_TIMEOUT_MS, 0);
    while (request_any_delays_shutdown(daemon) && uv_is_active((uv_handle_t *)&patience))
        uv_run(loop, UV_RUN_ONCE);
    child_kill_all();
    uv_timer_start(&patience, on_patience_gone, SHUTDOWN_TIMEOUT_MS, 0);
    while (child_any_alive() && uv_is_active((uv_handle_t *)&patience))
        uv_run(loop, UV_RUN_ONCE);
    state_close(daemon);
}

int daemon_run(const struct options *options, struct error *err)
{
    static struct daemon daemon;

    daemon.options = options;
    daemon.dispatcher.loop = uv_default_loop();
    daemon.dispatcher.woken = on_woken;
    daemon.listener = (struct listener){.socket = -1, .accepted = on_accepted};
    daemon.started = time(NULL);
    daemon.spin_window_ns = options->spin_ns;
    TAILQ_INIT(&daemon.requests);
    uv_idle_init(daemon.dispatcher.loop, &daemon.spin);
    raise_descriptor_limit();
    start_thread_pool(daemon.dispatcher.loop);

    int rc = start(&daemon, options, err);
    if (!rc) {
        descriptors_count_fixed(daemon.dispatcher.machine.device_count);
        journal_begin(&daemon.journal);
        state_watch(&daemon);
        announce(&daemon);
        upkeep_start(&daemon);
        deaths_start(&daemon);
        fault_files_start(&daemon);
        eviction_start(&daemon.dispatcher);
        uv_run(daemon.dispatcher.loop, UV_RUN_DEFAULT);
        journal_end();
    }
    stop(&daemon);
    return rc;
}
