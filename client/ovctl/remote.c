#include "client/ovctl/remote.h"

#include "client/ovctl/output/member.h"
#include "client/ovctl/output/to_json.h"
#include "proto/frame.h"

int remote_check(int rc, struct error *err)
{
    return rc ? error_set(err, rc, "%s", ovd_last_error()) : 0;
}

int remote_connect(const struct cli *cli, ovd_client **client, struct error *err)
{
    /* A live daemon answers a hello at once, so the long default timeout does not apply. */
    int timeout_ms = cli->options[OPTION_TIMEOUT] || cli->timeout_ms < CONTROL_TIMEOUT_MS
                         ? cli->timeout_ms
                         : CONTROL_TIMEOUT_MS;

    return remote_check(ovd_connect(cli->options[OPTION_SOCKET], timeout_ms, client), err);
}

int remote_unwrap(const ProtobufCMessage *reply, const char *body, json_t **answer,
                  struct error *err)
{
    *answer = member_take(to_json_message(reply), body);
    return *answer ? 0 : error_set(err, ERR_PROTOCOL, "the reply holds no %s", body);
}

int remote_call(const struct cli *cli, ovd_client *client, Ovd__Request *request, json_t **answer,
                struct error *err)
{
    Ovd__Reply *reply = NULL;
    int rc = remote_check(control_call(client, request, cli->timeout_ms, &reply), err);

    /* libovd has checked that the reply's body is the one that answers the request. */
    if (!rc) {
        const ProtobufCFieldDescriptor *body =
            protobuf_c_message_descriptor_get_field(&ovd__reply__descriptor, reply->body_case);
        rc = remote_unwrap(&reply->base, body->name, answer, err);
    }
    frame_free(reply);
    return rc;
}

int remote_ask(const struct cli *cli, Ovd__Request *request, json_t **answer, struct error *err)
{
    ovd_client *client = NULL;
    int rc = remote_connect(cli, &client, err);

    if (!rc)
        rc = remote_call(cli, client, request, answer, err);
    ovd_close(client);
    return rc;
}

int remote_status(const struct cli *cli, json_t **answer, struct error *err)
{
    return remote_ask(cli, REQUEST(STATUS, status, NOTHING), answer, err);
}

int remote_activity(const struct cli *cli, json_t **shapes, struct error *err)
{
    json_t *activity = NULL;
    int rc = remote_ask(cli, REQUEST(LIST_ACTIVITY, list_activity, NOTHING), &activity, err);

    *shapes = member_take(activity, "shapes");
    return rc;
}

json_t *remote_one_of_each_model(const json_t *status)
{
    json_t *devices = json_array(), *models = json_object(), *device;
    size_t i;

    json_array_foreach (json_object_get(status, "devices"), i, device) {
        const char *model = member_string(device, "model", "");
        if (!json_object_get(models, model))
            json_array_append(devices, device);
        json_object_set(models, model, device);
    }
    json_decref(models);
    return devices;
}

int remote_list_overrides(const struct cli *cli, json_t **answer, struct error *err)
{
    return remote_ask(cli, REQUEST(LIST_OVERRIDES, list_overrides, NOTHING), answer, err);
}
