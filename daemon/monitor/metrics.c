#include "daemon/monitor/metrics.h"

#include <assert.h>
#include <inttypes.h>

#include "base/array.h"
#include "base/text.h"
#include "daemon/monitor/health.h"

/* Where samples go, and the metric that they belong to. */
struct page {
    FILE *stream;
    const char *name;
};

static void begin(struct page *page, const char *name, const char *type, const char *help)
{
    page->name = name;
    fprintf(page->stream, "# HELP ovd_%s %s\n# TYPE ovd_%s %s\n", name, help, name, type);
}

static void sample(const struct page *page, const char *label, const char *value, double number)
{
    fprintf(page->stream, "ovd_%s{%s=\"%s\"} %.16g\n", page->name, label, value, number);
}

static void single(struct page *page, const char *name, const char *type, const char *help,
                   uint64_t number)
{
    begin(page, name, type, help);
    fprintf(page->stream, "ovd_%s %" PRIu64 "\n", name, number);
}

/* An op's name needs no escaping, even a guard's: see guard_op_check_name. */
static void write_calls(struct page *page, const struct activity *activity)
{
    static const char *const ROUTES[] = {"leased", "isolated", "reference", "declined"};

    begin(page, "calls_total", "counter",
          "Calls served by a leased override, an isolated one, the reference, or the client.");
    for (size_t i = 0; i < activity->op_count; i++) {
        const struct activity_totals *totals = &activity->ops[i].totals;
        uint64_t calls[] = {totals->leased, totals->overridden - totals->leased,
                            totals->calls - totals->overridden - totals->declined,
                            totals->declined};

        for (size_t j = 0; j < ARRAY_COUNT(ROUTES); j++)
            fprintf(page->stream, "ovd_%s{op=\"%s\",route=\"%s\"} %" PRIu64 "\n", page->name,
                    activity->ops[i].name, ROUTES[j], calls[j]);
    }
    begin(page, "kernel_seconds_total", "counter",
          "Time in kernels. A leased call counts for as long as its trial's did.");
    for (size_t i = 0; i < activity->op_count; i++)
        sample(page, "op", activity->ops[i].name, activity->ops[i].totals.kernel_us / 1e6);
}

static void write_counters(struct page *page, const struct counters *counters)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};

#define X(name, help) single(page, #name "_total", "counter", help, counters->name);
    COUNTER_TABLE(X)
#undef X
    begin(page, "denials_by_reason_total", "counter", "The same denials as ovd_denials_total.");
    for (size_t i = 0; i < ARRAY_COUNT(REASONS); i++) {
        if (strcmp(REASONS[i], REASON_OPERATOR) != 0)
            sample(page, "reason", REASONS[i], (double)counters->denials_by_reason[i]);
    }
}

/* An imported denial can name any override and any reason. */
static void write_label(FILE *stream, const char *before, const char *name, const char *value)
{
    char clean[OVERRIDE_NAME_BYTES];

    fprintf(stream, "%s%s=\"", before, name);
    for (const char *at = text_copy_clean(clean, sizeof clean, value); *at; at++)
        fprintf(stream, "%s%c", strchr("\"\\", *at) ? "\\" : "", *at);
    fputc('"', stream);
}

static void write_tallies(const struct page *page, const struct denial_index *index, bool in_force)
{
    for (size_t i = 0; i < index->tally_count; i++) {
        const struct denial_tally *tally = &index->tallies[i];

        fprintf(page->stream, "ovd_%s", page->name);
        write_label(page->stream, "{", "override", tally->override);
        write_label(page->stream, ",", "reason", tally->reason);
        write_label(page->stream, ",", "source", tally->from_policy ? "policy" : "state");
        fprintf(page->stream, "} %" PRIu64 "\n", in_force ? tally->in_force : tally->made);
    }
}

static void write_devices(struct page *page, const struct monitor *monitor)
{
    static const char *const METRICS[][3] = {
        {"device_healthy", "gauge", "0 if the device has failed or stalled."},
        {"device_waiting_seconds", "gauge", "For how long it has had work, and finished none."},
        {"device_queued", "gauge", "Requests that wait for its executor."},
        {"executor_starts_total", "counter", "Executors started, after idleness too."},
    };
    char problem[FAILURE_DETAIL_BYTES];

    for (size_t metric = 0; metric < ARRAY_COUNT(METRICS); metric++) {
        begin(page, METRICS[metric][0], METRICS[metric][1], METRICS[metric][2]);
        for (int i = 0; i < monitor->dispatcher->machine.device_count; i++) {
            const struct executor *executor = &monitor->dispatcher->executors[i];
            double values[ARRAY_COUNT(METRICS)] = {!*health_of_device(monitor, i, problem),
                                                   (double)executor_waiting_ms(executor) / 1000,
                                                   executor->queued, executor->starts};

            sample(page, "device", executor->device->name, values[metric]);
        }
    }
}

static void write_gauges(struct page *page, const struct monitor *monitor)
{
    const struct dispatcher *dispatcher = monitor->dispatcher;
    const struct live_policy_state *policy = live_policy_state(dispatcher->policy);
    const struct {
        const char *name, *help;
        uint64_t value;
    } gauges[] = {
        {"start_time_seconds", "When the daemon started.", (uint64_t)monitor->started},
        {"problems", "Problems that make the daemon degraded.", health_problems(monitor).count},
        {"policy_error", "1 while an edit is not in force.", policy->error != NULL},
        {"policy_warning", "1 if the policy in force has a warning.",
         *policy_warnings(policy->policy) != NULL},
        {"policy_loaded_time_seconds", "When the policy was read.", (uint64_t)policy->loaded},
        {"clients", "Connections.", monitor->server->client_count},
        {"buffers", "Clients' buffers.", dispatcher->buffer_count},
        {"compiling", "Compiles that are running or waiting to.",
         dispatcher->pool.running + dispatcher->pool.queued},
        {"on_trial", "Trials that are running or waiting to.", dispatcher->on_trial},
        {"fault_reports", "Fault reports in force.", dispatcher->faults.count},
        {"hang_reports", "Those of them that are of a hang.", dispatcher->faults.hang_count},
        {"cache_bytes", "Compiled code on disk.", dispatcher->eviction.cache_bytes},
    };

    for (size_t i = 0; i < ARRAY_COUNT(gauges); i++)
        single(page, gauges[i].name, "gauge", gauges[i].help, gauges[i].value);
}

char *metrics_text(const struct monitor *monitor)
{
    char *text;
    size_t size;
    struct page page = {open_memstream(&text, &size)};

    assert(page.stream);
    begin(&page, "build_info", "gauge", "The release and the back end.");
    fprintf(page.stream, "ovd_build_info{release=\"" OVD_VERSION "\",backend=\"%s\"} 1\n",
            backend_name(monitor->dispatcher->machine.backend));
    begin(&page, "policy_info", "gauge", "The SHA-256 of the policy in force.");
    sample(&page, "hash", policy_hash(live_policy_state(monitor->dispatcher->policy)->policy), 1);
    write_gauges(&page, monitor);
    write_devices(&page, monitor);
    write_calls(&page, &monitor->activity);
    write_counters(&page, &monitor->dispatcher->counters);
    begin(&page, "denials_in_force", "gauge", "The denials that `ovctl deny list` shows.");
    write_tallies(&page, &monitor->dispatcher->denylist.index, true);
    begin(&page, "denials_by_override_total", "counter", "Denials made here, operators' bans too.");
    write_tallies(&page, &monitor->dispatcher->denylist.index, false);
    fclose(page.stream);
    return text;
}
