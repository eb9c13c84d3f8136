#include "daemon/options.h"

#include <getopt.h>
#include <strings.h>

#include "base/array.h"
#include "base/units.h"
#include "proto/spin.h"

enum {
    SOCKET,
    STATE,
    POLICY,
    OVERRIDES,
    BACKEND,
    DEVICES,
    GROUP,
    IDLE_EXIT,
    IDLE_STOP,
    REFERENCE_TIMEOUT,
    BUSY_POLL,
    HTTP,
    STALL_TIMEOUT,
    CACHE_LIMIT,
    CLIENT_MEMORY,
    GPU_MEMORY,
    HELP,
    VERSION
};

static const struct flag {
    const char *name, *value, *fallback, *help;
} FLAGS[] = {
    [SOCKET] = {"socket", "PATH", NULL,
                "where to listen ($OVD_SOCKET, else $XDG_RUNTIME_DIR/ovd/ovd.sock)"},
    [STATE] = {"state", "DIR", NULL, "denials and compiled code ($XDG_STATE_HOME/ovd)"},
    [POLICY] = {"policy", "FILE", NULL,
                "the policy ($XDG_CONFIG_HOME/ovd/policy.yaml, if it exists)"},
    [OVERRIDES] = {"overrides", "DIR", NULL,
                   "an override, or a folder of them, to add; may be repeated"},
    [BACKEND] = {"backend", "NAME", "auto", "auto, cuda or host"},
    [DEVICES] = {"devices", "LIST", NULL,
                 "numbers or GPU UUIDs, with commas (every GPU, or host0)"},
    [GROUP] = {"group", "NAME", NULL, "let this group use the socket too"},
    [IDLE_EXIT] = {"idle-exit", "TIME", "10m", "end an executor that has been idle this long"},
    [IDLE_STOP] = {"idle-stop", "TIME", NULL, "stop after this long with no client"},
    [REFERENCE_TIMEOUT] = {"reference-timeout", "TIME", "60s",
                           "the deadline of a reference kernel"},
    [BUSY_POLL] = {"busy-poll", "WHEN", "auto",
                   "poll briefly after each call: on, off, or auto for 4 CPUs or more"},
    [HTTP] = {"http", "ADDRESS:PORT", NULL, "serve /metrics and /healthz, as on 127.0.0.1:9464"},
    [STALL_TIMEOUT] = {"stall-timeout", "TIME", "90s",
                       "a device that finishes no work for this long is unhealthy"},
    [CACHE_LIMIT] = {"cache-limit", "SIZE", "1GiB", "the most compiled code to keep on disk"},
    [CLIENT_MEMORY] = {"client-memory", "SIZE", "1TiB",
                       "the most that one client's buffers may hold"},
    [GPU_MEMORY] = {"gpu-memory", "SIZE", "1GiB",
                    "the most that ovd's contexts and trials take of each GPU"},
    [HELP] = {"help", NULL, NULL, "print this"},
    [VERSION] = {"version", NULL, NULL, "print the release"},
};

static void print_help(void)
{
    puts("Usage: ovd [OPTION]...\n\n"
         "Runs ops for local clients with the fastest kernel that the policy allows, and falls "
         "back\n"
         "to the reference when that kernel fails. Stays in the foreground and logs to stderr.\n");
    for (const struct flag *flag = FLAGS; flag < FLAGS + ARRAY_COUNT(FLAGS); flag++) {
        int width = printf("  --%s %s", flag->name, flag->value ? flag->value : "");
        printf("%*s%s", 28 - width, "", flag->help);
        printf(flag->fallback ? " (%s)\n" : "\n", flag->fallback);
    }
}

/* Gives the index of the word, or a negative code. */
static int choose_word(const char *text, const char *const words[3], struct error *err)
{
    for (int i = 0; i < 3; i++) {
        if (strcasecmp(words[i], text) == 0)
            return i;
    }
    return error_set(err, ERR_INVALID, "'%s' is not %s, %s or %s", text, words[0], words[1],
                     words[2]);
}

static int parse_backend(const char *text, enum machine_choice *backend, struct error *err)
{
    static const char *const NAMES[] = {
        [MACHINE_AUTO] = "auto", [MACHINE_CUDA] = "cuda", [MACHINE_HOST] = "host"};
    int index = choose_word(text, NAMES, err);

    *backend = (enum machine_choice)index;
    return index < 0 ? index : 0;
}

