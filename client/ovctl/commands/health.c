/* ovctl health and metrics, which are for probes and scrapers. */
#include <stdio.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

int health_get(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *status, *device;
    size_t i;
    int rc = remote_status(cli, &status, err);

    if (rc)
        return rc;

    json_t *problems = json_array();
    json_array_foreach (json_object_get(status, "devices"), i, device) {
        const char *problem = member_string(device, "problem", NULL);
        if (problem)
            json_array_append_new(
                problems, json_sprintf("%s: %s", member_string(device, "name", ""), problem));
    }
    json_decref(status);

    size_t count = json_array_size(problems);
    *answer = json_pack("{sb so}", "healthy", count == 0, "problems", problems);
    return count ? error_set(err, ERR_DEVICE, "the daemon is not healthy") : 0;
}

void health_print(const json_t *answer)
{
    json_t *problem;
    size_t i;

    if (member_is_true(answer, "healthy"))
        print_line("ok");
    json_array_foreach (json_object_get(answer, "problems"), i, problem)
        print_line("%s", json_string_value(problem));
}

int metrics_get(struct cli *cli, json_t **answer, struct error *err)
{
    return remote_ask(cli, REQUEST(METRICS, metrics, NOTHING), answer, err);
}

void metrics_print(const json_t *answer)
{
    fputs(member_string(answer, "text", ""), stdout);
}
