#include "client/lib/lease/ask.h"

#include <unistd.h>

#include "base/clock.h"
#include "client/lib/connector.h"
#include "client/lib/exchange.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/decode.h"
#include "client/lib/lease/modules.h"
#include "proto/reason.h"

#define TROUBLE_RECHECK_MS 1000

/* What the daemon gives as `recheck_ms` while a better candidate is pending. */
#define PENDING_RECHECK_MS 100

/* An AskLease request, which points into the lease's key, and its reply. */
struct lease_question {
    Ovd__Request request;
    Ovd__AskLease ask;
    Ovd__Run run;
    Ovd__GuardCall guard;
    Ovd__Tensor tensors[OVD_MAX_OPERANDS], *tensor_list[OVD_MAX_OPERANDS];
    Ovd__Scalar scalars[OVD_MAX_SCALARS], *scalar_list[OVD_MAX_SCALARS];
    char *unwanted;
    struct exchange_args exchange;
    uint64_t generation; /* read just before sending; 0 if nothing was sent */
};

static void forget_reply(struct exchange_args *args)
{
    frame_free(args->reply);
    if (args->reply_fd >= 0)
        close(args->reply_fd);
    args->reply = NULL;
    args->reply_fd = -1;
}

/* Asks for the generation page or a fault file. *fd is negative if no descriptor came. */
static int open_file(struct api_call *api, struct connection *connection, Ovd__Request *request,
                     int *fd)
{
    struct exchange_args args = {request, .request_fd = -1};
    int rc = exchange_perform(api, connection, &args);

    *fd = args.reply_fd;
    frame_free(args.reply);
    return rc;
}

/* Maps the generation page. Takes `file`, the generation file, whatever the result. */
static int watch_generation(struct api_call *api, struct connection *connection, int file)
{
    ovd_client *client = api->client;
    int page;
    int rc = open_file(api, connection,
                       REQUEST(OPEN_GENERATION_PAGE, open_generation_page, NOTHING), &page);

    if (rc == ERR_UNSUPPORTED)
        rc = api_call_fail(api, rc, "the daemon is too old to give this libovd leases: upgrade it");
    else if (rc == ERR_LIMIT || rc == ERR_SYSTEM || (!rc && page < 0))
        rc = api_call_fail(api, ERR_SYSTEM, "no descriptor of the generation page came");
    if (!rc)
        rc = daemon_liveness_watch(&client->leases->liveness, file, page, &api->err);
    if (rc && file >= 0)
        close(file);
    if (page >= 0)
        close(page);
    return rc;
}

/*
 * A refusal is no failure. Leases work without the file, but faults and hangs are then reported
 * only when the connection ends, and not while there is no daemon.
 */
static int open_fault_file(struct api_call *api, struct connection *connection)
{
    struct client_leases *leases = api->client->leases;
    int fd;
    int rc = open_file(api, connection, REQUEST(OPEN_FAULT_FILE, open_fault_file, NOTHING), &fd);

    if (fd >= 0) {
        stalls_withdraw_all(&leases->watcher.stalls, &leases->holdings, &leases->fault_log);
        fault_log_open(&leases->fault_log, fd);
    }
    return rc == ERR_UNSUPPORTED || rc == ERR_LIMIT || rc == ERR_SYSTEM ? 0 : rc;
}

static int enrol(struct api_call *api, struct connection *connection)
{
    struct client_leases *leases = api->client->leases;
    Ovd__Enrol message = OVD__ENROL__INIT;
    struct exchange_args args = {REQUEST(ENROL, enrol, &message),
                                 .request_fd = leases->holdings.fd};

    connection->token = &leases->holdings.ledger->token;
    *connection->token = message.token = connection->serial;

    int rc = exchange_perform(api, connection, &args);
    frame_free(args.reply);
    if (!rc)
        rc = watch_generation(api, connection, args.reply_fd);
    if (!rc)
        rc = open_fault_file(api, connection);
    connection->enrolled = !rc;
    /* A connection can enrol only once, and the daemon may yet act on a request that timed out. */
    if (rc)
        connection_retire(connection);
    pthread_cond_broadcast(&api->client->changed);
    return rc;
}

