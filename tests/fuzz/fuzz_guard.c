/*
 * The requests of guards, sent to a real daemon that runs on a thread. An input is a Verdict. Its
 * call gets a lease, a turn and an extension of `bytes` ms, then the verdict and another lease.
 */
#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <signal.h>
#include <sodium.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/daemon.h"
#include "daemon/denials/import.h"
#include "daemon/roles/roles.h"
#include "proto/frame.h"
#include "proto/ledger.h"
#include "proto/reason.h"
#include "tests/fuzz/fuzz.h"

#define PATIENCE_MS 30000
#define RETRY_US 10000
#define SERIAL_DIGITS 8

#define REQUEST(CASE, member, value)                                     \
    (&(Ovd__Request){PROTOBUF_C_MESSAGE_INIT(&ovd__request__descriptor), \
                     .body_case = OVD__REQUEST__BODY_##CASE, .member = (value)})

static char folder[] = "/tmp/ovd-fuzz-XXXXXX";
static struct sockaddr_un address = {AF_UNIX};
static pthread_t daemon_thread;
static atomic_bool is_exiting;
static int connection = -1;

static void *run_daemon(void *unused)
{
    char *argv[] = {"ovd",     "--backend", "host", "--socket", address.sun_path,
                    "--state", folder,      NULL};
    struct options options;
    struct error err;

    if (options_parse(7, argv, &options, &err) || daemon_run(&options, &err)) {
        fprintf(stderr, "ovd: %s\n", err.message);
        abort();
    }
    /* The daemon has taken an interrupt that was meant for the fuzzer. */
    if (!is_exiting)
        _exit(1);
    return unused;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place)
{
    (void)info;
    (void)kind;
    (void)place;
    return remove(path);
}

static void stop_daemon(void)
{
    is_exiting = true;
    raise(SIGTERM);
    pthread_join(daemon_thread, NULL);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* The caller frees the reply. */
static Ovd__Reply *ask(Ovd__Request *request, int fd)
{
    static uint64_t last_id;
    uint64_t deadline_ns = clock_after_ms(PATIENCE_MS);
    struct frame_reader reader;
    ProtobufCMessage *message;
    struct error err;

    request->id = ++last_id;
    frame_reader_init(&reader, &ovd__reply__descriptor, FRAME_REPLY_LIMIT_BYTES);

    int rc = frame_send(connection, &request->base, fd, deadline_ns, &err) ||
             frame_receive(&reader, connection, deadline_ns, &message, &fd, &err);
    assert(!rc);
    frame_reader_clear(&reader);
    if (fd >= 0)
        close(fd);

    Ovd__Reply *reply = (Ovd__Reply *)message;
    assert(reply->id == request->id);
    if (reply->body_case == OVD__REPLY__BODY_ERROR)
        assert(*reply->error->message && fuzz_is_printable(reply->error->message));
    return reply;
}

static bool is_accepted(Ovd__Request *request, int fd)
{
    Ovd__Reply *reply = ask(request, fd);
    bool accepted = reply->body_case != OVD__REPLY__BODY_ERROR;

    frame_free(reply);
    return accepted;
}

static void enrol(void)
{
    Ovd__Hello hello = OVD__HELLO__INIT;
    Ovd__Enrol message = OVD__ENROL__INIT;
    int ledger = memfd_create("ledger", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(connection, (struct sockaddr *)&address, sizeof address))
        usleep(RETRY_US);
    hello.version = WIRE_VERSION;
    message.token = 1;

    bool enrolled = !ftruncate(ledger, sizeof(struct ledger)) &&
                    !fcntl(ledger, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) &&
                    is_accepted(REQUEST(HELLO, hello, &hello), -1) &&
                    is_accepted(REQUEST(ENROL, enrol, &message), ledger);
    assert(enrolled);
    close(ledger);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    if (sodium_init() < 0)
        abort();
    /* The daemon's children are this program, run again. */
    if (*argc == 3 && strcmp((*argv)[1], "--role") == 0)
        _exit(roles_main((*argv)[2]));
    /* So that the user's own policy is not read. */
    if (!mkdtemp(folder) || setenv("XDG_CONFIG_HOME", folder, 1))
        abort();
    signal(SIGPIPE, SIG_IGN);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/ovd.sock", folder);
    pthread_create(&daemon_thread, NULL, run_daemon, NULL);
    enrol();
    return atexit(stop_daemon);
}

/* The daemon keeps its verdicts, so each input's guard must be new to it. */
static void renew_identity(Ovd__GuardCall *call)
{
    static unsigned serial;
    char digits[SERIAL_DIGITS + 1];

    snprintf(digits, sizeof digits, "%08x", ++serial);
    if (strspn(call->identity, "0123456789abcdef") >= SERIAL_DIGITS)
        memcpy(call->identity, digits, SERIAL_DIGITS);
}

static Ovd__Reply *ask_lease(Ovd__GuardCall *call)
{
    Ovd__AskLease message = OVD__ASK_LEASE__INIT;

    message.guard = call;
    return ask(REQUEST(ASK_LEASE, ask_lease, &message), -1);
}

/* Whatever a client gets stored must pass an import, or it would spoil the node's whole export. */
static void check_denial(char *id)
{
    Ovd__ListDenials query = OVD__LIST_DENIALS__INIT;
    char imported_id[STORE_ID_BYTES];
    struct error err;

    query.prefix = id;
    query.scripts = true;

    Ovd__Reply *reply = ask(REQUEST(LIST_DENIALS, list_denials, &query), -1);
    assert(reply->denials->n_denials == 1);

    int rc = import_check(reply->denials->denials[0], imported_id, &err);
    assert(!rc && strcmp(imported_id, id) == 0);
    frame_free(reply);
}

static void check_effect(const Ovd__Verdict *verdict, bool accepted)
{
    Ovd__Reply *reply = ask_lease(verdict->call);
    const Ovd__Lease *lease = reply->lease;
    bool passed = accepted && !*verdict->reason;

    assert(reply->body_case == OVD__REPLY__BODY_LEASE && fuzz_is_printable(lease->outcome->detail));
    assert(strcmp(lease->route, passed ? "leased" : "declined") == 0);
    if (passed)
        assert(strcmp(lease->notes, verdict->notes) == 0);
    else
        assert(strcmp(lease->outcome->reason, accepted ? verdict->reason : REASON_PENDING) == 0);
    if (*lease->outcome->denial)
        check_denial(lease->outcome->denial);
    frame_free(reply);
}

static void hold_trial(Ovd__Verdict *verdict)
{
    Ovd__ExtendTrial extension = OVD__EXTEND_TRIAL__INIT;
    Ovd__Reply *lease = ask_lease(verdict->call);
    Ovd__Reply *turn = ask(REQUEST(BEGIN_TRIAL, begin_trial, verdict->call), -1);
    bool is_valid = lease->body_case == OVD__REPLY__BODY_LEASE;

    assert(is_valid == (turn->body_case == OVD__REPLY__BODY_TURN));
    assert(!is_valid || (lease->lease->needs_trial && turn->turn->granted));
    frame_free(lease);
    frame_free(turn);
    extension.duration_ms = verdict->bytes;
    is_accepted(REQUEST(EXTEND_TRIAL, extend_trial, &extension), -1);

    bool accepted = is_accepted(REQUEST(REPORT_VERDICT, report_verdict, verdict), -1);
    if (is_valid)
        check_effect(verdict, accepted);
    else
        assert(!accepted);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Ovd__Verdict *verdict = ovd__verdict__unpack(NULL, size, data);

    /* protobuf-c may repack an unknown field wrongly, which would end the connection. */
    if (verdict && verdict->call && !verdict->base.n_unknown_fields &&
        !verdict->call->base.n_unknown_fields) {
        renew_identity(verdict->call);
        hold_trial(verdict);
    }
    frame_free(verdict);
    return 0;
}
