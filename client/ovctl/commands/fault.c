/* ovctl fault list and clear. */
#include <stdio.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/sort.h"
#include "client/ovctl/remote.h"

/* Removes what only the daemon has a use for. Returns `faults`. */
static json_t *without_bookkeeping(json_t *faults)
{
    json_t *fault;
    size_t i;

    json_array_foreach (faults, i, fault) {
        json_object_del(json_object_get(fault, "hang"), "first_clean_call");
        json_object_del(json_object_get(fault, "hang"), "last_cleared");
        json_object_del(json_object_get(fault, "mismatch"), "last_cleared");
    }
    return faults;
}

int fault_list(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__ListFaults query = OVD__LIST_FAULTS__INIT;
    json_t *faults = json_array(), *page = NULL;
    int rc;

    do {
        json_t *previous = page; /* it owns query.after */
        page = NULL;
        rc = remote_ask(cli, REQUEST(LIST_FAULTS, list_faults, &query), &page, err);
        json_decref(previous);
        json_array_extend(faults, json_object_get(page, "faults"));
        query.after = (char *)member_string(page, "next", NULL);
    } while (query.after);
    if (!rc)
        *answer = sort_oldest_first(without_bookkeeping(faults));
    json_decref(page);
    json_decref(faults);
    return rc;
}

int fault_clear(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__ClearFaults clearing = OVD__CLEAR_FAULTS__INIT;
    json_t *reply;

    clearing.ids = cli->args;
    clearing.n_ids = cli->arg_count;
    clearing.all = cli->options[OPTION_ALL] != NULL;
    if (clearing.all == (cli->arg_count != 0))
        return error_set(err, ERR_USAGE, "fault clear needs either ids or --all");
    int rc = remote_ask(cli, REQUEST(CLEAR_FAULTS, clear_faults, &clearing), &reply, err);
    if (rc)
        return rc;

    print_warning(reply);
    *answer = json_pack(
        "{sO sO sO}", "cleared", without_bookkeeping(json_object_get(reply, "faults")), "omitted",
        json_object_get(reply, "omitted"), "warning", json_object_get(reply, "warning"));
    json_decref(reply);
    return 0;
}

void fault_print_list(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"id", "id"},     {"override", "override"}, {"class", "keys"},
        {"user", "user"}, {"created", "created"},   {"detail", "detail"},
        {"pid", "pid"},   {"command", "command"},   {NULL},
    };
    json_t *fault;
    size_t i;

    if (!json_array_size(answer))
        print_line("No fault reports.");
    json_array_foreach (answer, i, fault) {
        if (i)
            putchar('\n');
        print_fields(fault, FIELDS);

        const json_t *mismatch = json_object_get(fault, "mismatch");
        const json_t *kind = json_is_object(mismatch) ? mismatch : json_object_get(fault, "hang");
        bool expires = kind == mismatch || json_is_true(json_object_get(kind, "suspected"));
        if (json_is_object(kind))
            print_field("clears", "by itself%s: it has had %lld of %lld clean calls",
                        expires ? ", with time or calls" : "", member_integer(kind, "clean_calls"),
                        member_integer(kind, "clean_calls_needed"));
    }
}

void fault_print_cleared(const json_t *answer)
{
    json_t *cleared = json_object_get(answer, "cleared"), *fault;
    size_t i;

    if (!json_array_size(cleared))
        print_line("No fault reports.");
    json_array_foreach (cleared, i, fault)
        print_line("Cleared %s (%s, user %s).", member_string(fault, "id", ""),
                   member_string(fault, "override", ""), member_string(fault, "user", ""));
    if (member_integer(answer, "omitted"))
        print_line("Cleared %lld more.", member_integer(answer, "omitted"));
}