int ask_enrol(struct api_call *api, struct connection *connection, void *unused)
{
    ovd_client *client = api->client;
    struct holdings *holdings = &client->leases->holdings;
    int rc = holdings->ledger ? 0 : holdings_share(holdings, &api->err);

    (void)unused;
    /* The page was dropped because another daemon started. Only enrolling again gives its page. */
    if (connection->enrolled && !client->leases->liveness.page)
        connection_retire(connection);
    while (!rc) {
        if (client->current != connection)
            return CONNECTION_RETIRED;
        if (connection->enrolled)
            return 0;
        rc = connection->token
                 ? api_call_wait(api, &client->changed, "the daemon to enrol a client")
                 : enrol(api, connection);
    }
    return rc;
}

static void encode(struct lease_question *question, struct lease *lease, uint64_t flags)
{
    struct call_key *key = &lease->key;
    Ovd__Run *run = &question->run;

    ovd__run__init(run);
    run->op = key->op;
    run->device = lease->device.name;
    run->wait = (flags & OVD_CALL_WAIT) != 0;
    run->tensors = question->tensor_list;
    run->scalars = question->scalar_list;
    for (int i = 0; i < key->tensor_count; i++) {
        struct ovd_operand *given = &key->tensors[i];
        Ovd__Tensor *tensor = run->tensors[run->n_tensors++] = &question->tensors[i];

        ovd__tensor__init(tensor);
        tensor->name = given->name;
        tensor->offset = (uint64_t)given->align % OVD_MAX_ALIGN;
        if (given->in_place)
            tensor->same_as = key->tensors[given->in_place - 1].name;
        tensor->dtype = (Ovd__Dtype)given->dtype;
        tensor->n_sizes = tensor->n_strides = (size_t)given->layout.rank;
        tensor->sizes = (int64_t *)given->layout.size;
        tensor->strides = (int64_t *)given->layout.stride;
    }
    for (int i = 0; i < key->scalar_count; i++) {
        Ovd__Scalar *scalar = run->scalars[run->n_scalars++] = &question->scalars[i];

        ovd__scalar__init(scalar);
        scalar->name = key->scalars[i].name;
        scalar->value = key->scalars[i].value;
    }
    ovd__ask_lease__init(&question->ask);
    question->unwanted = key->unwanted;
    if (key->purpose == CALL_KEY_FOR_GUARD) {
        ovd__guard_call__init(&question->guard);
        question->guard.name = key->guard.name;
        question->guard.identity = key->guard.identity;
        question->guard.keys = key->guard.keys;
        question->guard.device = lease->device.name;
        question->ask.guard = &question->guard;
    } else {
        question->ask.call = run;
    }
    question->ask.unwanted = &question->unwanted;
    question->ask.n_unwanted = *key->unwanted != '\0';
    question->ask.wait_briefly = (flags & OVD_CALL_WAIT_BRIEFLY) != 0;
    question->ask.repeatable = (flags & OVD_CALL_REPEATABLE) != 0;
    question->request = *REQUEST(ASK_LEASE, ask_lease, &question->ask);
    question->exchange =
        (struct exchange_args){.request = &question->request, .request_fd = -1, .reply_fd = -1};
}

static int send_question(struct api_call *api, struct connection *connection, void *context)
{
    struct lease_question *question = context;
    ovd_client *client = api->client;
    int rc = ask_enrol(api, connection, NULL);

    if (rc)
        return rc;
    question->generation =
        daemon_liveness_generation(&client->leases->liveness, &client->endpoint, clock_now_ns());
    return exchange_perform(api, connection, &question->exchange);
}

