#include "client/lib/lease/ask.h"

#include <unistd.h>

#include "base/clock.h"
#include "client/lib/exchange.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/modules.h"
#include "proto/reason.h"

#define TROUBLE_RECHECK_MS 1000

/* What the daemon gives as `recheck_ms` while a better candidate is pending. */
#define PENDING_RECHECK_MS 100

/* Points into a lease. */
struct question {
    Ovd__Request request;
    Ovd__AskLease ask;
    Ovd__Run run;
    Ovd__Tensor tensors[OVD_MAX_OPERANDS], *tensor_list[OVD_MAX_OPERANDS];
    Ovd__Scalar scalars[OVD_MAX_SCALARS], *scalar_list[OVD_MAX_SCALARS];
    char *unwanted;
    struct exchange_terms terms;
    uint64_t generation; /* as it was just before the question went; 0 if it did not */
};

static void forget_reply(struct exchange_terms *terms)
{
    frame_free(terms->reply);
    if (terms->reply_fd >= 0)
        close(terms->reply_fd);
    terms->reply = NULL;
    terms->reply_fd = -1;
}

/* *fd is negative if the daemon refuses, which is no failure. */
static int open_file(struct task *task, struct connection *connection, Ovd__Request__BodyCase which,
                     int *fd)
{
    Ovd__Empty empty = OVD__EMPTY__INIT;
    Ovd__Request request = OVD__REQUEST__INIT;
    struct exchange_terms terms = {.request = &request, .request_fd = -1};

    request.body_case = which;
    if (which == OVD__REQUEST__BODY_OPEN_FAULT_FILE)
        request.open_fault_file = &empty;
    else
        request.open_generation_page = &empty;

    int rc = exchange_perform(task, connection, &terms);
    *fd = terms.reply_fd;
    frame_free(terms.reply);
    return rc == ERR_UNSUPPORTED || rc == ERR_LIMIT || rc == ERR_SYSTEM ? 0 : rc;
}

/* Takes `file`, the generation file. */
static int watch_generation(struct task *task, struct connection *connection, int file)
{
    ovd_client *client = task->client;
    int page;

    task->err.code = 0;

    int rc = open_file(task, connection, OVD__REQUEST__BODY_OPEN_GENERATION_PAGE, &page);

    /* Only a daemon that has no page leaves a client to map the file. */
    if (!rc && page < 0 && task->err.code != ERR_UNSUPPORTED)
        rc = task_fail(task, ERR_SYSTEM, "no descriptor of the generation page came");
    if (!rc)
        rc = presence_watch(&client->lessee->presence, file, page, &task->err);
    if (rc && file >= 0)
        close(file);
    if (page >= 0)
        close(page);
    return rc;
}

/* Leases do not depend on it: only the reports of faults that no daemon sees. */
static int open_fault_file(struct task *task, struct connection *connection)
{
    int fd, rc = open_file(task, connection, OVD__REQUEST__BODY_OPEN_FAULT_FILE, &fd);

    if (fd >= 0)
        fault_log_open(&task->client->lessee->fault_log, fd);
    return rc;
}

static int enrol(struct task *task, struct connection *connection)
{
    struct lessee *lessee = task->client->lessee;
    Ovd__Enrol message = OVD__ENROL__INIT;
    Ovd__Request request = OVD__REQUEST__INIT;
    struct exchange_terms terms = {.request = &request, .request_fd = lessee->holdings.fd};

    connection->token = &lessee->holdings.ledger->token;
    *connection->token = message.token = connection->serial;
    request.body_case = OVD__REQUEST__BODY_ENROL;
    request.enrol = &message;

    int rc = exchange_perform(task, connection, &terms);
    frame_free(terms.reply);
    if (!rc)
        rc = watch_generation(task, connection, terms.reply_fd);
    if (!rc)
        rc = open_fault_file(task, connection);
    connection->enrolled = !rc;
    /* It may be done only once on a connection, and the daemon may yet act on this try. */
    if (rc)
        connection_retire(connection);
    pthread_cond_broadcast(&task->client->changed);
    return rc;
}

int ask_enrol(struct task *task, struct connection *connection, void *unused)
{
    ovd_client *client = task->client;
    struct holdings *holdings = &client->lessee->holdings;
    int rc = holdings->ledger ? 0 : holdings_share(holdings, &task->err);

    (void)unused;
    /* Only a new enrolment brings the generation. */
    if (connection->enrolled && !client->lessee->presence.page)
        connection_retire(connection);
    while (!rc) {
        if (client->current != connection)
            return CONNECTION_RETIRED;
        if (connection->enrolled)
            return 0;
        rc = connection->token ? task_wait(task, &client->changed, "the daemon to enrol a client")
                               : enrol(task, connection);
    }
    return rc;
}

