/*
 * chaos_clients SOCKET SEED ALLOWANCE_MS KIND...: the clients of a chaos run, which call until
 * stdin is closed. A kind is like "64,f32,in_place,magic". Beside what the callers print, there is
 * a line of "tally NAME=COUNT..." now and then, and at the end.
 */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/chaos/caller.h"
#include "tests/client/place.h"

#define CALLERS 64
#define CALLERS_PER_LESSEE 8
#define MAX_KINDS 64
#define TALLY_EVERY_MS 200

static _Noreturn void give_up(const char *why)
{
    fprintf(stderr, "chaos_clients: %s\n", why);
    exit(1);
}

static struct sample_kind parse_kind(const char *text)
{
    struct sample_kind kind = {strtol(text, NULL, 10), strstr(text, "bf16") ? OVD_BF16 : OVD_F32,
                               strstr(text, "in_place") != NULL, strstr(text, "magic") != NULL};

    if (kind.columns < 1 || kind.columns > SAMPLE_MAX_COLUMNS)
        give_up("a kind must begin with a row's length, from 1 to 4096");
    return kind;
}

static void connect_caller(struct caller *caller, const char *socket, bool uses_leases)
{
    if (ovd_connect(socket, PATIENT_MS, &caller->client))
        give_up(ovd_last_error());
    if (uses_leases) {
        caller->memory = place_allocate(SAMPLE_BYTES);
        caller->stream = place_new_stream();
    } else if (ovd_buffer_create_host(caller->client, SAMPLE_BYTES, PATIENT_MS, &caller->buffer) ||
               ovd_buffer_map(caller->buffer, (void **)&caller->memory)) {
        give_up(ovd_last_error());
    }
}

static void print_tally(struct client_pool *pool)
{
    flockfile(stdout);
    printf("tally");
#define X(name) printf(" " #name "=%" PRIu64, (uint64_t)pool->name);
    TALLY_TABLE(X)
#undef X
    printf("\n");
    funlockfile(stdout);
}

int main(int argc, char **argv)
{
    static struct sample_kind kinds[MAX_KINDS];
    static struct caller callers[CALLERS];
    static struct client_pool pool = {kinds};

    if (argc < 5 || argc > 4 + MAX_KINDS)
        give_up("expected SOCKET SEED ALLOWANCE_MS KIND...");
    setlinebuf(stdout);
    if (!place_open())
        give_up("there is no GPU");

    unsigned seed = (unsigned)strtoul(argv[2], NULL, 10);
    pool.allowance_ms = strtoul(argv[3], NULL, 10);
    for (int i = 4; i < argc; i++)
        kinds[pool.kind_count++] = parse_kind(argv[i]);
    for (int i = 0; i < CALLERS; i++) {
        callers[i].pool = &pool;
        callers[i].seed = (unsigned)rand_r(&seed);
        connect_caller(&callers[i], argv[1], i % CALLERS_PER_LESSEE == 0);
    }
    for (int i = 0; i < CALLERS; i++) {
        if (pthread_create(&callers[i].thread, NULL, caller_work, &callers[i]))
            give_up("cannot start a thread");
    }
    do
        print_tally(&pool);
    while (poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, TALLY_EVERY_MS) <= 0);

    pool.stop = true;
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i].thread, NULL);
    for (int i = 0; i < CALLERS; i++)
        ovd_close(callers[i].client);
    print_tally(&pool);
    return 0;
}
