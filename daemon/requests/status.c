/* Replies that describe the daemon: the welcome, its status, its overrides and its policy. */
#include <unistd.h>

#include "base/array.h"
#include "base/text.h"
#include "daemon/children/child.h"
#include "daemon/monitor/health.h"
#include "daemon/policy/to_proto.h"
#include "daemon/requests/handlers.h"
#include "proto/frame.h"

#define POLICY_PART_BYTES (1 << 20)

struct device_list {
    Ovd__Device devices[MACHINE_MAX_DEVICES], *list[MACHINE_MAX_DEVICES];
    char problems[MACHINE_MAX_DEVICES][FAILURE_DETAIL_BYTES];
};

struct policy_report {
    Ovd__PolicyStatus message;
    char path[PATH_MAX], error[ERROR_MESSAGE_BYTES];
};

static size_t list_devices(struct monitor *monitor, struct device_list *out)
{
    struct dispatcher *dispatcher = monitor->dispatcher;

    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        struct device *device = &dispatcher->machine.devices[i];
        Ovd__Device *message = out->list[i] = &out->devices[i];

        ovd__device__init(message);
        message->name = device->name;
        message->number = device->number;
        message->model = device->model;
        message->arch = device->arch;
        message->problem = health_of_device(monitor, i, out->problems[i]);
    }
    return (size_t)dispatcher->machine.device_count;
}

int status_hello(struct incoming *in, struct error *err)
{
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    Ovd__Welcome welcome = OVD__WELCOME__INIT;
    struct device_list devices;

    if (in->message->hello->version == 0)
        return error_set(err, ERR_VERSION, "there is no protocol version 0: this daemon speaks %d",
                         WIRE_VERSION);
    in->client->greeted = true;
    in->client->watches = in->message->hello->watch;
    uv_timer_stop(&in->client->hello_timer);
    welcome.version = WIRE_VERSION;
    welcome.release = OVD_VERSION;
    welcome.backend = (char *)backend_name(dispatcher->machine.backend);
    welcome.n_devices = list_devices(monitor_of(in->client), &devices);
    welcome.devices = devices.list;
    client_reply(in->client, in->message->id, REPLY(WELCOME, welcome, &welcome), -1);
    return 0;
}

static Ovd__PolicyStatus *report_policy(const struct dispatcher *dispatcher,
                                        struct policy_report *out)
{
    const struct live_policy_state *state = live_policy_state(dispatcher->policy);

    ovd__policy_status__init(&out->message);
    out->message.path =
        text_copy_clean(out->path, sizeof out->path, state->path ? state->path : "");
    out->message.error =
        text_copy_clean(out->error, sizeof out->error, state->error ? state->error : "");
    out->message.rules = (uint32_t)policy_rule_count(state->policy);
    out->message.loaded = state->loaded;
    out->message.hash = (char *)policy_hash(state->policy);
    out->message.bans = (uint32_t)policy_deny_list(state->policy)->count;
    out->message.lifts = (uint32_t)policy_lift_list(state->policy)->count;
    out->message.warnings = (char **)policy_warnings(state->policy);
    while (out->message.warnings[out->message.n_warnings])
        out->message.n_warnings++;
    return &out->message;
}

static size_t list_executors(const struct dispatcher *dispatcher, Ovd__Executor *messages,
                             Ovd__Executor **list)
{
    size_t count = 0;

    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        const struct executor *executor = &dispatcher->executors[i];
        if (!executor->child)
            continue;

        Ovd__Executor *message = list[count++] = &messages[i];
        ovd__executor__init(message);
        message->device = (char *)executor->device->name;
        message->pid = (uint32_t)child_pid(executor->child);
        message->state = (char *)executor_state_name(executor->state);
        message->queued = executor->queued;
    }
    return count;
}

static uint64_t executor_starts(const struct dispatcher *dispatcher)
{
    uint64_t starts = 0;

    for (int i = 0; i < dispatcher->machine.device_count; i++)
        starts += dispatcher->executors[i].starts;
    return starts;
}