/* A long wait is a series of short ones, so that a frozen daemon is soon found out. */
static int ask_until_answered(struct api_call *api, struct lease_question *question,
                              const struct ovd_call *call)
{
    uint64_t deadline_ns = api->deadline_ns;
    int rc;

    do {
        uint64_t silent_ns = clock_after_ms(ASK_SILENCE_LIMIT_MS);

        forget_reply(&question->exchange);
        question->generation = 0;
        api->deadline_ns = silent_ns < deadline_ns ? silent_ns : deadline_ns;
        rc = connector_perform(api, send_question, question);
    } while (!rc && question->exchange.reply->body_case == OVD__REPLY__BODY_LEASE &&
             question->exchange.reply->lease->waiting &&
             clock_ms_until(deadline_ns) > ASK_LEAST_WAIT_MS &&
             !(call && call->is_interrupted && call->is_interrupted(call->context)));
    api->deadline_ns = deadline_ns;
    return rc;
}

/* Whether ovd_freeze allows this answer. For *instead, see holdings_allow. */
static bool freeze_allows(ovd_client *client, const Ovd__Lease *message, const char **instead)
{
    *instead = NULL;
    if (!*message->class_id || !message->outcome)
        return true;
    pthread_mutex_lock(&client->lock);
    bool allowed = holdings_allow(&client->leases->holdings, message, instead);
    pthread_mutex_unlock(&client->lock);
    return allowed;
}

static void decline_for_now(struct lease *lease, const char *detail)
{
    lease_decline(&lease->result, DECLINED_TROUBLE, detail);
    lease->recheck_ns = clock_after_ms(TROUBLE_RECHECK_MS);
}

static void load_code(struct lease *lease, const struct exchange_args *answer,
                      struct ask_options options)
{
    const struct ovd_call *call = options.call;
    struct module_source source = {answer->reply->lease->variant, answer->reply_fd};
    struct error err;
    int rc = modules_bind(lease, &source, &err);

    if (rc == ERR_NOT_FOUND && options.capturing) {
        lease_decline(&lease->result, DECLINED_CAPTURING, err.message);
        lease->recheck_ns = 0;
        return;
    }
    if (rc == ERR_NOT_FOUND && call && call->may_load && !(options.flags & OVD_CALL_WAIT) &&
        !call->may_load(call->context)) {
        lease_decline(&lease->result, REASON_PENDING,
                      "loading its code would wait for another stream");
        lease->recheck_ns = clock_after_ms(PENDING_RECHECK_MS);
        lease->pending = true;
        return;
    }
    source.may_load = answer->reply_fd >= 0;
    if (rc == ERR_NOT_FOUND)
        rc = modules_bind(lease, &source, &err);
    if (rc)
        decline_for_now(lease, err.message);
}

static void store(ovd_client *client, struct lease *lease, const Ovd__Lease *message)
{
    struct holdings *holdings = &client->leases->holdings;
    const char *op =
        lease->key.purpose == CALL_KEY_FOR_GUARD ? lease->key.guard.name : lease->key.op;
    const char *instead;

    pthread_mutex_lock(&client->lock);
    daemon_liveness_note_answer(&client->leases->liveness);
    if (message && lease->result.route != OVD_DECLINED) {
        if (!holdings_allow(holdings, message, &instead))
            lease_decline(&lease->result, DECLINED_FROZEN, "no kernel served it at the freeze");
        else if (!(lease->record = holdings_record(holdings, message, op)))
            decline_for_now(lease, "graphs hold too many shape classes");
        else
            stalls_note_lease(&client->leases->watcher.stalls,
                              holdings_index(holdings, lease->record), lease->launch_timeout_ms,
                              message->suspect);
    } else if (message && message->outcome && *message->decline_id) {
        lease->record = holdings_record(holdings, message, op);
    }
    cache_insert(&client->leases->cache, lease);
    pthread_mutex_unlock(&client->lock);
}

/*
 * If the error is about the call, and not the daemon, turns it into a declining lease and returns
 * true. That lease lasts as long as any other answer.
 */
