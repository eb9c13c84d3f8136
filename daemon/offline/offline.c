#include "daemon/offline/offline.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/common/role_fds.h"
#include "daemon/denials/denylist.h"
#include "daemon/offline/check_override.h"
#include "daemon/offline/check_policy.h"
#include "daemon/offline/copy.h"
#include "daemon/policy/to_proto.h"
#include "daemon/registry/installed.h"
#include "daemon/store/activity.h"
#include "daemon/store/journal.h"
#include "proto/frame.h"

#define SEND(CASE, member, value)                                                             \
    send_reply(&(Ovd__OfflineReply){PROTOBUF_C_MESSAGE_INIT(&ovd__offline_reply__descriptor), \
                                    .body_case = OVD__OFFLINE_REPLY__BODY_##CASE,             \
                                    .member = (value)})

/* A failure to send is ignored: if ovctl has gone, the next read says so. */
static void send_reply(const Ovd__OfflineReply *reply)
{
    struct error err;

    frame_send(ROLE_SOCKET_FD, &reply->base, -1, CLOCK_NEVER, &err);
}

static void send_report(Ovd__OverrideReport *report)
{
    SEND(REPORT, report, report);
}

static void send_shape(Ovd__ShapeReport *report)
{
    SEND(SHAPE, shape, report);
}

static void send_folder(Ovd__Folder *folder)
{
    SEND(FOLDER, folder, folder);
}

static void send_policy(Ovd__PolicyReport *report)
{
    SEND(POLICY, policy, report);
}

static int list_denials(const char *state, const Ovd__ListDenials *request, struct error *err)
{
    /* Opening a store reads all of it, so keep it open for the list's later pages. */
    static struct denylist denylist;
    Ovd__Denials page = OVD__DENIALS__INIT;
    int rc = denylist.store
                 ? 0
                 : store_open(NULL, state, &store_denials, NULL, NULL, &denylist.store, err);

    if (!rc) {
        denylist.now = clock_reading_now();
        if (request->scripts)
            denylist_page_with_scripts(&denylist, request->prefix, request->after,
                                       DENYLIST_ANY_USER, &page);
        else
            denylist_page(&denylist, request->prefix, request->after, &page);
        SEND(DENIALS, denials, &page);
    }
    if (!*page.next) {
        store_close(denylist.store);
        denylist.store = NULL;
    }
    denylist_free_page(&page);
    return rc;
}

static int list_events(const char *state, struct error *err)
{
    Ovd__Event *list[JOURNAL_MAX_EVENTS], *event;
    Ovd__Events message = OVD__EVENTS__INIT;
    struct journal journal = {0};
    uint64_t after = 0;
    int rc = store_open(NULL, state, &store_events, NULL, NULL, &journal.store, err);

    if (rc)
        return rc;
    message.events = list;
    while (message.n_events < JOURNAL_MAX_EVENTS && (event = journal_next(&journal, after))) {
        after = event->serial;
        list[message.n_events++] = event;
    }
    SEND(EVENTS, events, &message);
    for (size_t i = 0; i < message.n_events; i++)
        frame_free(list[i]);
    store_close(journal.store);
    return 0;
}

static int list_shapes(const char *state, struct error *err)
{
    struct activity activity = {0};
    int rc = store_open(NULL, state, &store_shapes, NULL, NULL, &activity.store, err);

    if (rc)
        return rc;
    activity_init(&activity);

    Ovd__Activity message = activity_list(&activity, NULL);
    SEND(ACTIVITY, activity, &message);
    activity_free_list(&message);
    activity_clear(&activity);
    store_close(activity.store);
    return 0;
}

static int answer_with(struct registry *registry, const Ovd__OfflineRequest *request,
                       struct error *err)
{
    struct proto_overrides overrides;

    switch (request->body_case) {
    case OVD__OFFLINE_REQUEST__BODY_CHECK_POLICY:
        return check_policy(registry, request->check_policy, send_policy, err);
    case OVD__OFFLINE_REQUEST__BODY_LIST_OVERRIDES:
        SEND(OVERRIDES, overrides, to_proto_overrides(&overrides, registry));
        return 0;
    case OVD__OFFLINE_REQUEST__BODY_NEW_OVERRIDE:
        return copy_starter(registry, request->new_override, send_folder, err);
    case OVD__OFFLINE_REQUEST__BODY_RECOVER_OVERRIDE:
        return copy_sources(request->state, request->recover_override, send_folder, err);
    default:
        return error_set(err, ERR_UNSUPPORTED, "ovd and ovctl are from different releases");
    }
}

/* `*check` is the check that has begun, if any. */
static int answer(const Ovd__OfflineRequest *request, int fd, struct check **check,
                  struct error *err)
{
    struct registry registry = {0};

    if (request->body_case == OVD__OFFLINE_REQUEST__BODY_CHECK_OVERRIDE && !*check)
        return check_open(request, send_report, check, err);
    if (request->body_case == OVD__OFFLINE_REQUEST__BODY_CHECK_CALL && *check)
        return check_call(*check, request->check_call, fd, send_shape, err);
    if (request->body_case == OVD__OFFLINE_REQUEST__BODY_LIST_DENIALS)
        return list_denials(request->state, request->list_denials, err);
    if (request->body_case == OVD__OFFLINE_REQUEST__BODY_LIST_EVENTS)
        return list_events(request->state, err);
    if (request->body_case == OVD__OFFLINE_REQUEST__BODY_LIST_SHAPES)
        return list_shapes(request->state, err);

    int rc =
        installed_overrides(&registry, request->override_folders, request->n_override_folders, err);
    if (!rc)
        rc = answer_with(&registry, request, err);
    registry_clear(&registry);
    return rc;
}

int offline_serve(void)
{
    struct frame_reader reader;
    ProtobufCMessage *request;
    struct check *check = NULL;
    struct error err;
    int fd;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fcntl(ROLE_SOCKET_FD, F_SETFD, FD_CLOEXEC);
    frame_reader_init(&reader, &ovd__offline_request__descriptor, FRAME_REPLY_LIMIT_BYTES);
    while (!frame_receive(&reader, ROLE_SOCKET_FD, CLOCK_NEVER, &request, &fd, &err)) {
        if (answer((const Ovd__OfflineRequest *)request, fd, &check, &err)) {
            Ovd__Error error = to_proto_error(&err);
            SEND(ERROR, error, &error);
        }
        frame_free(request);
        if (fd >= 0)
            close(fd);
    }
    check_close(check);
    return err.code != ERR_DISCONNECTED;
}