int status_report(struct incoming *in, struct error *err)
{
    struct monitor *monitor = monitor_of(in->client);
    struct dispatcher *dispatcher = monitor->dispatcher;
#define COUNTER(name, value) {PROTOBUF_C_MESSAGE_INIT(&ovd__counter__descriptor), #name, value},
#define X(name, help) COUNTER(name, dispatcher->counters.name)
    Ovd__Counter counters[] = {COUNTER_TABLE(X)
                                   COUNTER(executor_starts, executor_starts(dispatcher))};
#undef X
#undef COUNTER
    Ovd__Counter *counter_list[ARRAY_COUNT(counters)];
    Ovd__Executor executors[MACHINE_MAX_DEVICES], *executor_list[MACHINE_MAX_DEVICES];
    Ovd__Status status = OVD__STATUS__INIT;
    char socket[PATH_MAX], state[PATH_MAX];
    struct health_problems problems = health_problems(monitor);
    struct policy_report policy;
    struct device_list devices;
    bool is_cuda = dispatcher->machine.backend == BACKEND_CUDA;

    (void)err;
    for (size_t i = 0; i < ARRAY_COUNT(counters); i++)
        counter_list[i] = &counters[i];
    status.release = OVD_VERSION;
    status.pid = (uint32_t)getpid();
    status.started = monitor->started;
    status.backend = (char *)backend_name(dispatcher->machine.backend);
    status.backend_reason = dispatcher->machine.why_host;
    status.driver = is_cuda ? dispatcher->machine.driver : "";
    status.compiler = is_cuda ? dispatcher->machine.nvrtc.version : dispatcher->machine.cc.version;
    status.sandbox = (char *)dispatcher->machine.sandbox;
    status.sandbox_reason = dispatcher->machine.sandbox_reason;
    status.socket = text_copy_clean(socket, sizeof socket, monitor->server->listener.path);
    /* ovctl opens this folder, so a newline in its name must stay. */
    text_copy(state, sizeof state, monitor->state_folder);
    status.state = text_sanitize(state, true);
    status.policy = report_policy(dispatcher, &policy);
    status.n_devices = list_devices(monitor, &devices);
    status.devices = devices.list;
    status.n_executors = list_executors(dispatcher, executors, executor_list);
    status.executors = executor_list;
    status.n_counters = ARRAY_COUNT(counters);
    status.counters = counter_list;
    status.n_problems = problems.count;
    status.problems = problems.list;
    status.clients = monitor->server->client_count;
    status.buffers = dispatcher->buffer_count;
    status.compiling = dispatcher->pool.running + dispatcher->pool.queued;
    status.on_trial = dispatcher->on_trial;
    status.faults = dispatcher->faults.count;
    client_reply(in->client, in->message->id, REPLY(STATUS, status, &status), -1);
    return 0;
}

int status_list_overrides(struct incoming *in, struct error *err)
{
    const struct registry *registry = dispatcher_registry(in->client->server->dispatcher);
    struct proto_overrides list;

    (void)err;
    client_reply(in->client, in->message->id,
                 REPLY(OVERRIDES, overrides, to_proto_overrides(&list, registry)), -1);
    return 0;
}

int status_show_policy(struct incoming *in, struct error *err)
{
    const struct dispatcher *dispatcher = in->client->server->dispatcher;
    const char *text = live_policy_state(dispatcher->policy)->text;
    Ovd__PolicyText part = OVD__POLICY_TEXT__INIT;
    struct policy_report policy;

    (void)err;
    text += strnlen(text, in->message->show_policy->offset);
    part.policy = report_policy(dispatcher, &policy);
    part.text = (ProtobufCBinaryData){strnlen(text, POLICY_PART_BYTES), (uint8_t *)text};
    client_reply(in->client, in->message->id, REPLY(POLICY_TEXT, policy_text, &part), -1);
    return 0;
}

static void on_reloaded(void *context)
{
    struct request *request = context;
    struct dispatcher *dispatcher = request->client->server->dispatcher;
    struct policy_report policy;

    dispatcher_wake(dispatcher);
    request_reply(request, REPLY(POLICY, policy, report_policy(dispatcher, &policy)), -1);
}

int status_reload_policy(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct request)};

    (void)err;
    live_policy_reload(in->client->server->dispatcher->policy, on_reloaded, request_new(in, &KIND));
    return 0;
}
