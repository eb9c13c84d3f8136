#include "daemon/daemon.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "base/log.h"
#include "daemon/children/child.h"
#include "daemon/children/descriptors.h"
#include "daemon/common/event.h"
#include "daemon/dispatch/eviction.h"
#include "daemon/dispatch/scheduler.h"
#include "daemon/idle_stop.h"
#include "daemon/monitor/client_exit.h"
#include "daemon/monitor/http.h"
#include "daemon/registry/installed.h"
#include "daemon/requests/handlers.h"
#include "daemon/server/connection.h"
#include "daemon/server/request.h"
#include "daemon/server/socket_repair.h"
#include "daemon/state.h"

#define SHUTDOWN_TIMEOUT_MS 10000

/*
 * The size of libuv's thread pool. Ten kinds of work can each block one thread: the five stores,
 * the archive, the fault files, trimming the cache, reading command lines and reading the policy.
 * The other threads read and write the cache, remove compilers' folders and close large buffers.
 */
#define POOL_THREADS "32"
#define POOL_VARIABLE "UV_THREADPOOL_SIZE"

struct daemon {
    struct dispatcher dispatcher;
    struct server server;
    struct monitor monitor;
    struct http http;
    struct idle_stop idle_stop;
    uv_signal_t signals[3];
};

static int open_policy(struct dispatcher *dispatcher, const struct options *options,
                       struct error *err)
{
    const char *given = options->policy;
    char *shipped = installed_folder();
    struct registry_folders folders = {shipped, options->override_folders,
                                       options->override_folder_count};
    char *usual = file_of_user("XDG_CONFIG_HOME", ".config", "ovd/policy.yaml");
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
    char *usual = file_of_user_state();
    const char *folder = given ? given : usual;
    int rc = folder ? file_make_folders(folder, 0700, err)
                    : error_set(err, ERR_INVALID, "this user has no home folder: give --state");

    if (!rc) {
        daemon->monitor.state_folder = realpath(folder, NULL);
        rc = daemon->monitor.state_folder ? 0 : error_set(err, ERR_SYSTEM, "%s: %m", folder);
    }
    free(usual);
    return rc;
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct daemon *daemon = handle->data;

    if (number != SIGHUP) {
        daemon->server.stopping = true;
        uv_stop(handle->loop);
    } else if (!daemon->server.stopping) {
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

/* Each buffer takes a descriptor, here and in the executors, so the usual soft limit is too low. */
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

/*
 * libuv sizes its pool from the environment when the first work is queued. The variable is then
 * restored, so that children inherit the user's value and not ours.
 */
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
    connection_accept(CONTAINER_OF(listener, struct server, listener), socket);
}

static void on_woken(struct dispatcher *dispatcher)
{
    request_resume_all(&CONTAINER_OF(dispatcher, struct daemon, dispatcher)->server, NULL);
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
              daemon->server.listener.path, backend_name(machine->backend),
              daemon->monitor.state_folder);
}

/* Steps that a mistyped option can fail come first, so that a failed start changes little. */
static int start(struct daemon *daemon, const struct options *options, struct error *err)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;

    if (open_policy(dispatcher, options, err) ||
        listener_claim(&daemon->server.listener, options->socket, options->group, err) ||
        find_state(daemon, options->state, err) || state_open(&daemon->monitor, err) ||
        machine_probe(dispatcher->loop, options->backend, options->devices, &dispatcher->machine,
                      err))
        return err->code;
    scheduler_start(dispatcher, daemon->monitor.scratch_folder,
                    &(struct executor_settings){
                        .loop = dispatcher->loop,
                        .backend = dispatcher->machine.backend,
                        .idle_exit_ms = options->idle_exit_ms,
                        .spin_ns = options->spin_ns,
                        .reference_timeout_ms = options->reference_timeout_ms,
                        .gpu_memory_bytes = options->gpu_memory_bytes,
                    });
    activity_init(&daemon->monitor.activity);
    catch_signals(daemon);
    socket_repair_generation(&daemon->server, &(struct error){0});
    if (http_start(&daemon->http, &daemon->monitor, options->http, err))
        return err->code;
    return listener_start(&daemon->server.listener, dispatcher->loop, err);
}

