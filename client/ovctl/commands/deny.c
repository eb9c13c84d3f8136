/* ovctl deny list and show. */
#include <string.h>
#include <strings.h>

#include "base/array.h"
#include "base/text.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/denials.h"
#include "client/ovctl/commands/op_name.h"
#include "client/ovctl/files/callfile.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/settings.h"
#include "client/ovctl/output/sort.h"
#include "client/ovctl/output/to_json.h"
#include "proto/reason.h"

/* Each condition is NULL if it was not asked for. Times in UTC compare as text. */
struct filter {
    const char *op, *override, *reason;
    json_t *earliest, *latest;
    json_t *passed;
    bool has_met_op; /* some denial is of `op` */
};

static int check_reason(const char *reason, struct error *err)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};
    char known[256] = "";

    for (size_t i = 0; i < ARRAY_COUNT(REASONS); i++) {
        if (strcasecmp(reason, REASONS[i]) == 0)
            return 0;
        text_append_item(known, sizeof known, REASONS[i]);
    }
    return error_set(err, ERR_USAGE, "unknown reason '%.80s': expected %s", reason, known);
}

static int read_age(const struct cli *cli, enum cli_option option, json_t **then, struct error *err)
{
    uint64_t ms = 0;
    int rc = cli_duration(cli, option, &ms, err);
    time_t seconds = time(NULL) - (time_t)(ms / 1000);

    *then = ms ? to_json_time(seconds > 0 ? seconds : 1) : NULL;
    return rc;
}

static int read_filter(const struct cli *cli, struct filter *filter, struct error *err)
{
    filter->op = cli->options[OPTION_OP];
    filter->override = cli->options[OPTION_OVERRIDE];
    filter->reason = cli->options[OPTION_REASON];
    if ((filter->reason && check_reason(filter->reason, err)) ||
        read_age(cli, OPTION_NEWER, &filter->earliest, err) ||
        read_age(cli, OPTION_OLDER, &filter->latest, err))
        return ERR_USAGE;
    return 0;
}

static bool has(const json_t *denial, const char *key, const char *wanted)
{
    return !wanted || strcasecmp(member_string(denial, key, ""), wanted) == 0;
}

/* Case tells one guard from another. A guard's denials have its name as their op and override. */
static bool has_name(const json_t *denial, const char *key, const char *wanted)
{
    const char *op = member_string(denial, "op", "");

    if (wanted && strcmp(op, member_string(denial, "override", "")) == 0)
        return strcmp(op, guard_name_bare(wanted)) == 0;
    return has(denial, key, wanted);
}

/* Neither an empty list nor `rc`, the result of listing, may hide a typo in --op. */
static int check_op(const struct cli *cli, const struct filter *filter, int rc, struct error *err)
{
    const struct op *op;
    struct error typo;
    bool is_new;

    if (!filter->op || filter->has_met_op)
        return rc;
    if (op_name_find(cli, filter->op, &op, &is_new, &typo)) {
        *err = typo;
        return ERR_USAGE;
    }
    if (is_new && !guard_name_is_deliberate(filter->op)) {
        op_find(filter->op, &op, err);
        guard_name_suggest(filter->op, err);
        return ERR_USAGE;
    }
    if (is_new && !rc)
        op_name_warn(op);
    return rc;
}

static void keep_if_matches(void *context, json_t *denial)
{
    struct filter *filter = context;
    const char *created = member_string(denial, "created", "");

    filter->has_met_op |= has_name(denial, "op", filter->op);
    if (has_name(denial, "op", filter->op) && has_name(denial, "override", filter->override) &&
        has(denial, "reason", filter->reason) &&
        (!filter->earliest || strcmp(created, json_string_value(filter->earliest)) >= 0) &&
        (!filter->latest || strcmp(created, json_string_value(filter->latest)) < 0))
        json_array_append(filter->passed, denial);
}

int deny_list(struct cli *cli, json_t **answer, struct error *err)
{
    struct filter filter = {.passed = json_array()};
    int rc = read_filter(cli, &filter, err);

    if (!rc) {
        rc = denials_visit(cli, "", false, keep_if_matches, &filter, err);
        rc = check_op(cli, &filter, rc, err);
    }
    if (!rc)
        *answer = sort_oldest_first(filter.passed);
    json_decref(filter.earliest);
    json_decref(filter.latest);
    json_decref(filter.passed);
    return rc;
}

int deny_show(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *denials = json_array();
    int rc = denials_visit(cli, cli->args[0], true, keep_if_matches,
                           &(struct filter){.passed = denials}, err);
    size_t count = json_array_size(denials);

    if (!rc && count == 0)
        rc = error_set(err, ERR_NOT_FOUND, "no denial has the id '%.80s'", cli->args[0]);
    else if (!rc && count > 1)
        rc = error_set(err, ERR_INVALID, "%zu ids begin with '%.80s': give more digits", count,
                       cli->args[0]);
    else if (!rc)
        *answer = json_incref(json_array_get(denials, 0));
    json_decref(denials);
    return rc;
}

void deny_print_list(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"ID", "id"},
        {"OVERRIDE", "override"},
        {"REASON", "reason"},
        {"SCOPE", "scope"},
        {"HITS", "hits"},
        {"CREATED", "created"},
        {"EXPIRES", "expires", "never"},
        {"BY", "added_by"},
        {"ONLY WITH", "conditions"},
        {"ONLY FOR", "foreign"},
        {"SHAPE", "keys", "(any)"},
        {NULL},
    };

    if (json_array_size(answer))
        print_table(answer, COLUMNS);
    else
        print_line("No denials.");
}

void deny_print_one(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"id", "id"},
        {"override", "override"},
        {"op", "op"},
        {"shape", "keys", "(any)"},
        {"only with", "conditions"},
        {"scope", "scope"},
        {"reason", "reason"},
        {"detail", "detail"},
        {"only for", "foreign"},
        {"created", "created"},
        {"by", "added_by"},
        {"expires", "expires", "never"},
        {"hits", "hits"},
        {"files' hash", "override_hash"},
        {"variant", "variant"},
        {"device", "device_model"},
        {"arch", "arch"},
        {"compiler", "compiler"},
        {"driver", "driver"},
        {"release", "release"},
        {NULL},
    };

    const json_t *guard = json_object_get(answer, "guard");

    print_fields(answer, FIELDS);
    if (json_is_object(guard)) {
        print_field("binds", "only user %s", member_string(guard, "user", ""));
        print_field("identity", "%s", member_string(guard, "identity", ""));
    }
    if (member_string(answer, "script", NULL))
        print_field("script", "`ovctl deny repro %s` prints it", member_string(answer, "id", ""));
    if (member_is_true(answer, "live"))
        print_field("live", "it failed on a client's own data, which is not kept");
    settings_print(json_object_get(answer, "settings"));
    callfile_print(json_object_get(answer, "call"));
    print_evidence(answer);
}
