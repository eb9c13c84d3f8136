/* ovctl top. */
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/screen.h"
#include "client/ovctl/output/sort.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"

#define DEFAULT_INTERVAL_MS 1000
#define HEADING_LINES 3

static int compare_by(const json_t *a, const json_t *b, const char *key)
{
    double first = member_number(a, key), second = member_number(b, key);

    return (first < second) - (first > second);
}

static int busiest_first(const void *a, const void *b)
{
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    int order = compare_by(first, second, "recent_us");

    if (!order)
        order = compare_by(first, second, "kernel_us");
    return order ? order : compare_by(first, second, "calls");
}

static void sort_shapes(json_t *sample)
{
    json_object_set_new(sample, "shapes",
                        sort_list(json_object_get(sample, "shapes"), busiest_first));
}

static int take_sample(const struct cli *cli, json_t **sample, struct error *err)
{
    json_t *status = NULL, *known = NULL, *item;
    long long queued = 0;
    size_t i;
    int rc = remote_status(cli, &status, err);

    if (!rc)
        rc = remote_activity(cli, &known, err);
    if (!rc) {
        json_t *shapes = json_array();

        json_array_foreach (json_object_get(status, "executors"), i, item)
            queued += member_integer(item, "queued");
        json_array_foreach (known, i, item) {
            if (member_string(item, "seen", NULL))
                json_array_append(shapes, item);
        }
        *sample = json_pack("{sO sO sI sO sO so}", "started", json_object_get(status, "started"),
                            "clients", json_object_get(status, "clients"), "queued", queued,
                            "compiling", json_object_get(status, "compiling"), "on_trial",
                            json_object_get(status, "on_trial"), "shapes", shapes);
        sort_shapes(*sample);
    }
    json_decref(known);
    json_decref(status);
    return rc;
}

static json_t *format_time(double us)
{
    if (us < 1e3)
        return json_sprintf("%.0f us", us);
    return us < 1e6 ? json_sprintf("%.1f ms", us / 1e3) : json_sprintf("%.1f s", us / 1e6);
}

static json_t *describe(const json_t *shape)
{
    json_t *row = to_json_with_brief_shape(shape);

    if (member_integer(shape, "calls"))
        json_object_set_new(row, "share",
                            json_sprintf("%.0f%%", 100 * member_number(shape, "share_overridden")));
    if (member_number(shape, "kernel_us") > 0)
        json_object_set_new(row, "time", format_time(member_number(shape, "kernel_us")));
    if (member_number(shape, "speedup") > 0)
        json_object_set_new(row, "gain", json_sprintf("%.1fx", member_number(shape, "speedup")));
    if (member_string(shape, "pending", NULL))
        json_object_set(row, "reason", json_object_get(shape, "pending"));
    return row;
}

static void print_sample(const json_t *sample, size_t max_rows)
{
    static const struct column COLUMNS[] = {
        {"OP", "op"},
        {"CALLS", "calls"},
        {"CALLS/S", "rate"},
        {"OVERRIDDEN", "share", "-"},
        {"LEASED", "leased"},
        {"TIME", "time", "-"},
        {"SPEED-UP", "gain", "-"},
        {"LAST SERVED BY", "served_by"},
        {"NOTE", "reason"},
        {"SHAPE CLASS", "shape"},
        {NULL},
    };
    const json_t *shapes = json_object_get(sample, "shapes");
    json_t *rows = json_array();

    print_line(
        "since %s: %zu classes; now %lld clients, %lld queued, %lld compiling, %lld on trial",
        member_string(sample, "started", ""), json_array_size(shapes),
        member_integer(sample, "clients"), member_integer(sample, "queued"),
        member_integer(sample, "compiling"), member_integer(sample, "on_trial"));
    for (size_t i = 0; i < json_array_size(shapes) && i < max_rows; i++)
        json_array_append_new(rows, describe(json_array_get(shapes, i)));
    print_line("%s", "");
    if (json_array_size(shapes))
        print_table(rows, COLUMNS);
    else
        print_line("No calls yet.");
    json_decref(rows);
}

/*
 * Adds each class's rate and recent time to the sample. `earlier` is NULL or what this returned for
 * the last sample, and is freed. Returns this sample's classes, by name.
 */
static json_t *add_rates(json_t *sample, json_t *earlier, double seconds)
{
    json_t *index = json_object(), *shape;
    size_t i;

    json_array_foreach (json_object_get(sample, "shapes"), i, shape) {
        char *keys = print_to_string(json_object_get(shape, "shape"));
        char *name = alloc_format("%s %s %s", member_string(sample, "started", ""),
                                  member_string(shape, "op", ""), keys);
        const json_t *before = json_object_get(earlier, name);
        double calls = member_number(shape, "calls") - member_number(before, "calls");

        json_object_set_new(shape, "rate",
                            earlier && calls >= 0 ? json_sprintf("%.0f", calls / seconds)
                                                  : json_string("-"));
        json_object_set_new(
            shape, "recent_us",
            to_json_real(member_number(shape, "kernel_us") - member_number(before, "kernel_us")));
        json_object_set(index, name, shape);
        free(name);
        free(keys);
    }
    sort_shapes(sample);
    json_decref(earlier);
    return index;
}

/* Redraws until the user leaves, and waits while the daemon is gone. Frees the first `sample`. */
static void watch(const struct cli *cli, json_t *sample, uint64_t interval_ms)
{
    json_t *earlier = NULL;
    uint64_t earlier_ns = 0;
    struct error err = {0};

    screen_open();
    for (;;) {
        int lines = screen_clear();
        uint64_t now_ns = clock_now_ns();

        print_limit_lines(lines);
        if (sample) {
            earlier = add_rates(sample, earlier, (double)(now_ns - earlier_ns) / 1e9);
            earlier_ns = now_ns;
            print_sample(sample, lines > HEADING_LINES ? (size_t)(lines - HEADING_LINES) : 1);
        } else {
            print_line("Waiting for the daemon: %s", err.message);
        }
        json_decref(sample);
        sample = NULL;
        if (!screen_show(interval_ms))
            break;
        take_sample(cli, &sample, &err);
    }
    screen_close();
    json_decref(earlier);
}

int top_show(struct cli *cli, json_t **answer, struct error *err)
{
    uint64_t interval_ms = DEFAULT_INTERVAL_MS;
    json_t *sample = NULL;
    int rc = cli_duration(cli, OPTION_INTERVAL, &interval_ms, err);

    if (!rc)
        rc = take_sample(cli, &sample, err);
    if (rc || cli->options[OPTION_ONCE] || cli->options[OPTION_JSON] || !isatty(STDOUT_FILENO))
        *answer = sample;
    else
        watch(cli, sample, interval_ms);
    return rc;
}

void top_print(const json_t *answer)
{
    print_sample(answer, SIZE_MAX);
}