static void on_overdue(uv_timer_t *timer)
{
    log_error("%s", (const char *)timer->data);
}

/*
 * Also runs after a failed start. Interrupted calls get their outputs restored before the executors
 * are killed, and the stores close last.
 */
static void stop(struct daemon *daemon)
{
    static uv_timer_t deadline;
    uv_loop_t *loop = daemon->dispatcher.loop;

    daemon->server.stopping = true;
    socket_repair_stop(&daemon->server);
    listener_stop(&daemon->server.listener);
    http_stop(&daemon->http);
    connection_drop_all(&daemon->server);
    client_exit_settle(&daemon->monitor);
    fault_files_stop(&daemon->monitor.fault_files);
    generation_close(&daemon->dispatcher.generation);
    uv_timer_init(loop, &deadline);
    deadline.data = "giving up on putting back the outputs of an interrupted call";
    uv_timer_start(&deadline, on_overdue, SHUTDOWN_TIMEOUT_MS, 0);
    while (request_any_delays_shutdown(&daemon->server) && uv_is_active((uv_handle_t *)&deadline))
        uv_run(loop, UV_RUN_ONCE);
    child_kill_all();
    deadline.data = "leaving behind a child that has outlived SIGKILL";
    uv_timer_start(&deadline, on_overdue, SHUTDOWN_TIMEOUT_MS, 0);
    while (child_any_alive() && uv_is_active((uv_handle_t *)&deadline))
        uv_run(loop, UV_RUN_ONCE);
    state_close(&daemon->monitor);
}

/* Gives each layer the ones below it, and the callbacks through which it reaches those above. */
static void connect_layers(struct daemon *daemon, const struct options *options)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;
    struct server *server = &daemon->server;
    struct monitor *monitor = &daemon->monitor;

    dispatcher->loop = uv_default_loop();
    dispatcher->woken = on_woken;
    dispatcher->eviction.limit_bytes = options->cache_limit_bytes;

    server->dispatcher = dispatcher;
    routes_install(server);
    server->client_leaving = client_exit_collect;
    server->collect_exits = client_exit_collect_all;
    server->context = monitor;
    server->client_memory_bytes = options->client_memory_bytes;
    server->spin_window_ns = options->spin_ns;
    server->listener.accepted = on_accepted;
    server_init(server);

    monitor->server = server;
    monitor->dispatcher = dispatcher;
    monitor->started = time(NULL);
    monitor->stall_timeout_ms = options->stall_timeout_ms;
}

static void serve(struct daemon *daemon, const struct options *options)
{
    struct dispatcher *dispatcher = &daemon->dispatcher;
    struct monitor *monitor = &daemon->monitor;

    descriptors_count_fixed(dispatcher->machine.device_count);
    journal_begin(&monitor->journal);
    state_watch(monitor);
    announce(daemon);
    socket_repair_start(&daemon->server);
    idle_stop_start(&daemon->idle_stop, &daemon->server, options->idle_stop_ms);
    client_exit_start(monitor);
    fault_files_start(&monitor->fault_files, dispatcher, monitor->state_folder);
    dispatcher->eviction.due = true;
    eviction_advance(dispatcher);
    uv_run(dispatcher->loop, UV_RUN_DEFAULT);
    journal_end();
}

int daemon_run(const struct options *options, struct error *err)
{
    static struct daemon daemon;

    connect_layers(&daemon, options);
    raise_descriptor_limit();
    start_thread_pool(daemon.dispatcher.loop);

    int rc = start(&daemon, options, err);
    if (!rc)
        serve(&daemon, options);
    stop(&daemon);
    return rc;
}
