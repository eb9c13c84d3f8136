#include "client/ovctl/commands/holdings.h"

#include "client/ovctl/output/to_json.h"

static json_t *view_client(json_t *given)
{
    json_t *client = json_copy(given), *leases = json_array(), *captured = json_array(), *holding;
    size_t i;

    json_array_foreach (json_object_get(given, "holdings"), i, holding) {
        json_t *bare = json_copy(holding);

        json_object_del(bare, "captured");
        if (view_integer(holding, "shapes"))
            json_array_append(leases, bare);
        if (json_is_true(json_object_get(holding, "captured")))
            json_array_append(captured, bare);
        json_decref(bare);
    }
    json_object_del(client, "holdings");
    json_object_set_new(client, "leases", leases);
    json_object_set_new(client, "captured", captured);
    return client;
}

json_t *holdings_view(const json_t *clients)
{
    json_t *list = json_array();

    for (size_t i = json_array_size(clients); i > 0; i--)
        json_array_append_new(list, view_client(json_array_get(clients, i - 1)));
    return list;
}