static void encode(struct question *question, struct lease *lease, uint64_t flags)
{
    struct form *form = &lease->form;
    Ovd__Run *run = &question->run;

    ovd__run__init(run);
    run->op = form->op;
    run->device = lease->site.device;
    run->wait = (flags & OVD_CALL_WAIT) != 0;
    run->tensors = question->tensor_list;
    run->scalars = question->scalar_list;
    for (int i = 0; i < form->tensor_count; i++) {
        struct ovd_operand *given = &form->tensors[i];
        Ovd__Tensor *tensor = run->tensors[run->n_tensors++] = &question->tensors[i];

        ovd__tensor__init(tensor);
        tensor->name = given->name;
        tensor->offset = (uint64_t)given->align % OVD_MAX_ALIGN;
        if (given->in_place)
            tensor->same_as = form->tensors[given->in_place - 1].name;
        tensor->dtype = (Ovd__Dtype)given->dtype;
        tensor->n_sizes = tensor->n_strides = (size_t)given->layout.rank;
        tensor->sizes = (int64_t *)given->layout.size;
        tensor->strides = (int64_t *)given->layout.stride;
    }
    for (int i = 0; i < form->scalar_count; i++) {
        Ovd__Scalar *scalar = run->scalars[run->n_scalars++] = &question->scalars[i];

        ovd__scalar__init(scalar);
        scalar->name = form->scalars[i].name;
        scalar->value = form->scalars[i].value;
    }
    ovd__ask_lease__init(&question->ask);
    question->unwanted = form->unwanted;
    question->ask.call = run;
    question->ask.unwanted = &question->unwanted;
    question->ask.n_unwanted = *form->unwanted != '\0';
    question->ask.wait_briefly = (flags & OVD_CALL_WAIT_BRIEFLY) != 0;
    question->ask.repeatable = (flags & OVD_CALL_REPEATABLE) != 0;
    ovd__request__init(&question->request);
    question->request.body_case = OVD__REQUEST__BODY_ASK_LEASE;
    question->request.ask_lease = &question->ask;
    question->terms =
        (struct exchange_terms){.request = &question->request, .request_fd = -1, .reply_fd = -1};
}

static int put(struct task *task, struct connection *connection, void *context)
{
    struct question *question = context;
    ovd_client *client = task->client;
    int rc = ask_enrol(task, connection, NULL);

    if (rc)
        return rc;
    question->generation =
        presence_generation(&client->lessee->presence, &client->target, clock_now_ns());
    return exchange_perform(task, connection, &question->terms);
}

/* A long wait is a series of short ones, so that a frozen daemon is soon found out. */
static int converse(struct task *task, struct question *question, const struct ovd_call *call)
{
    uint64_t deadline_ns = task->deadline_ns;
    int rc;

    do {
        uint64_t patience_ns = clock_after_ms(ASK_PATIENCE_MS);

        forget_reply(&question->terms);
        question->generation = 0;
        task->deadline_ns = patience_ns < deadline_ns ? patience_ns : deadline_ns;
        rc = client_perform(task, put, question);
    } while (!rc && question->terms.reply->body_case == OVD__REPLY__BODY_LEASE &&
             question->terms.reply->lease->waiting &&
             clock_ms_until(deadline_ns) > ASK_LEAST_WAIT_MS &&
             !(call && call->is_interrupted && call->is_interrupted(call->context)));
    task->deadline_ns = deadline_ns;
    return rc;
}

static bool is_allowed(ovd_client *client, const Ovd__Lease *message, const char **instead)
{
    *instead = NULL;
    if (!*message->class_id || !message->outcome)
        return true;
    pthread_mutex_lock(&client->lock);
    bool allowed = holdings_allow(&client->lessee->holdings, message, instead);
    pthread_mutex_unlock(&client->lock);
    return allowed;
}

static void decline_for_now(struct lease *lease, const char *detail)
{
    lease_decline(&lease->result, DECLINED_TROUBLE, detail);
    lease->recheck_ns = clock_after_ms(TROUBLE_RECHECK_MS);
}

static void load_code(struct lease *lease, const struct exchange_terms *answer,
                      struct ask_terms terms)
{
    const struct ovd_call *call = terms.call;
    struct module_source source = {answer->reply->lease->variant, answer->reply_fd};
    struct error err;
    int rc = modules_bind(lease, &source, &err);