static int parse_busy_poll(const char *text, uint64_t *spin_ns, struct error *err)
{
    const uint64_t windows_ns[] = {spin_window_ns(), SPIN_WINDOW_NS, 0};
    int index = choose_word(text, (const char *const[]){"auto", "on", "off"}, err);

    if (index < 0)
        return index;
    *spin_ns = windows_ns[index];
    return 0;
}

/* Takes no host names: a lookup could hang, or give another address later. */
static int parse_address(const char *text, struct sockaddr_storage *address, struct error *err)
{
    const char *colon = strrchr(text, ':');
    bool bracketed = *text == '[' && colon && colon[-1] == ']';
    char host[INET6_ADDRSTRLEN + 16];
    int64_t port;

    if (colon && !units_parse_count(colon + 1, &port, err) && port <= UINT16_MAX) {
        snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * bracketed, text + bracketed);
        if (!(bracketed ? uv_ip6_addr(host, (int)port, (struct sockaddr_in6 *)address)
                        : uv_ip4_addr(host, (int)port, (struct sockaddr_in *)address)))
            return 0;
    }
    return error_set(err, ERR_INVALID,
                     "'%.80s' is not an IP address and a port, as in 127.0.0.1:9464, 0.0.0.0:9464 "
                     "or [::1]:9464",
                     text);
}

static int apply(struct options *options, int flag, char *value, struct error *err)
{
    const char **texts[] = {[SOCKET] = &options->socket,
                            [STATE] = &options->state,
                            [POLICY] = &options->policy,
                            [DEVICES] = &options->devices,
                            [GROUP] = &options->group};

    if (!*value)
        return error_set(err, ERR_INVALID, "the value is empty");
    switch (flag) {
    case OVERRIDES:
        if (options->override_folder_count == OPTIONS_MAX_FOLDERS)
            return error_set(err, ERR_LIMIT, "given more than %d times", OPTIONS_MAX_FOLDERS);
        options->override_folders[options->override_folder_count++] = value;
        return 0;
    case BACKEND:
        return parse_backend(value, &options->backend, err);
    case BUSY_POLL:
        return parse_busy_poll(value, &options->spin_ns, err);
    case IDLE_EXIT:
        return units_parse_duration(value, &options->idle_exit_ms, err);
    case IDLE_STOP:
        return units_parse_duration(value, &options->idle_stop_ms, err);
    case REFERENCE_TIMEOUT:
        return units_parse_duration(value, &options->reference_timeout_ms, err);
    case STALL_TIMEOUT:
        return units_parse_duration(value, &options->stall_timeout_ms, err);
    case CACHE_LIMIT:
        return units_parse_size(value, &options->cache_limit_bytes, err);
    case CLIENT_MEMORY:
        return units_parse_size(value, &options->client_memory_bytes, err);
    case GPU_MEMORY:
        return units_parse_size(value, &options->gpu_memory_bytes, err);
    case HTTP:
        return parse_address(value, &options->http, err);
    default:
        *texts[flag] = value;
        return 0;
    }
}

int options_parse(int argc, char **argv, struct options *options, struct error *err)
{
    struct option table[ARRAY_COUNT(FLAGS) + 1] = {0};

    *options = (struct options){0};
    for (int i = 0; i < (int)ARRAY_COUNT(FLAGS); i++) {
        table[i] = (struct option){FLAGS[i].name, FLAGS[i].value != NULL, NULL, i};
        if (FLAGS[i].fallback)
            apply(options, i, (char *)FLAGS[i].fallback, err);
    }
    for (int flag; (flag = getopt_long(argc, argv, "+:h", table, NULL)) != -1;) {
        if (flag == '?' || flag == ':')
            return error_set(err, ERR_INVALID,
                             flag == '?' ? "unknown option '%s'" : "%s needs a value",
                             argv[optind - 1]);
        options->answered = flag >= HELP;
        if (flag == VERSION)
            puts("ovd " OVD_VERSION);
        else if (options->answered)
            print_help();
        if (options->answered)
            return 0;
        if (apply(options, flag, optarg, err))
            return error_set(err, ERR_INVALID, "--%s: %s", FLAGS[flag].name, err->message);
    }
    return optind < argc ? error_set(err, ERR_INVALID, "unexpected argument '%s'", argv[optind])
                         : 0;
}
