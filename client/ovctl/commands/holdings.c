#include "client/ovctl/commands/holdings.h"

#include "client/ovctl/output/member.h"

static json_t *split_client(json_t *given)
{
    json_t *client = json_copy(given), *leases = json_array(), *captured = json_array(), *holding;
    size_t i;

    json_array_foreach (json_object_get(given, "holdings"), i, holding) {
        json_t *bare = json_copy(holding);

        json_object_del(bare, "captured");
        if (member_integer(holding, "shapes"))
            json_array_append(leases, bare);
        if (member_is_true(holding, "captured"))
            json_array_append(captured, bare);
        json_decref(bare);
    }
    json_object_del(client, "holdings");
    json_object_set_new(client, "leases", leases);
    json_object_set_new(client, "captured", captured);
    return client;
}

json_t *holdings_split(const json_t *clients)
{
    json_t *list = json_array();

    for (size_t i = json_array_size(clients); i > 0; i--)
        json_array_append_new(list, split_client(json_array_get(clients, i - 1)));
    return list;
}