static bool take_refusal(struct lease *lease, const struct lease_question *question,
                         const struct error *err)
{
    const struct op *op;
    struct error ignored;

    if (!question->generation)
        return false;
    if (err->code == ERR_LIMIT)
        decline_for_now(lease, err->message);
    else if (err->code == ERR_NOT_FOUND &&
             (question->ask.guard || !op_find(lease->key.op, &op, &ignored)))
        lease_decline(&lease->result, DECLINED_DEVICE, err->message);
    else if (err->code == ERR_NOT_FOUND || err->code == ERR_INVALID)
        lease_decline(&lease->result, DECLINED_INVALID, err->message);
    else
        return false;
    lease->generation = question->generation;
    return true;
}

/*
 * Whether a verdict is still to come. The reason alone cannot tell: it describes only the first
 * candidate, which may be denied while the next is pending.
 */
static bool is_pending(const Ovd__Lease *message, bool waited)
{
    if (message->blocked)
        return false;
    if (message->waiting ||
        (message->outcome && strcmp(message->outcome->reason, REASON_PENDING) == 0))
        return true;
    return !waited && message->recheck_ms == PENDING_RECHECK_MS;
}

static void take_answer(struct lease *lease, const struct lease_question *question, bool allowed,
                        struct ask_options options)
{
    const Ovd__Lease *message = question->exchange.reply->lease;
    struct error err;

    lease->pending = is_pending(message, question->run.wait);
    if (lease_decode(lease, message, &err))
        lease_decline(&lease->result, DECLINED_UNSUPPORTED, err.message);
    else if (*question->ask.only && lease->result.route == OVD_DECLINED &&
             strcmp(lease->result.reason, DECLINED_UNSUPPORTED) == 0)
        lease_decline(&lease->result, DECLINED_FROZEN, "its override may no longer serve it");
    else if (allowed && lease->result.route == OVD_LEASED && !question->ask.guard)
        load_code(lease, &question->exchange, options);
    if (lease->pending || message->blocked)
        lease->result.flags |= OVD_RESULT_NO_VERDICT;
}

int ask_for(struct api_call *api, struct lease *lease, struct ask_options options)
{
    ovd_client *client = api->client;
    struct lease_question question;
    const char *instead = NULL;

    encode(&question, lease, options.flags);
    lease->repeatable = question.ask.repeatable;

    int rc = ask_until_answered(api, &question, options.call);
    bool allowed = !rc && freeze_allows(client, question.exchange.reply->lease, &instead);
    if (!allowed && instead && !question.ask.guard) {
        /*
         * Ask for the override that served at the freeze. `instead` points into a ledger record
         * that the freeze keeps unchanged, so it is safe to read without the lock.
         */
        question.ask.only = (char *)instead;
        rc = ask_until_answered(api, &question, options.call);
        allowed = !rc && freeze_allows(client, question.exchange.reply->lease, &instead);
    }
    if (rc && !take_refusal(lease, &question, &api->err)) {
        pthread_mutex_lock(&client->lock);
        daemon_liveness_note_failure(&client->leases->liveness, &api->err);
        pthread_mutex_unlock(&client->lock);
        return rc;
    }
    if (!rc)
        take_answer(lease, &question, allowed, options);
    store(client, lease, rc ? NULL : question.exchange.reply->lease);
    forget_reply(&question.exchange);
    return 0;
}

bool ask_if_allowed(struct api_call *api, struct lease *lease, uint64_t *generation)
{
    ovd_client *client = api->client;
    Ovd__CheckLease check = OVD__CHECK_LEASE__INIT;
    struct lease_question question;

    pthread_mutex_lock(&client->lock);
    bool answering = client->leases->liveness.state == DAEMON_ANSWERING;
    pthread_mutex_unlock(&client->lock);

    encode(&question, lease, 0);
    check.call = &question.run;
    check.override = lease->result.served_by;
    check.variant = lease->variant;
    question.request = *REQUEST(CHECK_LEASE, check_lease, &check);

    bool allowed = answering && !ask_until_answered(api, &question, NULL) &&
                   question.exchange.reply->lease_checked->allowed;
    if (allowed)
        *generation = question.exchange.reply->lease_checked->generation;
    forget_reply(&question.exchange);
    return allowed;
}