    if (rc == ERR_NOT_FOUND && terms.capturing) {
        lease_decline(&lease->result, DECLINED_CAPTURING, err.message);
        lease->recheck_ns = 0;
        return;
    }
    if (rc == ERR_NOT_FOUND && call && call->may_load && !(terms.flags & OVD_CALL_WAIT) &&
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
    struct holdings *holdings = &client->lessee->holdings;
    const char *instead;

    pthread_mutex_lock(&client->lock);
    presence_regain(&client->lessee->presence);
    if (message && lease->result.route != OVD_DECLINED) {
        if (!holdings_allow(holdings, message, &instead))
            lease_decline(&lease->result, DECLINED_FROZEN, "no kernel served it at the freeze");
        else if (!(lease->record = holdings_record(holdings, message, lease->form.op)))
            decline_for_now(lease, "graphs hold too many shape classes");
    } else if (message && message->outcome && *message->decline_id) {
        lease->record = holdings_record(holdings, message, lease->form.op);
    }
    cache_insert(&client->lessee->cache, lease);
    pthread_mutex_unlock(&client->lock);
}

/* These errors are about the call, and stand for as long as an answer would. */
static bool take_refusal(struct lease *lease, const struct question *question,
                         const struct error *err)
{
    const struct op *op;
    struct error ignored;

    if (!question->generation)
        return false;
    if (err->code == ERR_LIMIT)
        decline_for_now(lease, err->message);
    else if (err->code == ERR_NOT_FOUND && !op_find(lease->form.op, &op, &ignored))
        lease_decline(&lease->result, DECLINED_DEVICE, err->message);
    else if (err->code == ERR_NOT_FOUND || err->code == ERR_INVALID)
        lease_decline(&lease->result, DECLINED_INVALID, err->message);
    else
        return false;
    lease->generation = question->generation;
    return true;
}

/* The reason tells only of the first candidate, which may be denied while the next is pending. */
static bool is_pending(const Ovd__Lease *message, bool waited)
{
    if (message->blocked)
        return false;
    if (message->waiting ||
        (message->outcome && strcmp(message->outcome->reason, REASON_PENDING) == 0))
        return true;
    return !waited && message->recheck_ms == PENDING_RECHECK_MS;
}

static void take_answer(struct lease *lease, const struct question *question, bool allowed,
                        struct ask_terms terms)
{
    const Ovd__Lease *message = question->terms.reply->lease;
    struct error err;

    lease->pending = is_pending(message, question->run.wait);
    if (lease_decode(lease, message, &err))
        lease_decline(&lease->result, DECLINED_UNSUPPORTED, err.message);
    else if (*question->ask.only && lease->result.route == OVD_DECLINED &&
             strcmp(lease->result.reason, DECLINED_UNSUPPORTED) == 0)
        lease_decline(&lease->result, DECLINED_FROZEN, "its override may no longer serve it");
    else if (allowed && lease->result.route == OVD_LEASED)
        load_code(lease, &question->terms, terms);
    if (lease->pending || message->blocked)
        lease->result.flags |= OVD_RESULT_NO_VERDICT;
}

int ask_for(struct task *task, struct lease *lease, struct ask_terms terms)
{
    ovd_client *client = task->client;
    struct question question;
    const char *instead = NULL;

    encode(&question, lease, terms.flags);
    lease->repeatable = question.ask.repeatable;

    int rc = converse(task, &question, terms.call);
    bool allowed = !rc && is_allowed(client, question.terms.reply->lease, &instead);
    if (!allowed && instead) {
        /* It is in a frozen record, which never changes. */
        question.ask.only = (char *)instead;
        rc = converse(task, &question, terms.call);
        allowed = !rc && is_allowed(client, question.terms.reply->lease, &instead);
    }
    if (rc && !take_refusal(lease, &question, &task->err)) {
        pthread_mutex_lock(&client->lock);
        presence_lose(&client->lessee->presence, &task->err);
        pthread_mutex_unlock(&client->lock);
        return rc;
    }
    if (!rc)
        take_answer(lease, &question, allowed, terms);
    store(client, lease, rc ? NULL : question.terms.reply->lease);
    forget_reply(&question.terms);
    return 0;
}

bool ask_if_allowed(struct task *task, struct lease *lease, uint64_t *generation)
{
    ovd_client *client = task->client;
    Ovd__CheckLease check = OVD__CHECK_LEASE__INIT;
    struct question question;

    pthread_mutex_lock(&client->lock);
    bool present = client->lessee->presence.state == PRESENCE_ANSWERING;
    pthread_mutex_unlock(&client->lock);

    encode(&question, lease, 0);
    check.call = &question.run;
    check.override = lease->result.served_by;
    check.variant = lease->variant;
    question.request.body_case = OVD__REQUEST__BODY_CHECK_LEASE;
    question.request.check_lease = &check;

    bool allowed =
        present && !converse(task, &question, NULL) && question.terms.reply->lease_checked->allowed;
    if (allowed)
        *generation = question.terms.reply->lease_checked->generation;
    forget_reply(&question.terms);
    return allowed;
}
