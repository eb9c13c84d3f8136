#include "client/ovctl/commands/denials.h"

#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

static int fetch_page(const struct cli *cli, Ovd__ListDenials *query, json_t **page,
                      struct error *err)
{
    if (cli->options[OPTION_STATE])
        return offline_ask(cli, OFFLINE_REQUEST(LIST_DENIALS, list_denials, query), "denials", page,
                           err);
    return remote_ask(cli, REQUEST(LIST_DENIALS, list_denials, query), page, err);
}

int denials_visit(const struct cli *cli, const char *prefix, bool scripts,
                  void (*visit)(void *context, json_t *denial), void *context, struct error *err)
{
    Ovd__ListDenials query = OVD__LIST_DENIALS__INIT;
    json_t *page = NULL, *denial;
    size_t i;
    int rc;

    query.prefix = (char *)prefix;
    query.scripts = scripts;
    do {
        json_t *previous = page; /* it owns query.after */
        page = NULL;
        rc = fetch_page(cli, &query, &page, err);
        json_decref(previous);
        json_array_foreach (json_object_get(page, "denials"), i, denial)
            visit(context, denial);
        query.after = (char *)member_string(page, "next", NULL);
    } while (query.after);
    print_warning(page);
    json_decref(page);
    return rc;
}
