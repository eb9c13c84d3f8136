#include "tests/client/operator.h"

#include <stdio.h>

#include "base/file.h"
#include "base/text.h"
#include "proto/frame.h"

#define TEXT_BYTES 256

static Ovd__Empty empty = OVD__EMPTY__INIT;

static char *expand(const char *text, char out[TEXT_BYTES])
{
    *out = '\0';
    for (; *text; text++)
        text_append(out, TEXT_BYTES, "%s", *text == '*' ? fixture_backend() : (char[2]){*text});
    return out;
}

void operator_set_policy(const struct fixture *fixture, const char *defaults)
{
    char path[PATH_MAX], expanded[TEXT_BYTES], policy[2 * TEXT_BYTES];
    struct error err;

    snprintf(path, sizeof path, "%s/policy.yaml", fixture->folder);
    snprintf(policy, sizeof policy, "version: 1\ndefaults: {%s, allow_slower: yes, audit: 0%%%s}\n",
             expand(defaults, expanded),
             strstr(defaults, "launch_timeout") ? "" : ", launch_timeout: 30s");
    assert_int_equal(file_replace(path, policy, strlen(policy), &err), 0);

    Ovd__Reply *reply = fixture_ask(fixture, FIXTURE_REQUEST(RELOAD_POLICY, reload_policy, &empty));
    assert_string_equal(reply->policy->error, "");
    frame_free(reply);
}

void operator_deny(const struct fixture *fixture, const char *override, const char *key,
                   uint64_t duration_ms)
{
    Ovd__AddDenial denial = OVD__ADD_DENIAL__INIT;
    char name[TEXT_BYTES];

    denial.override = expand(override, name);
    denial.keys = (char **)&key;
    denial.n_keys = key != NULL;
    denial.duration_ms = duration_ms;
    frame_free(fixture_ask(fixture, FIXTURE_REQUEST(ADD_DENIAL, add_denial, &denial)));
}

static Ovd__Reply *list_denials(const struct fixture *fixture)
{
    Ovd__ListDenials list = OVD__LIST_DENIALS__INIT;

    return fixture_ask(fixture, FIXTURE_REQUEST(LIST_DENIALS, list_denials, &list));
}

size_t operator_count_denials(const struct fixture *fixture)
{
    Ovd__Reply *reply = list_denials(fixture);
    size_t count = reply->denials->n_denials;

    frame_free(reply);
    return count;
}

void operator_remove_denials(const struct fixture *fixture)
{
    Ovd__Reply *reply = list_denials(fixture);

    for (size_t i = 0; i < reply->denials->n_denials; i++) {
        Ovd__RemoveDenials removal = OVD__REMOVE_DENIALS__INIT;

        removal.ids = &reply->denials->denials[i]->id;
        removal.n_ids = 1;
        frame_free(fixture_ask(fixture, FIXTURE_REQUEST(REMOVE_DENIALS, remove_denials, &removal)));
    }
    frame_free(reply);
}

size_t operator_count_faults(const struct fixture *fixture)
{
    Ovd__ListFaults list = OVD__LIST_FAULTS__INIT;
    Ovd__Reply *reply = fixture_ask(fixture, FIXTURE_REQUEST(LIST_FAULTS, list_faults, &list));
    size_t count = reply->faults->n_faults;

    frame_free(reply);
    return count;
}

void operator_clear_faults(const struct fixture *fixture)
{
    Ovd__ClearFaults clear = OVD__CLEAR_FAULTS__INIT;

    clear.all = true;
    frame_free(fixture_ask(fixture, FIXTURE_REQUEST(CLEAR_FAULTS, clear_faults, &clear)));
}

uint64_t operator_counter(const struct fixture *fixture, const char *name)
{
    Ovd__Reply *reply = fixture_ask(fixture, FIXTURE_REQUEST(STATUS, status, &empty));
    uint64_t value = UINT64_MAX;

    for (size_t i = 0; i < reply->status->n_counters; i++)
        if (strcmp(reply->status->counters[i]->name, name) == 0)
            value = reply->status->counters[i]->value;
    frame_free(reply);
    assert_int_not_equal(value, UINT64_MAX);
    return value;
}

struct operator_holdings operator_holdings_of(const struct fixture *fixture, pid_t pid)
{
    Ovd__Reply *reply = fixture_ask(fixture, FIXTURE_REQUEST(LIST_CLIENTS, list_clients, &empty));
    struct operator_holdings sum = {0};

    for (size_t i = 0; i < reply->clients->n_clients; i++) {
        const Ovd__Client *client = reply->clients->clients[i];

        for (size_t j = 0; client->pid == (uint32_t)pid && j < client->n_holdings; j++) {
            sum.classes++;
            sum.captured += client->holdings[j]->captured != 0;
            sum.shapes += client->holdings[j]->shapes;
            sum.calls += client->holdings[j]->calls;
        }
    }
    frame_free(reply);
    return sum;
}
